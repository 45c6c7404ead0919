"""Sentences on what is not as it should be in a sweep."""

from fuselab.analysis.overview import FailedVariant, NothingJudged, NothingRan, Surprise, UncaughtFault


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
