"""How the models in a sweep of users' models compare."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuselab.analysis import sustained
from fuselab.analysis.gaps import NAIVE, breakdowns
from fuselab.analysis.timings import CaseTimings, gain
from fuselab.analysis.winners import Spread
from fuselab.spec.terms import Family
from fuselab.store.records import Row
from fuselab.store.speedups import Effect

COMPARED: tuple[Family, ...] = ("tuned", "fused_epilogue", "manual_gemm")


class Standing(NamedTuple):
    """A model at its largest timed shape: the gain of each family's fastest variant over the best baseline."""

    case: CaseTimings
    baseline: Row
    gains: dict[Family, Effect]


def _standing(case: CaseTimings) -> Standing | None:
    baseline = case.best_of("baseline")
    if not baseline:
        return None
    gains = {}
    for family in COMPARED:
        if row := case.best_of(family):
            gains[family] = gain(row, baseline)
    return Standing(case, baseline, gains) if gains else None


def _leading_gain(standing: Standing) -> float:
    """The tuned kernel's gain, or without one the largest."""
    return standing.gains.get("tuned", max(standing.gains.values())).value


def standings(cases: Sequence[CaseTimings]) -> list[Standing]:
    """Lists the models that have a baseline and a variant of ours, from the tuned kernel's largest gain down."""
    largest = {case.workload: case for case in sorted(cases, key=lambda case: case.shape.order)}
    found = [standing for standing in map(_standing, largest.values()) if standing]
    return sorted(found, key=_leading_gain, reverse=True)


def gains_by_family(found: Sequence[Standing]) -> dict[Family, Spread]:
    """Sums up each family's gains over the models in which it was timed."""
    spreads = {}
    for family in COMPARED:
        ratios = [standing.gains[family].value for standing in found if family in standing.gains]
        if ratios:
            spreads[family] = Spread.of(ratios)
    return spreads


def sustained_gains(found: Sequence[Standing]) -> Spread | None:
    """Sums up the tuned kernel's gains under sustained load, if it was timed so in every model that has it."""
    tuned = [(standing.case, row) for standing in found if (row := standing.case.best_of("tuned"))]
    ratios = [ratio for case, row in tuned if (ratio := sustained.speedup(case, row))]
    return Spread.of(ratios) if ratios and len(ratios) == len(tuned) else None


@dataclass(frozen=True, kw_only=True)
class GapsOverModels:
    """The gap between the library's GEMM and the naive one, over several models."""

    models: int
    in_the_gemm: int  # the models with a clear gap that lies mostly there
    mean_gap: float  # these two are geometric means
    mean_fusion: float


def gaps_over(cases: Sequence[CaseTimings]) -> GapsOverModels | None:
    """Sums up the gaps, given one case of each model."""
    naive = [one for case in cases for one in breakdowns(case) if one.manual.fused.variant == NAIVE]
    if not naive:
        return None
    return GapsOverModels(
        models=len(naive),
        in_the_gemm=sum(one.gap.is_clear and one.is_in_the_gemm for one in naive),
        mean_gap=statistics.geometric_mean(one.gap.value for one in naive),
        mean_fusion=statistics.geometric_mean(one.library.fusion.value for one in naive),
    )
