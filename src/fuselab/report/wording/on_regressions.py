"""Words what became of a row between two sweeps."""

from fuselab.analysis.regressions import (
    BaselineTime,
    Basis,
    Disturbed,
    InOneFolder,
    NewVerdict,
    NoBaseline,
    RelativeTime,
)
from fuselab.report.notation import with_interval
from fuselab.spec.terms import BASELINE

UNCHANGED = "it has the same verdict, and was not timed in both"  # of a row that has no Change


def _relative_time(found: RelativeTime) -> str:
    text = f"{with_interval(found.effect)} the time"
    if found.rows > 1:
        text = f"over {found.rows} rows, {text}"
    if found.eager_moved:
        text += f", but it is mostly {BASELINE} that moved"
    if found.confirmed_by:
        text += f", confirmed by {found.confirmed_by}"
    return text


def detail(basis: Basis) -> str:
    """Gives the text that follows a change's outcome."""
    match basis:
        case InOneFolder(status):
            return status
        case NewVerdict(was, now):
            return f"{was} -> {now.status}. {now.cause}".strip()
        case Disturbed(why):
            return f"a timing was disturbed. {why}"
        case BaselineTime(effect):
            return f"{with_interval(effect)} the time, not as a ratio"
        case NoBaseline():
            return f"{BASELINE} was not timed in both"
        case RelativeTime():
            return _relative_time(basis)
