"""The failed rows that the report of a sweep or a check shows one by one."""

from typing import NamedTuple

from fuselab.analysis import overview
from fuselab.report import figures
from fuselab.report.canvas import Picture
from fuselab.store.records import Row, Sweep

MOST_ERROR_MAPS = 40


class ShownFailure(NamedTuple):
    """One item of failures.html."""

    row: Row
    error_map: Picture | None


def shown(sweep: Sweep) -> list[ShownFailure]:
    """Lists the failures. The first ones get a map of their error, if they have a diagnosis."""
    found = []
    for place, row in enumerate(overview.failures(sweep)):
        diagnosis = row.verdict.diagnosis
        error_map = figures.error_map(diagnosis) if diagnosis and place < MOST_ERROR_MAPS else None
        found.append(ShownFailure(row, error_map))
    return found
