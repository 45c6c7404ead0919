"""The steps from the naive manual GEMM to the tuned kernel, each with its gain and the evidence for it."""

from dataclasses import dataclass

from fuselab.analysis.gaps import MANUAL_GEMMS
from fuselab.analysis.kernels import KernelFacts, main_kernel, share_of_ceiling
from fuselab.analysis.timings import CaseTimings, gain, is_manual
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import Effect

WHOLE_WAY = (*MANUAL_GEMMS, "separate", "fused", "tuned")
TRAFFIC_COUNTERS = ("sectors_per_request", "load_requests", "shared_loads")  # those that a step's idea may lower
LEAST_FALL = 1.5  # a counter that falls by a smaller factor is no evidence


@dataclass(frozen=True)
class CounterFall:
    """One of the main kernel's counters is lower by this factor than in the step before."""

    counter: str
    factor: float


@dataclass(frozen=True)
class BytesSaved:
    """The step reads and writes this much less than the one before."""

    bytes: int


@dataclass(frozen=True)
class ShareOfCeiling:
    """The row keeps its arithmetic units this busy."""

    row: Row
    unit: str
    share: float


StepEvidence = CounterFall | BytesSaved | ShareOfCeiling


def _largest_fall(sweep: Sweep, before: Row, row: Row) -> CounterFall | None:
    """Finds the counter of traffic that falls the most from one row's main kernel to the other's."""
    old_kernel = main_kernel(sweep, before)
    new_kernel = main_kernel(sweep, row)
    if not (old_kernel and new_kernel):
        return None
    falls = []
    for counter in TRAFFIC_COUNTERS:
        old = old_kernel.counters.get(counter)
        new = new_kernel.counters.get(counter)
        if old and new and old > LEAST_FALL * new:
            falls.append(CounterFall(counter, old / new))
    return max(falls, key=lambda fall: fall.factor, default=None)


@dataclass(frozen=True, kw_only=True)
class Rung:
    """A manual GEMM with the epilogue inside, against the one that it builds on."""

    row: Row
    gain: Effect | None
    evidence: CounterFall | None
    share_of_ceiling: float | None
    kernel: KernelFacts | None  # its main one


def ladder(sweep: Sweep, case: CaseTimings) -> list[Rung]:
    """Lists the manual GEMMs that were timed with the epilogue inside."""
    rows = {name: row for name, row in case.rows.items() if is_manual(row) and "_unfused" not in name}
    rungs = []
    for name, row in rows.items():
        below = rows.get(sweep.manifest.variants[name].builds_on or "")
        rungs.append(
            Rung(
                row=row,
                gain=gain(row, below) if below else None,
                evidence=_largest_fall(sweep, below, row) if below else None,
                share_of_ceiling=share_of_ceiling(row, sweep.evidence.ceilings),
                kernel=main_kernel(sweep, row),
            )
        )
    return rungs


@dataclass(frozen=True)
class Step:
    """One variant on the way, against the one before it."""

    row: Row
    gain: Effect | None
    evidence: StepEvidence | None


def _evidence(sweep: Sweep, row: Row, before: Row | None) -> StepEvidence | None:
    """Finds what the counters or the counted bytes say of a step, or else how busy it keeps the arithmetic units."""
    if before and is_manual(row):
        fall = _largest_fall(sweep, before, row)
        if fall:
            return fall
    if before and (before.variant, row.variant) == ("separate", "fused") and before.work.bytes > row.work.bytes:
        return BytesSaved(before.work.bytes - row.work.bytes)
    ceilings = sweep.evidence.ceilings
    share = share_of_ceiling(row, ceilings)
    return ShareOfCeiling(row, ceilings.bounding_unit(row.work.unit), share) if ceilings and share else None


def steps(sweep: Sweep, case: CaseTimings) -> list[Step]:
    """Lists the steps. A variant that was not timed is passed over, so the gains always multiply to the whole way's."""
    found = []
    before = None
    for row in (case.rows[name] for name in WHOLE_WAY if name in case.rows):
        found.append(Step(row, gain(row, before) if before else None, _evidence(sweep, row, before)))
        before = row
    return found
