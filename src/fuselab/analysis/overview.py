"""The ranking of a sweep's variants, and what went wrong in it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fuselab.analysis.timings import most_accurate
from fuselab.spec.shapes import Shape
from fuselab.store.records import Row, Sweep

CAUGHT = ("wrong", "crashed")  # the statuses that a faulty variant should get
NO_VERDICT = ("skipped", "unjudged")


def _geometric_mean(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


def ranking(table: pd.DataFrame) -> pd.DataFrame:
    """Ranks the variants in one workload's table by `behind`, their mean ratio to the fastest of their class.

    Those that are `lower` than the workload's type come last. Variants that ran at fewer shapes come after those that
    ran at all of them, since their means cover other shapes. A disturbed timing is left out. Without eager, `speedup`
    is empty.
    """
    lines = table[table.latency_ms.notna() & table.disturbed.isna()]
    fastest_ms = lines.groupby(["shape", "precision"]).latency_ms.transform("min")
    # An interval that ends below where the second lowest one starts overlaps no other.
    lows = lines.groupby(["shape", "precision"]).latency_low_ms
    second_low_ms = lows.transform(lambda own: own.nsmallest(2).iloc[1] if len(own) > 1 else np.inf)
    lines = lines.assign(behind=lines.latency_ms / fastest_ms, is_clear_win=lines.latency_high_ms < second_low_ms)
    ranked = lines.groupby(["variant", "family", "precision"], as_index=False).agg(
        speedup=("speedup", _geometric_mean),
        best=("speedup", "max"),
        worst=("speedup", "min"),
        behind=("behind", _geometric_mean),
        wins=("is_clear_win", "sum"),
        shapes=("shape", "size"),
        rel_error=("rel_error", "max"),
    )
    ranked = ranked.assign(lower=ranked.precision != most_accurate(table.precision))
    order = ranked.assign(partial=ranked.shapes < ranked.shapes.max())
    return ranked.loc[order.sort_values(["lower", "partial", "behind"]).index]


@dataclass(frozen=True)
class Surprise:
    """Something in a sweep that is not as it should be, with the row that shows it. The command then exits 1."""

    row: Row


class FailedVariant(Surprise):
    """A variant that is not faulty failed."""


class UncaughtFault(Surprise):
    """A faulty variant was not caught at its witness shape."""


class NothingJudged(Surprise):
    """No row has a verdict, and some could not be judged."""


class NothingRan(Surprise):
    """Every row was skipped."""


def has_failed(row: Row) -> bool:
    """True if the row has a verdict, and that is not `correct`."""
    return row.verdict.status not in ("correct", *NO_VERDICT)


def _is_at_witness(sweep: Sweep, row: Row) -> bool:
    witness = sweep.manifest.variants[row.variant].witness
    return witness is not None and str(row.shape) == str(witness)


def surprises(sweep: Sweep) -> list[Surprise]:
    """Lists what is wrong with the rows of a sweep that ran."""
    found: list[Surprise] = []
    for row in sweep.rows:
        if row.family != "faulty":
            if has_failed(row):
                found.append(FailedVariant(row))
        elif _is_at_witness(sweep, row) and row.verdict.status not in (*CAUGHT, "skipped"):
            found.append(UncaughtFault(row))
    unjudged = [row for row in sweep.rows if row.verdict.status == "unjudged"]
    if unjudged and all(row.verdict.status in NO_VERDICT for row in sweep.rows):
        found.append(NothingJudged(unjudged[0]))
    return found


def nothing_ran(sweep: Sweep) -> NothingRan | None:
    """Finds that a sweep has rows, and that all of them were skipped."""
    if sweep.rows and all(row.verdict.status == "skipped" for row in sweep.rows):
        return NothingRan(sweep.rows[0])
    return None


def wholly_skipped(rows: Iterable[Row]) -> list[Row]:
    """Finds the cases in which every variant was skipped, and returns the first row of each.

    Faulty variants do not count, since each adds a shape of its own to the sweep.
    """
    by_case: dict[tuple[str, Shape], list[Row]] = {}
    for row in rows:
        if row.family != "faulty":
            by_case.setdefault((row.workload, row.shape), []).append(row)
    return [own[0] for own in by_case.values() if all(row.verdict.status == "skipped" for row in own)]


def failures(sweep: Sweep) -> list[Row]:
    """Chooses one failed row for each variant and workload: at its witness shape if it has one, else the smallest."""
    chosen: dict[tuple[str, str], Row] = {}
    for row in sweep.rows:
        # A candidate whose wrong result may come from the pairing of its weights is unjudged, but has a diagnosis.
        if not (has_failed(row) or (row.family == "candidate" and row.verdict.diagnosis)):
            continue
        key = row.variant, row.workload
        if key not in chosen or _is_at_witness(sweep, row):
            chosen[key] = row
    return list(chosen.values())
