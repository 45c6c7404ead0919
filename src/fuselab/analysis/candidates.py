"""What a check found: how many candidates are right, which is fastest, and why each is faster or slower than eager."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from fuselab.analysis.kernels import TraceConflict, time_in, trace_conflict
from fuselab.analysis.timings import CaseTimings, gain, is_tuned
from fuselab.store.records import KernelRole, Row
from fuselab.store.speedups import Effect, speedup
from fuselab.verdicts import Status

EXPLAINED = 0.5  # the least share of a gap that the trace must show, before it is given as the reason
PRECEDENCE: dict[Status, int] = {"unjudged": 1, "correct": 2, "skipped": 3}  # the lowest decides; a failure has 0


class Outcome(NamedTuple):
    """A candidate over all its sizes."""

    row: Row  # its first failure; without one, its largest correct size
    sizes: dict[Status, list[str]]

    @property
    def status(self) -> Status:
        return self.row.verdict.status


def _outcome(rows: Sequence[Row]) -> Outcome:
    by_status: dict[Status, list[Row]] = {}
    for row in rows:
        by_status.setdefault(row.verdict.status, []).append(row)
    deciding = min(by_status, key=lambda status: PRECEDENCE.get(status, 0))
    shown = by_status[deciding][-1] if deciding == "correct" else by_status[deciding][0]
    return Outcome(shown, {status: [str(row.shape) for row in own] for status, own in by_status.items()})


def outcomes(rows: Sequence[Row]) -> list[Outcome]:
    """Sums up each candidate. One failure at any size decides. A skipped size says nothing, unless all were."""
    by_variant: dict[str, list[Row]] = {}
    for row in rows:
        if row.family == "candidate":
            by_variant.setdefault(row.variant, []).append(row)
    return [_outcome(own) for own in by_variant.values()]


def without_failures(cases: Sequence[CaseTimings], found: Sequence[Outcome]) -> list[CaseTimings]:
    """Drops the timings of candidates that fail at another size."""
    failed = {outcome.row.variant for outcome in found if outcome.status != "correct"}
    kept = [case.only(row for row in case.rows.values() if row.variant not in failed) for case in cases]
    return [case for case in kept if case.rows]


def missed_by_kernelbench(found: Sequence[Outcome]) -> list[Outcome]:
    """Lists the wrong candidates that KernelBench's test passes."""
    return [outcome for outcome in found if outcome.status == "wrong" and outcome.row.verdict.passes_allclose]


def ranked(case: CaseTimings) -> list[Row]:
    """Sorts a case's rows by their speed-ups, the largest first. Those without one follow, by their latency."""

    def rank(row: Row) -> float:
        effect = speedup(row, case.eager)
        return -effect.value if effect else row.latency.median

    return sorted(case.rows.values(), key=rank)


@dataclass(frozen=True, kw_only=True)
class Fastest:
    """The fastest correct candidate of a case, and the rows to hold against it."""

    row: Row
    baseline: Row | None  # the fastest
    tuned: list[Row]  # fuselab's own
    rivals: list[str]  # the candidates whose intervals overlap its own


def fastest(case: CaseTimings) -> Fastest | None:
    """Finds the fastest candidate in a case that has been through `without_failures`."""
    rows = ranked(case)
    candidates = [row for row in rows if row.family == "candidate"]
    if not candidates:
        return None
    best, *others = candidates
    return Fastest(
        row=best,
        baseline=next((row for row in rows if row.family == "baseline"), None),
        tuned=[row for row in rows if is_tuned(row)],
        rivals=[row.variant for row in others if not gain(best, row).is_clear],
    )


class HiddenFromTrace:
    """The row runs compiled code on a CPU, and a trace does not see inside that."""


class GapBetweenKernels:
    """The kernels' times do not account for the gap."""


@dataclass(frozen=True)
class NoLibraryGemm:
    """The row calls no library GEMM, so its kernels cannot be told apart by their roles."""

    own_ms: float
    eagers_gemm_ms: float


@dataclass(frozen=True)
class GapByRole:
    """How much more time than eager the row spends in kernels of each role."""

    gap_ms: float
    extra_ms: dict[KernelRole, float]


Reason = TraceConflict | HiddenFromTrace | GapBetweenKernels | NoLibraryGemm | GapByRole


@dataclass(frozen=True)
class AgainstEager:
    """A row's gain over eager, and what the two traces give as the reason."""

    row: Row
    eager: Row
    effect: Effect
    reason: Reason | None  # None without a clear gap, or without both traces


def _reason(row: Row, eager: Row, effect: Effect) -> Reason | None:
    if not (effect.is_clear and row.footprint and eager.footprint):
        return None
    if conflict := trace_conflict(row) or trace_conflict(eager):
        return conflict
    if row.device == "cpu" and (row.own_kernel or row.family == "baseline"):
        return HiddenFromTrace()
    gap_ms = abs(row.latency.median * (effect.value - 1))
    extra_ms = {role: time_in(row, role) - time_in(eager, role) for role in get_args(KernelRole)}
    traced_gap_ms = -sum(extra_ms.values()) if effect.is_clear_gain else sum(extra_ms.values())
    if traced_gap_ms < EXPLAINED * gap_ms:
        return GapBetweenKernels()
    if time_in(eager, "gemm") and not time_in(row, "gemm"):
        return NoLibraryGemm(own_ms=time_in(row, "epilogue"), eagers_gemm_ms=time_in(eager, "gemm"))
    return GapByRole(gap_ms, extra_ms)


def against_eager(case: CaseTimings) -> list[AgainstEager]:
    """Compares each other row of a case with eager's, the fastest first."""
    eager = case.eager
    if not eager:
        return []
    found = []
    for row in ranked(case):
        if row is not eager:
            effect = gain(row, eager)
            found.append(AgainstEager(row, eager, effect, _reason(row, eager, effect)))
    return found
