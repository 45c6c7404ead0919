"""A sweep's timed rows by case, and the ratio between two of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fuselab.measure.statistics import Estimate, estimate
from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row, Sweep


def digits(value: float) -> str:
    """Three significant digits, and no exponent at any size that a time or a ratio has."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def scientific(value: float) -> str:
    """As in 7.2e-7."""
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e") if value else "0"


def listed(names: Sequence[str], most: int = 4) -> str:
    shown = [*names[:most], *([f"{len(names) - most} more"] if names[most:] else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def duration(ms: float) -> str:
    return f"{digits(ms * 1e3)} µs" if abs(ms) < 1 else f"{digits(ms)} ms"


class Effect(NamedTuple):
    """A ratio. Its interval takes the far ends of both sides' intervals, so it holds 1 exactly when they overlap."""

    value: float
    low: float
    high: float

    def compared_with(self, threshold: float = 1.0) -> int:
        """1 if it is surely above, -1 if surely below, else 0."""
        return (self.low > threshold) - (self.high < threshold)

    def __str__(self) -> str:
        """With as many decimals as it takes to tell the interval's ends from each other, and from 1."""
        decimals = len(digits(self.value).partition(".")[2])
        has_width = self.low != self.high
        while has_width and decimals < 4 and len({round(x, decimals) for x in (self.low, self.high, 1)}) < 3:
            decimals += 1
        return f"{self.value:,.{decimals}f}x ({self.low:,.{decimals}f} to {self.high:,.{decimals}f})"

    @property
    def in_words(self) -> str:
        """For a gain: what goes between "A is" and "B"."""
        if not self.compared_with():
            return f"at {self}, not measurably different from"
        return f"{self} faster than" if self.compared_with() > 0 else f"{self.inverse} slower than"

    @property
    def inverse(self) -> "Effect":
        return Effect(1 / self.value, 1 / self.high, 1 / self.low)

    @property
    def times(self) -> str:
        """Without the interval. A gain that is real never reads 1.00x."""
        is_lost = self.compared_with() and digits(self.value) == "1.00"
        return str(self).partition(" ")[0] if is_lost else f"{digits(self.value)}x"

    @property
    def with_doubt(self) -> str:
        return self.times + ("" if self.compared_with() else ", within the noise")

    @property
    def in_brief(self) -> str:
        """`in_words` without the interval."""
        if not self.compared_with():
            return "not measurably different from"
        return f"{self.times} faster than" if self.compared_with() > 0 else f"{self.inverse.times} slower than"


def latency(row: Row) -> Estimate:
    assert row.timing is not None
    return estimate(row.timing.samples_ms)


def ratio(one: Estimate | Effect, other: Estimate | Effect) -> Effect:
    (value, low, high), (other_value, other_low, other_high) = one, other
    return Effect(value / other_value, low / other_high, high / other_low)


def gain(row: Row, over: Row) -> Effect:
    """Two rows that were timed apart, each beside an eager of its own, are compared through those."""
    assert row.timing is not None and over.timing is not None
    mine, theirs = row.timing.baseline_ms, over.timing.baseline_ms
    if mine and over.variant == BASELINE:
        return ratio(estimate(mine), latency(row))
    if mine and theirs and mine != theirs:
        return ratio(ratio(estimate(mine), latency(row)), ratio(estimate(theirs), latency(over)))
    return ratio(latency(over), latency(row))


def over_eager(row: Row, case: "CaseTimings") -> Effect | None:
    eager = eager_beside(row, case)
    return ratio(eager, latency(row)) if eager else None


def eager_beside(row: Row, case: "CaseTimings") -> Estimate | None:
    """The latency that the row's speed-up is over: that of the eager which was interleaved with it."""
    if row.timing and row.timing.baseline_ms:
        return estimate(row.timing.baseline_ms)
    return latency(case.rows[BASELINE]) if BASELINE in case.rows else None


def error(row: Row) -> float:
    """Of the output, on the timed input."""
    return row.verdict.checks[0].error.norm


def products(row: Row) -> int:
    """How many products its arithmetic does for each of the model's: three where it splits fp32 into fp16 halves."""
    return 1 if row.work.unit == row.precision else 3


def model_flops(row: Row) -> int:
    return row.work.flops // products(row)


def is_ladder(row: Row) -> bool:
    return row.family == "manual_gemm"


def is_hand_written(row: Row) -> bool:
    return row.family in ("manual_gemm", "tuned")


def is_library(row: Row) -> bool:
    return not is_hand_written(row)


class CaseTimings(NamedTuple):
    """The rows that were timed in one case: one workload at one shape."""

    workload: str
    shape: Shape
    rows: dict[str, Row]

    @property
    def gemm(self) -> Gemm:
        return self.shape.gemm

    def best(self, wanted: Callable[[Row], bool] = lambda _: True) -> Row | None:
        """The fastest fp32 row of a kind."""
        rows = (row for row in self.rows.values() if row.precision == "fp32" and wanted(row))
        return min(rows, key=lambda row: latency(row).median, default=None)


def cases(sweep: Sweep) -> list[CaseTimings]:
    """A timing that was disturbed is left out, and so is in no figure and no headline."""
    found: dict[tuple[str, Shape], dict[str, Row]] = {}
    for row in sweep.rows:
        if row.timing and not row.timing.disturbed:
            found.setdefault((row.workload, row.shape), {})[row.variant] = row
    return [CaseTimings(*key, rows) for key, rows in found.items()]


def focus(of_one_workload: Iterable[CaseTimings]) -> CaseTimings | None:
    """The case to explain: the largest at which the most kernels of our own were timed."""

    def completeness(case: CaseTimings) -> tuple[int, tuple[object, ...]]:
        families = Counter(row.family for row in case.rows.values())
        return families.total() - families["baseline"], case.shape.order

    return max(of_one_workload, key=completeness, default=None)
