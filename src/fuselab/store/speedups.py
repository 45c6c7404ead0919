"""Ratios between timings, with their intervals. Every speed-up over eager is worked out here."""

from typing import NamedTuple

from fuselab.measure.statistics import Estimate, estimate
from fuselab.store.records import Row


class Effect(NamedTuple):
    """A ratio with its interval."""

    value: float
    low: float
    high: float

    def compared_with(self, threshold: float = 1.0) -> int:
        """Returns 1 if it is surely above the threshold, -1 if it is surely below, and otherwise 0."""
        if self.low > threshold:
            return 1
        return -1 if self.high < threshold else 0

    @property
    def is_clear(self) -> bool:
        """True if its interval does not hold 1."""
        return self.compared_with() != 0

    @property
    def is_clear_gain(self) -> bool:
        """True if its whole interval lies above 1."""
        return self.compared_with() > 0

    @property
    def inverse(self) -> "Effect":
        return Effect(1 / self.value, low=1 / self.high, high=1 / self.low)


def ratio(one: Estimate | Effect, other: Estimate | Effect) -> Effect:
    """Divides one by the other. The interval takes the far ends of both, so it holds 1 exactly when they overlap."""
    value, low, high = one
    other_value, other_low, other_high = other
    return Effect(value / other_value, low=low / other_high, high=high / other_low)


def baseline_latency(row: Row, eager: Row | None = None) -> Estimate | None:
    """Returns the latency that a row's speed-up is over.

    That is the one of the eager which was interleaved with it. Without one it is that of `eager`, its case's own row.
    """
    if row.timing and row.timing.baseline_ms:
        return estimate(row.timing.baseline_ms)
    return eager.latency if eager and eager.timing else None


def speedup(row: Row, eager: Row | None = None) -> Effect | None:
    """Returns a row's speed-up over its `baseline_latency`, or None if it lacks that or a timing of its own."""
    baseline = baseline_latency(row, eager)
    return ratio(baseline, row.latency) if baseline and row.timing else None
