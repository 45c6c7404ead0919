"""How far a row's time moved between two sweeps, and how much of that may be run-to-run noise."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuselab.measure.statistics import Estimate, estimate
from fuselab.spec.cases import row_key
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row
from fuselab.store.speedups import Effect, ratio

# The same code's time can differ by this much between two processes. No interval from within one process shows that.
CPU_PROCESS_SHARE = 0.05
GPU_PROCESS_MS = 0.001
# Other programs on a CPU slow one kernel more than another, so a row's ratio can move as far as eager's own time does.
# The mean of n rows, timed at different moments, is allowed the factor noise ** (n ** NOISE_POWER).
# The power is fitted to repeated sweeps on a shared host.
NOISE_POWER = -1.5

Rows = Mapping[str, Row]  # of one sweep, by their keys


@dataclass(frozen=True, kw_only=True)
class RatioChange:
    """How one row moved, as its new value over its old one."""

    sampled: Effect  # of its ratio to eager, with the sampling error
    between_processes: float  # a factor on either side of that
    own_time: float  # of its time alone


def _is_undisturbed(row: Row | None) -> bool:
    return bool(row and row.timing and not row.timing.disturbed)


def _over_eagers_time(row: Row, rows: Rows) -> Estimate | Effect | None:
    """Returns a row's time as a multiple of eager's.

    Where it can, it divides round by round, which takes out the machine's speed at each moment.
    """
    assert row.timing is not None
    if row.timing.baseline_ms:
        rounds = zip(row.timing.samples_ms, row.timing.baseline_ms, strict=False)
        return estimate([own_ms / eager_ms for own_ms, eager_ms in rounds])
    eager = rows.get(row_key(row.workload, row.shape, BASELINE))
    return ratio(row.latency, eager.latency) if eager and _is_undisturbed(eager) else None


def change_of(key: str, old_rows: Rows, new_rows: Rows, *, on_cpu: bool) -> RatioChange | None:
    """Works out how a row that was timed in both sweeps moved. None unless eager was timed in both too."""
    was = _over_eagers_time(old_rows[key], old_rows)
    now = _over_eagers_time(new_rows[key], new_rows)
    if not (was and now):
        return None
    old_ms = old_rows[key].latency.median
    new_ms = new_rows[key].latency.median
    share = CPU_PROCESS_SHARE if on_cpu else GPU_PROCESS_MS / statistics.harmonic_mean([old_ms, new_ms])
    return RatioChange(sampled=ratio(now, was), between_processes=1 + share, own_time=new_ms / old_ms)


def noise_of(old_rows: Rows, new_rows: Rows) -> float:
    """Returns eager's largest change at any shape over its smallest. It is 1 on a steady machine, however slow."""
    changes = [
        new_rows[key].latency.median / was.latency.median
        for key, was in old_rows.items()
        if was.variant == BASELINE and _is_undisturbed(was) and _is_undisturbed(new_rows.get(key))
    ]
    return max(changes, default=1) / min(changes, default=1)


def together(moves: Sequence[RatioChange], noise: float) -> Effect:
    """Returns the moves' geometric mean, with an interval that covers their sampling error and the noise."""
    count = len(moves)
    mean = statistics.geometric_mean(move.sampled.value for move in moves)
    # The sampling errors are independent, so their logarithms add in quadrature.
    below = math.hypot(*(math.log(move.sampled.value / move.sampled.low) for move in moves))
    above = math.hypot(*(math.log(move.sampled.high / move.sampled.value) for move in moves))
    between_processes = statistics.geometric_mean(move.between_processes for move in moves)
    margin = between_processes * noise ** (count**NOISE_POWER)
    return Effect(mean, low=mean / margin / math.exp(below / count), high=mean * margin * math.exp(above / count))
