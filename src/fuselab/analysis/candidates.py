"""What a check found: how many candidates are right, which is fastest, and why each is faster or slower than eager."""

from collections.abc import Sequence
from typing import NamedTuple

from fuselab.analysis.kernels import time_in, trace_conflict
from fuselab.analysis.timings import CaseTimings, digits, duration, gain, latency, listed, over_eager
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row

EXPLAINED = 0.5  # the least share of a gap that the trace must show, before it is given as the reason
DECIDES = {"unjudged": 1, "correct": 2, "skipped": 3}  # the lowest does; a failure is 0
PARTS = {"gemm": "matrix products", "epilogue": "the other kernels"}


class Outcome(NamedTuple):
    """A candidate over all its sizes."""

    row: Row  # its first failure; without one, its largest correct size
    sizes: dict[str, list[str]]  # by status

    @property
    def status(self) -> str:
        return self.row.verdict.status


def outcomes(rows: Sequence[Row]) -> list[Outcome]:
    """One failure at any size decides. A size that was skipped says nothing, unless all were."""
    by_variant: dict[str, list[Row]] = {}
    for row in rows:
        if row.family == "candidate":
            by_variant.setdefault(row.variant, []).append(row)
    found = []
    for own in by_variant.values():
        by_status: dict[str, list[Row]] = {}
        for row in own:
            by_status.setdefault(row.verdict.status, []).append(row)
        status = min(by_status, key=lambda status: DECIDES.get(status, 0))
        sizes = {status: [str(row.shape) for row in rows] for status, rows in by_status.items()}
        found.append(Outcome(by_status[status][-1 if status == "correct" else 0], sizes))
    return found


def sound_cases(cases: Sequence[CaseTimings], found: Sequence[Outcome]) -> list[CaseTimings]:
    """Without the timings of candidates that fail at another size."""
    failed = {one.row.variant for one in found if one.status != "correct"}
    kept = (case._replace(rows={name: row for name, row in case.rows.items() if name not in failed}) for case in cases)
    return [case for case in kept if case.rows]


def tally(found: Sequence[Outcome]) -> list[str]:
    if not found:
        return ["No candidate was judged."]
    correct = sum(one.status == "correct" for one in found)
    if found[1:]:
        lead = f"{correct} of {len(found)} candidates {'is' if correct == 1 else 'are'} correct."
    else:
        lead = f"The verdict on {found[0].row.variant} is {found[0].status}."
    missed = sum(one.status == "wrong" and bool(one.row.verdict.passes_allclose) for one in found)
    return [
        lead,
        *[f"KernelBench's test would pass {missed} that {'is' if missed == 1 else 'are'} wrong."] * bool(missed),
    ]


def ranked(case: CaseTimings) -> list[Row]:
    def rank(row: Row) -> float:
        effect = over_eager(row, case)
        return -effect.value if effect else latency(row).median

    return sorted(case.rows.values(), key=rank)


def headline(case: CaseTimings) -> list[str]:
    """`case` is one of `sound_cases`."""
    rows = ranked(case)
    candidates, peers = ([row for row in rows if row.family == family] for family in ("candidate", "baseline"))
    if not candidates:
        eager = case.rows.get(BASELINE)
        aside = f", and {BASELINE} takes {duration(latency(eager).median)}" if eager else ""
        return [f"No correct candidate has a timing to rely on{aside}."]
    best = candidates[0]
    found = [f"The fastest correct candidate is {best.variant}, at {duration(latency(best).median)}."]
    against = [f"{gain(best, row).in_brief} {row.variant}, the best {row.precision} baseline" for row in peers[:1]]
    against += [f"{gain(best, row).in_brief} fuselab's own, {row.variant}" for row in rows if row.family == "tuned"]
    if against:
        found.append(f"In {best.precision} it is {', and '.join(against)}.")
    if rivals := [row.variant for row in candidates[1:] if not gain(best, row).compared_with()]:
        found.append(f"It is within the noise of {listed(rivals)}.")
    return found


def reason(row: Row, eager: Row | None) -> str:
    """From the two traces. Where they do not show the gap, it says so."""
    if not eager or row is eager:
        return ""
    effect = gain(row, eager)
    claim = f"It is {effect.in_words} {BASELINE}."
    if not (effect.compared_with() and row.footprint and eager.footprint):
        return claim
    if conflict := trace_conflict(row) or trace_conflict(eager):
        return f"{claim} {conflict}"
    mine, theirs = row.footprint, eager.footprint
    gpu, side = row.device != "cpu", effect.compared_with()
    gap = abs(latency(row).median * (effect.value - 1))
    extra = {role: time_in(row, role) - time_in(eager, role) for role in PARTS}
    unit = ("kernel" if gpu else "operator") + "s" * (len(mine.kernels) != 1)
    counts = f"{len(mine.kernels)} {unit} against {len(theirs.kernels)}"
    memory = f"holds {digits(mine.peak_bytes / 2**20)} MiB at its peak against {digits(theirs.peak_bytes / 2**20)}"
    if not gpu and (row.own_kernel or row.family == "baseline"):
        return f"{claim} It {memory}. On a CPU the trace does not see inside compiled code, so it gives no reason."
    if -side * sum(extra.values()) < EXPLAINED * gap:
        why = "The trace does not show the gap, which lies between the kernels or in the host's work."
    elif time_in(eager, "gemm") and not time_in(row, "gemm"):
        own, library = duration(time_in(row, "epilogue")), duration(time_in(eager, "gemm"))
        why = f"It calls no library GEMM: its kernels take {own}, and eager's matrix products {library}."
    else:
        spent = {PARTS[role]: ms for role, ms in extra.items() if ms}
        parts = [f"{duration(abs(ms))} {'more' if ms > 0 else 'less'} in {part}" for part, ms in spent.items()]
        why = f"Of a gap of {duration(gap)}, it spends {' and '.join(parts)}."
    return f"{claim} {why} It runs {counts}, and {memory}."
