"""What fusion is worth against the depth of the product, which is its number of input features.

An epilogue's cost does not depend on the depth, and a product's grows with it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fuselab.analysis import advice, gaps, timings
from fuselab.analysis.timings import CaseTimings
from fuselab.store.speedups import Effect

DEPTH = "in_features"


class Point(NamedTuple):
    """What fusion is worth in one case."""

    case: CaseTimings
    gain: Effect  # of `fused` over `separate`
    room: float | None  # the most that any fusion could gain over the best baseline, where a trace gives that


def _point(case: CaseTimings) -> Point:
    twins = gaps.library_twins(case)
    assert twins is not None
    room = advice.room(case)
    return Point(case, twins.fusion, room.largest_gain if room else None)


def curves(of_one_workload: Sequence[CaseTimings]) -> list[list[Point]]:
    """Lists a curve, from shallow to deep, for each batch and width at which fusion was timed at several depths."""
    with_twins = [case for case in of_one_workload if gaps.library_twins(case)]
    found = []
    for cases in timings.series(with_twins, DEPTH):
        found.append([_point(case) for case in sorted(cases, key=lambda case: case.gemm)])
    return found
