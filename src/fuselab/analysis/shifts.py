"""How far a row's time moved between two sweeps, and how much of that the machine could have done alone."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuselab.analysis.study import Effect, latency, ratio
from fuselab.measure.statistics import Estimate, estimate
from fuselab.records import Row
from fuselab.variants import BASELINE

# What the same code's time can differ by between two processes, which no interval from within one of them shows.
UNSEEN_SHARE_ON_A_CPU, UNSEEN_MS_ON_A_GPU = 0.05, 0.001
# A neighbour on a CPU slows one kernel more than another, so one row's ratio can move as far as eager's own time does.
# The mean of n rows, timed at different moments, is allowed n to this power of that swing.
# It is fitted to repeated sweeps on a shared host.
SWING_POWER = -1.5


@dataclass(frozen=True)
class Shift:
    """A row's ratio to eager, new over old."""

    sampled: Effect
    unseen: float  # a factor on either side of it
    own: float  # its time, new over old


def _cost(row: Row, rows: Mapping[str, Row]) -> Estimate | None:
    """Its time as a multiple of eager's in the same round, which takes the machine's speed at that moment out of it."""
    assert row.timing is not None
    if row.timing.baseline_ms:
        rounds = zip(row.timing.samples_ms, row.timing.baseline_ms, strict=False)
        return estimate([mine / theirs for mine, theirs in rounds])
    eager = rows.get(f"{row.workload}/{row.shape}/{BASELINE}")
    return ratio(latency(row), latency(eager)).as_estimate if eager and eager.timing else None


def shift_of(key: str, olds: Mapping[str, Row], news: Mapping[str, Row], *, cpu: bool) -> Shift | None:
    """None unless eager was timed in both."""
    was, now = _cost(olds[key], olds), _cost(news[key], news)
    if not (was and now):
        return None
    before, after = latency(olds[key]).median, latency(news[key]).median
    unseen = UNSEEN_SHARE_ON_A_CPU if cpu else UNSEEN_MS_ON_A_GPU / statistics.harmonic_mean([before, after])
    return Shift(ratio(now, was), 1 + unseen, after / before)


def swing_of(olds: Mapping[str, Row], news: Mapping[str, Row]) -> float:
    """Eager's largest change at any shape over its smallest. It is 1 on a steady machine, however slow that has got."""
    changes = [
        latency(news[key]).median / latency(was).median
        for key, was in olds.items()
        if was.variant == BASELINE and was.timing and key in news and news[key].timing
    ]
    return max(changes, default=1) / min(changes, default=1)


def together(shifts: Sequence[Shift], swing: float) -> Effect:
    """Their geometric mean, with all that their samples and the machine leave open."""
    mean, count = statistics.geometric_mean(shift.sampled.value for shift in shifts), len(shifts)
    below = math.hypot(*(math.log(shift.sampled.value / shift.sampled.low) for shift in shifts))
    above = math.hypot(*(math.log(shift.sampled.high / shift.sampled.value) for shift in shifts))
    margin = statistics.geometric_mean(shift.unseen for shift in shifts) * swing ** (count**SWING_POWER)
    return Effect(mean, mean / margin / math.exp(below / count), mean * margin * math.exp(above / count))
