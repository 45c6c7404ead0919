"""Words what became of a row between two sweeps, and what the comparison comes to."""

from collections import Counter

from fuselab.analysis.regressions import (
    BaselineTime,
    Basis,
    Changes,
    Disturbed,
    InOneFolder,
    NewVerdict,
    NoBaseline,
    RelativeTime,
    SameSamples,
    TimedOnce,
)
from fuselab.report.notation import counted, with_interval
from fuselab.spec.terms import BASELINE

UNCHANGED = "it has the same verdict, and was timed in neither"  # of a row that has no Change
# Why a row is undecided and what to do about it, by its basis.
REMEDIES: dict[type, str] = {
    RelativeTime: "the interval reaches past the threshold. Repeat both with a larger timing.budget_s, at larger "
    "shapes or on a quieter machine, or raise threshold=.",
    Disturbed: "a timing was disturbed. Repeat that folder when the machine is idle.",
    NoBaseline: f"{BASELINE} was not timed in both. Repeat them with {BASELINE} among the variants.",
    TimedOnce: "only one folder has a time. Repeat the other with timed=true.",
    NewVerdict: "NEW skipped it, or the machine failed it. Remove the cause that is given above, and repeat NEW.",
    InOneFolder: "NEW is unfinished. Give its command again, with the same out=.",
}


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
        case TimedOnce():
            return "only one folder has a time"
        case SameSamples():
            return "both folders hold the same samples"
        case RelativeTime():
            return _relative_time(basis)


def conclusion(found: Changes) -> str:
    """Says whether anything regressed. If that cannot be told, it gives the remedies."""
    if found.regressions:
        return f"Regressions: {len(found.regressions)}"
    if found.undecided:
        reasons = Counter(type(change.basis) for change in found.undecided)
        lines = [f"Could not tell: a regression is possible in {counted(len(found.undecided), 'row')}."]
        lines += [f"  In {counted(count, 'row')}, {REMEDIES[reason]}" for reason, count in reasons.most_common()]
        return "\n".join(lines)
    has_lost_rows = any(change.outcome == "gone" for change in found.rows)
    text = "No regression in the rows that both folders have." if has_lost_rows else "No regression."
    has_times = any(isinstance(change.basis, RelativeTime | SameSamples) for change in found.rows)
    return text if has_times else f"{text} Only verdicts were compared."
