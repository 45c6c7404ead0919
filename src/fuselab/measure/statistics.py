"""The median of a sample and its 95% interval, assuming nothing about the distribution."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

FEWEST_SAMPLES = 6  # with fewer, even the smallest and the largest do not hold the median 95% of the time


class Estimate(NamedTuple):
    median: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        return max(self.high - self.median, self.median - self.low) / self.median


@functools.cache
def _trimmed(count: int) -> int:
    """How many samples to drop from each end. The number that falls under the true median is binomial."""
    tail = 0
    for below in range(count):
        tail += math.comb(count, below)
        if 40 * tail > 2**count:
            return max(0, below - 1)
    return 0


def estimate(samples: Sequence[float]) -> Estimate:
    ordered, trimmed = sorted(samples), _trimmed(len(samples))
    return Estimate(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed])
