"""Finds the simplest description of the cases that a statement is true of."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuselab.analysis.timings import CaseTimings
from fuselab.spec.shapes import Gemm, Shape

MEASURES: dict[str, Callable[[Gemm], int]] = {
    "batch": lambda gemm: gemm.batch,
    "in_features": lambda gemm: gemm.in_features,
    "out_features": lambda gemm: gemm.out_features,
    "outputs": lambda gemm: gemm.batch * gemm.out_features,
    "products": lambda gemm: gemm.batch * gemm.in_features * gemm.out_features,
}


@dataclass(frozen=True)
class Only:
    """These shapes."""

    shapes: Sequence[Shape]


@dataclass(frozen=True)
class AllBut:
    """All shapes but these."""

    shapes: Sequence[Shape]


@dataclass(frozen=True, kw_only=True)
class Threshold:
    """The shapes at which a measure is at or past a bound, less the exceptions."""

    measure: str  # a key of MEASURES
    bound: int
    is_lower_bound: bool
    exceptions: Sequence[Shape]


ShapeSet = Only | AllBut | Threshold


class Part(NamedTuple):
    """Some shapes of one workload. None stands for all of them."""

    workload: str | None
    shapes: ShapeSet | None


Region = list[Part]


def _shapes(cases: Iterable[CaseTimings]) -> list[Shape]:
    return list({str(case.shape): case.shape for case in cases}.values())


def _thresholds(inside: Sequence[CaseTimings], outside: Sequence[CaseTimings]) -> Iterator[Threshold]:
    """Yields the tightest bounds on each measure that take in all the cases inside."""
    for name, measure in MEASURES.items():
        least = min(measure(case.gemm) for case in inside)
        above = _shapes(case for case in outside if measure(case.gemm) >= least)
        yield Threshold(measure=name, bound=least, is_lower_bound=True, exceptions=above)
        most = max(measure(case.gemm) for case in inside)
        below = _shapes(case for case in outside if measure(case.gemm) <= most)
        yield Threshold(measure=name, bound=most, is_lower_bound=False, exceptions=below)


def _length(shapes: ShapeSet) -> tuple[int, int]:
    """Counts the shapes and the bounds that a description names, and then ranks those that name equally many."""
    match shapes:
        case Only():
            return len(shapes.shapes), 0
        case Threshold():
            return 1 + len(shapes.exceptions), 1
        case AllBut():
            return len(shapes.shapes), 2


def _simplest(inside: Sequence[CaseTimings], outside: Sequence[CaseTimings]) -> ShapeSet:
    options: list[ShapeSet] = [Only(_shapes(inside)), AllBut(_shapes(outside)), *_thresholds(inside, outside)]
    return min(options, key=_length)


def region_of(inside: Sequence[CaseTimings], outside: Sequence[CaseTimings]) -> Region:
    """Describes the cases inside, exactly, among all that were measured. Neither side may be empty."""
    if {case.shape for case in inside}.isdisjoint(case.shape for case in outside):
        return [Part(None, _simplest(inside, outside))]
    parts = []
    for workload in dict.fromkeys(case.workload for case in inside):
        own_inside = [case for case in inside if case.workload == workload]
        own_outside = [case for case in outside if case.workload == workload]
        parts.append(Part(workload, _simplest(own_inside, own_outside) if own_outside else None))
    return parts
