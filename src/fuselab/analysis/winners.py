"""What won, where that changes, and what accuracy costs."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fuselab.analysis import sustained
from fuselab.analysis.regions import Region, region_of
from fuselab.analysis.timings import CaseTimings, error, gain, is_library
from fuselab.spec.terms import Family
from fuselab.store.records import Row
from fuselab.verdicts import Precision

CLEARLY_LOWER = 0.9  # of an error; the seed alone moves it by a few percent


@dataclass(frozen=True, kw_only=True)
class Winner:
    """The fastest row in a case's own type, and the rows to hold against it."""

    row: Row
    is_alone: bool  # no other variant was timed in that type
    rivals: list[str]  # the competing variants whose intervals overlap its own
    baseline: Row | None  # the fastest that competes
    sustained: float | None  # its speed-up over the fastest baseline under sustained load on a GPU
    faster_in_lower_precision: list[str]


def winner_of(case: CaseTimings) -> Winner | None:
    """Finds the winner, if any variant was timed in the case's type."""
    best = case.best()
    if not best:
        return None
    others = [row for row in case.competing if row is not best]
    lower = [row for row in case.rows.values() if row.precision != case.precision]
    return Winner(
        row=best,
        is_alone=not others,
        rivals=[row.variant for row in others if not gain(best, row).is_clear],
        baseline=case.best_of("baseline"),
        sustained=sustained.speedup(case, best),
        faster_in_lower_precision=[row.variant for row in lower if gain(row, best).is_clear_gain],
    )


@dataclass(frozen=True)
class Spread:
    """Some ratios in brief."""

    count: int
    low: float
    geometric_mean: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Spread":
        return cls(len(ratios), low=min(ratios), geometric_mean=statistics.geometric_mean(ratios), high=max(ratios))


@dataclass(frozen=True, kw_only=True)
class OverallWinner:
    """The competing variant that is fastest at the most shapes."""

    variant: str
    precision: Precision
    wins: int  # clear ones
    close: int  # shapes at which it reads fastest, but within the noise
    shapes: int
    over_baselines: Spread | None  # its gain over the best baseline at each shape, unless it is one itself


def overall(cases: Sequence[CaseTimings]) -> OverallWinner | None:
    """Finds the overall winner of one workload, if it has several shapes."""
    winners = [winner for winner in map(winner_of, cases) if winner]
    if len(winners) < 2:
        return None
    variant = statistics.mode(winner.row.variant for winner in winners)
    is_clear = [not winner.rivals for winner in winners if winner.row.variant == variant]
    ratios = []
    for case in cases:
        row = case.rows.get(variant)
        baseline = case.best_of("baseline")
        if row and baseline and row.family != "baseline":
            ratios.append(gain(row, baseline).value)
    spread = Spread.of(ratios) if ratios else None
    return OverallWinner(
        variant=variant,
        precision=cases[0].precision,
        wins=sum(is_clear),
        close=is_clear.count(False),
        shapes=len(winners),
        over_baselines=spread,
    )


@dataclass(frozen=True, kw_only=True)
class WinsOverLibrary:
    """At how many shapes a family's fastest variant beats every competing variant with the library's GEMM."""

    family: Family
    precision: Precision
    shapes: int
    wins: int
    unclear: int
    region: Region | None  # of its wins, if it wins at some shapes only


def wins_over_library(family: Family, cases: Sequence[CaseTimings]) -> WinsOverLibrary | None:
    """Counts a family's wins, if any case has both sides."""
    won, rest = [], []
    unclear = 0
    for case in cases:
        own = case.best_of(family)
        library = case.best(is_library)
        if not (own and library):
            continue
        effect = gain(own, library)
        if effect.is_clear_gain:
            won.append(case)
        else:
            rest.append(case)
        if not effect.is_clear:
            unclear += 1
    if not (won or rest):
        return None
    region = region_of(won, rest) if won and rest else None
    return WinsOverLibrary(
        family=family,
        precision=cases[0].precision,
        shapes=len(won) + len(rest),
        wins=len(won),
        unclear=unclear,
        region=region,
    )


def pareto_front(case: CaseTimings) -> list[Row]:
    """Lists, from the fastest on, each row that is clearly more accurate than all that are faster."""
    front: list[Row] = []
    for row in sorted(case.rows.values(), key=lambda row: (row.latency.median, error(row))):
        if not front or error(row) < CLEARLY_LOWER * error(front[-1]):
            front.append(row)
    return front
