"""Splits the gap between the library's GEMM and a manual one into the GEMM's part and the part of fusion."""

from dataclasses import dataclass
from typing import NamedTuple

from fuselab.analysis.timings import CaseTimings, gain
from fuselab.store.records import Row
from fuselab.store.speedups import Effect

NAIVE = "manual_naive"
LADDER = (NAIVE, "manual_coalesced", "manual_tiled", "manual_registers")  # in fp32; each builds on the one before
TENSOR_CORES = "manual_tensor_cores"  # the only one in half types
MANUAL_GEMMS = (*LADDER, TENSOR_CORES)
WITH_AN_UNFUSED_TWIN = (NAIVE, "manual_registers", TENSOR_CORES)


class Twins(NamedTuple):
    """One GEMM, with a kernel for each step of its epilogue, and with the epilogue fused."""

    unfused: Row
    fused: Row

    @property
    def fusion(self) -> Effect:
        """The gain from fusing."""
        return gain(self.fused, self.unfused)

    @property
    def are_alike(self) -> bool:
        """True if both make the same passes, as where no epilogue has more than one step."""
        return self.fused.work.bytes == self.unfused.work.bytes


@dataclass(frozen=True)
class Breakdown:
    """The four rows that split a gap. The gap between the two fused ones is exactly `gemm_ms + fusion_ms`."""

    library: Twins
    manual: Twins

    @property
    def gap(self) -> Effect:
        """The library's gain, with both fused."""
        return gain(self.library.fused, self.manual.fused)

    @property
    def unfused_gap(self) -> Effect:
        """The library's gain, with neither fused."""
        return gain(self.library.unfused, self.manual.unfused)

    @property
    def gemm_ms(self) -> float:
        """How much longer the manual GEMM takes, with the same epilogue after it."""
        return self.manual.unfused.latency.median - self.library.unfused.latency.median

    @property
    def fusion_ms(self) -> float:
        """How much more time fusing saves the library than it saves the manual GEMM."""
        return self.manual.fused.latency.median - self.library.fused.latency.median - self.gemm_ms

    @property
    def is_in_the_gemm(self) -> bool:
        """True if the GEMM does at least as much for the winner as fusion does."""
        side = self.gap.compared_with()
        return side * self.gemm_ms >= side * self.fusion_ms


def twins_in(case: CaseTimings, unfused: str, fused: str) -> Twins | None:
    """Returns the rows of those two variants, if both were timed."""
    if unfused in case.rows and fused in case.rows:
        return Twins(case.rows[unfused], case.rows[fused])
    return None


def library_twins(case: CaseTimings) -> Twins | None:
    """Returns the two rows with the library's GEMM, if both were timed."""
    return twins_in(case, unfused="separate", fused="fused")


def breakdowns(case: CaseTimings) -> list[Breakdown]:
    """Splits the gap to each manual GEMM for which the case has all four rows."""
    library = library_twins(case)
    found = []
    for name in WITH_AN_UNFUSED_TWIN:
        manual = twins_in(case, unfused=f"{name}_unfused", fused=name)
        if library and manual:
            found.append(Breakdown(library, manual))
    return found


class ManualGemms(NamedTuple):
    """The manual GEMMs that were timed with the epilogue inside, by how they stand against `fused`."""

    faster: dict[str, Effect]  # each with its gain
    others: list[str]


def manual_gemms(case: CaseTimings) -> ManualGemms:
    """Sorts out those that clearly beat `fused`, which the case must have."""
    gains = {name: gain(case.rows[name], case.rows["fused"]) for name in MANUAL_GEMMS if name in case.rows}
    faster = {name: effect for name, effect in gains.items() if effect.is_clear_gain}
    return ManualGemms(faster, others=[name for name in gains if name not in faster])
