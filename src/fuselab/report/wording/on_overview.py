"""Sentences on what is not as it should be in a sweep."""

from collections.abc import Sequence

from fuselab.analysis.overview import FailedVariant, NothingJudged, NothingRan, Surprise, UncaughtFault
from fuselab.report.notation import listed
from fuselab.store.records import Row


def surprise(found: Surprise) -> str:
    row, verdict = found.row, found.row.verdict
    where = f"{row.variant} on {row.workload} at {row.shape}"
    match found:
        case FailedVariant():
            return f"{where}: {verdict.status}. {verdict.cause}"
        case UncaughtFault():
            return f"{where}, its witness shape, was not caught: {verdict.status}. {verdict.cause}".strip()
        case NothingJudged():
            return f"No row could be judged. {verdict.cause}"
        case NothingRan():
            return f"Nothing ran. {verdict.cause}"
    raise TypeError(found)


def skipped_cases(rows: Sequence[Row]) -> str:
    """Says at which of a workload's shapes nothing ran, given a row of each, and why at the first of them."""
    if not rows:
        return ""
    why = rows[0].verdict.cause if len(rows) == 1 else f"At the first: {rows[0].verdict.cause}"
    return f"Nothing ran at {listed([str(row.shape) for row in rows])}. {why}"


def disturbed(timed: Sequence[Row]) -> str:
    """Says at which shapes some of a workload's timings are left out, and why."""
    shapes = list(dict.fromkeys(str(row.shape) for row in timed if row.timing and row.timing.disturbed))
    return f"Timings at {listed(shapes)} were disturbed, and are left out." if shapes else ""
