"""The median of a sample and its 95% interval, assuming nothing about the distribution."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

FEWEST_SAMPLES = 6  # with fewer, even the smallest and the largest do not hold the median 95% of the time
ONE_IN = 40  # each end of the interval misses the median at most once in this many times


class Estimate(NamedTuple):
    """A median, and the ends of its 95% interval."""

    median: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """How far the interval reaches, as a share of the median."""
        return max(self.high - self.median, self.median - self.low) / self.median


@functools.cache
def _trimmed(count: int) -> int:
    """Counts the samples to drop from each end. The number that falls under the true median is binomial."""
    tail = 0
    for below in range(count):
        tail += math.comb(count, below)
        if ONE_IN * tail > 2**count:
            return max(0, below - 1)
    return 0


def estimate(samples: Sequence[float]) -> Estimate:
    """Estimates the median of whatever the samples were drawn from."""
    ordered = sorted(samples)
    trimmed = _trimmed(len(samples))
    return Estimate(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed])
