"""How far a row's time moved between two sweeps, and how much of that may be run-to-run noise."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuselab.analysis.timings import Effect, latency, ratio
from fuselab.measure.statistics import Estimate, estimate
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row

# The same code's time can differ by this much between two processes. No interval from within one process shows that.
CPU_PROCESS_SHARE, GPU_PROCESS_MS = 0.05, 0.001
# Other programs on a CPU slow one kernel more than another, so a row's ratio can move as far as eager's own time does.
# The mean of n rows, timed at different moments, is allowed the factor noise ** (n ** NOISE_POWER).
# The power is fitted to repeated sweeps on a shared host.
NOISE_POWER = -1.5


@dataclass(frozen=True)
class RatioChange:
    """A row's ratio to eager, new over old."""

    sampled: Effect
    between_processes: float  # a factor on either side of it
    own: float  # its time, new over old


def _undisturbed(row: Row | None) -> bool:
    return bool(row and row.timing and not row.timing.disturbed)


def _cost(row: Row, rows: Mapping[str, Row]) -> Estimate | Effect | None:
    """Its time as a multiple of eager's in the same round, which takes the machine's speed at that moment out of it."""
    assert row.timing is not None
    if row.timing.baseline_ms:
        rounds = zip(row.timing.samples_ms, row.timing.baseline_ms, strict=False)
        return estimate([mine / theirs for mine, theirs in rounds])
    eager = rows.get(f"{row.workload}/{row.shape}/{BASELINE}")
    return ratio(latency(row), latency(eager)) if eager and _undisturbed(eager) else None


def change_of(key: str, olds: Mapping[str, Row], news: Mapping[str, Row], *, cpu: bool) -> RatioChange | None:
    """None unless eager was timed in both."""
    was, now = _cost(olds[key], olds), _cost(news[key], news)
    if not (was and now):
        return None
    before, after = latency(olds[key]).median, latency(news[key]).median
    between_processes = CPU_PROCESS_SHARE if cpu else GPU_PROCESS_MS / statistics.harmonic_mean([before, after])
    return RatioChange(ratio(now, was), 1 + between_processes, after / before)


def noise_of(olds: Mapping[str, Row], news: Mapping[str, Row]) -> float:
    """Eager's largest change at any shape over its smallest. It is 1 on a steady machine, however slow that has got."""
    changes = [
        latency(news[key]).median / latency(was).median
        for key, was in olds.items()
        if was.variant == BASELINE and _undisturbed(was) and _undisturbed(news.get(key))
    ]
    return max(changes, default=1) / min(changes, default=1)


def together(moves: Sequence[RatioChange], noise: float) -> Effect:
    """Their geometric mean, with an interval that covers their sampling error and the run-to-run noise."""
    mean, count = statistics.geometric_mean(move.sampled.value for move in moves), len(moves)
    below = math.hypot(*(math.log(move.sampled.value / move.sampled.low) for move in moves))
    above = math.hypot(*(math.log(move.sampled.high / move.sampled.value) for move in moves))
    margin = statistics.geometric_mean(move.between_processes for move in moves) * noise ** (count**NOISE_POWER)
    return Effect(mean, mean / margin / math.exp(below / count), mean * margin * math.exp(above / count))
