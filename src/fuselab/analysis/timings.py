"""A sweep's timed rows by case, and the gain of one over another."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, get_args

from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.terms import BASELINE, Family
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import Effect, ratio, speedup
from fuselab.verdicts import Precision

SPLIT_PRODUCTS = 3  # fp16 products for each fp32 one, where the operands are split into halves


def gain(row: Row, over: Row) -> Effect:
    """Returns how many times faster one row is than another.

    Two rows that were timed apart, each beside an eager of its own, are compared through those.
    """
    assert row.timing is not None and over.timing is not None
    own_speedup = speedup(row)
    if own_speedup and over.variant == BASELINE:
        return own_speedup
    other_speedup = speedup(over)
    if own_speedup and other_speedup and row.timing.baseline_ms != over.timing.baseline_ms:
        return ratio(own_speedup, other_speedup)
    return ratio(over.latency, row.latency)


def error(row: Row) -> float:
    """Returns the relative error of a row's output on the timed input."""
    return row.verdict.checks[0].error.norm


def products(row: Row) -> int:
    """Counts the products that a row's arithmetic does for each of the model's."""
    return 1 if row.work.unit == row.precision else SPLIT_PRODUCTS


def model_flops(row: Row) -> int:
    """Counts the operations of the model as written, however many the row does for each."""
    return row.work.flops // products(row)


def is_manual(row: Row) -> bool:
    return row.family == "manual_gemm"


def is_back_end(row: Row) -> bool:
    """True for fuselab's back end. It chooses between our GEMM and the library's, so its row stands for neither."""
    return row.variant.partition("#")[0] == "compiled_fuselab"


def is_tuned(row: Row) -> bool:
    return row.family == "tuned" and not is_back_end(row)


def is_hand_written(row: Row) -> bool:
    """True if its GEMM is one of fuselab's own."""
    return is_manual(row) or is_tuned(row)


def is_library(row: Row) -> bool:
    """True if its GEMM is the library's."""
    return not (is_hand_written(row) or is_back_end(row))


def most_accurate(classes: Iterable[Precision]) -> Precision:
    """Returns the most accurate of some classes. Of a workload's rows, that is the type in which it was swept."""
    return min(classes, key=get_args(Precision).index, default="fp32")


def types_by_workload(sweep: Sweep) -> dict[str, Precision]:
    """Gives the type in which each workload that has rows was swept."""
    classes: dict[str, set[Precision]] = {}
    for row in sweep.rows:
        classes.setdefault(row.workload, set()).add(row.precision)
    return {workload: most_accurate(own) for workload, own in classes.items()}


class CaseTimings(NamedTuple):
    """The rows that were timed in one case, by variant."""

    workload: str
    shape: Shape
    precision: Precision  # the workload's type. Only the rows in that class compete; any others are in a lower one
    rows: dict[str, Row]

    @property
    def gemm(self) -> Gemm:
        return self.shape.gemm

    @property
    def eager(self) -> Row | None:
        return self.rows.get(BASELINE)

    @property
    def competing(self) -> list[Row]:
        return [row for row in self.rows.values() if row.precision == self.precision]

    @property
    def is_training(self) -> bool:
        """True if its times are those of a training step."""
        return any(row.backward for row in self.rows.values())

    @property
    def has_gemm(self) -> bool:
        """True if the case is known to have a matrix product, whose work was counted for every row."""
        return bool(self.shape.flops) and all(row.work.flops for row in self.rows.values())

    def best(self, wanted: Callable[[Row], bool] = lambda _: True) -> Row | None:
        """Returns the fastest of the competing rows that are wanted."""
        return min(filter(wanted, self.competing), key=lambda row: row.latency.median, default=None)

    def best_of(self, family: Family) -> Row | None:
        """Returns the fastest competing row of a family, other than the back end's."""
        return self.best(lambda row: row.family == family and not is_back_end(row))

    def only(self, rows: Iterable[Row]) -> "CaseTimings":
        """Narrows it to those of its rows."""
        return self._replace(rows={row.variant: row for row in rows})


def cases(sweep: Sweep) -> list[CaseTimings]:
    """Groups the timed rows by case. A disturbed timing is left out, and so is in no figure and no headline."""
    found: dict[tuple[str, Shape], dict[str, Row]] = {}
    for row in sweep.rows:
        if row.timing and not row.timing.disturbed:
            found.setdefault((row.workload, row.shape), {})[row.variant] = row
    types = types_by_workload(sweep)
    return [CaseTimings(workload, shape, types[workload], rows) for (workload, shape), rows in found.items()]


def series(of_one_workload: Iterable[CaseTimings], varied: str) -> list[list[CaseTimings]]:
    """Lists the sets of cases whose GEMMs differ in that one size only."""
    found: dict[Gemm, list[CaseTimings]] = {}
    for case in of_one_workload:
        found.setdefault(case.gemm._replace(**{varied: 0}), []).append(case)
    return [own for own in found.values() if len({case.gemm for case in own}) > 1]


def focus(of_one_workload: Iterable[CaseTimings]) -> CaseTimings | None:
    """Chooses the case to explain: the largest of those with the most timed variants other than baselines."""

    def completeness(case: CaseTimings) -> tuple[int, tuple[object, ...]]:
        return sum(row.family != "baseline" for row in case.rows.values()), case.shape.order

    return max(of_one_workload, key=completeness, default=None)
