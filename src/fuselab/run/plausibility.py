"""Decides whether a candidate's timing can be believed, given an untouched eager and the device's ceilings."""

from dataclasses import replace
from typing import NamedTuple

from fuselab.judge.truth import Truth
from fuselab.measure.readings import Ceilings, Measurement
from fuselab.measure.statistics import estimate
from fuselab.spec.cases import Case
from fuselab.verdicts.remarks import DriftedBaseline, SlowedBaseline, UnderFloor

CLEARLY_FASTER = 0.85  # of eager's time
SHORTEST_FLOORED_MS = 0.2  # of eager. A shorter call is mostly overhead, and no ceiling bounds that


class _Margins(NamedTuple):
    slower: float  # eager's time differs from one process to the next by up to this factor
    drifted: float
    least_drift_ms: float
    floor: float  # a measured ceiling is under the hardware's, and on a shared CPU far under


ON_CPU = _Margins(slower=1.25, drifted=2.0, least_drift_ms=1.0, floor=0.5)
ON_GPU = _Margins(slower=1.1, drifted=1.5, least_drift_ms=0.02, floor=0.85)


def _margins(case: Case) -> _Margins:
    return ON_GPU if case.on_gpu else ON_CPU


def slowed(measured: Measurement, untouched: Measurement, case: Case) -> bool:
    """True if the eager beside a candidate was slower than an untouched one."""
    mine = estimate(measured.baseline_ms)
    # Of a disturbed timing only the best call tells anything.
    theirs = estimate([min(untouched.samples_ms)] if untouched.disturbance else untouched.samples_ms)
    return mine.median > _margins(case).slower * theirs.median and mine.low > theirs.high


def with_baseline(measured: Measurement, untouched: Measurement) -> Measurement:
    """Makes the untouched eager the baseline.

    It is no fault to need this: a candidate can slow its neighbour merely by leaving the caches cold or the device hot.
    """
    factor = estimate(measured.baseline_ms).median / estimate(untouched.samples_ms).median
    moved = replace(measured, baseline_ms=untouched.samples_ms, disturbance=untouched.disturbance)
    return moved.with_remark(SlowedBaseline(factor))


def drift(measured: Measurement, earlier: Measurement, case: Case) -> DriftedBaseline | None:
    """Finds that eager has become far slower since it was first timed."""
    now = estimate(measured.baseline_ms)
    then = estimate(earlier.samples_ms)
    margins = _margins(case)
    if now.low < margins.drifted * then.high or now.low < then.high + margins.least_drift_ms:
        return None
    return DriftedBaseline(now.median, then.median)


def may_be_under_floor(measured: Measurement) -> bool:
    """True if it is clearly faster than eager, which does all of the work."""
    eager_ms = estimate(measured.baseline_ms).median
    is_faster = estimate(measured.samples_ms).high < CLEARLY_FASTER * eager_ms
    return not measured.disturbance and eager_ms > SHORTEST_FLOORED_MS and is_faster


def under_floor(measured: Measurement, truth: Truth, ceilings: Ceilings, case: Case) -> UnderFloor | None:
    """Finds a time that is too short for the reference's arithmetic, at the best rate of any type, or its traffic."""
    mine = estimate(measured.samples_ms)
    floor_ms = ceilings.floor_ms(truth.flops, truth.bytes)
    if mine.high >= _margins(case).floor * min(floor_ms, estimate(measured.baseline_ms).median):
        return None
    return UnderFloor(mine.median, floor_ms)
