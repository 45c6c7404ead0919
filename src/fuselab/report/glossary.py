"""Defines the terms that the causes of some failed rows use. It goes by the rows' checks, and reads no cause."""

from collections.abc import Iterable

from fuselab.judge.policy import EVAL, OFFSET, SECOND, SIGNED, TIMED, WIDE
from fuselab.store.records import Row
from fuselab.verdicts import Check, Verdict, symptoms

INPUTS = {  # the trials that each definition covers
    (TIMED,): "The timed input is what the model's get_inputs returns.",
    (SECOND,): "The second input is another draw from get_inputs.",
    (OFFSET,): "The offset input is the timed one plus 100, which exposes cancellation.",
    (SIGNED, EVAL): "A signed input is standardised to mean 0 and variance 1.",
    WIDE: "A wide input has its columns spread over that range.",
}
IN_NORM = (
    "An error in norm is relative to the float64 result, and its limit follows from what honest arithmetic loses there."
)
# A record does not say on which trial one of these showed. It is nearly always the first, the timed one.
KINDS_WITHOUT_A_CHECK = {"dtype", symptoms.WrongShape.kind, symptoms.ChangedInput.kind, symptoms.ChangedParameter.kind}


def _first_failure(verdict: Verdict) -> Check | None:
    """The check that the cause of a wrong result quotes."""
    check = verdict.shown_check
    return check if verdict.status == "wrong" and check and not check.passed else None


def _quoted_trials(verdict: Verdict) -> set[str]:
    trials = set()
    if check := _first_failure(verdict):
        trials.add(check.trial)
    if KINDS_WITHOUT_A_CHECK.intersection(verdict.kind.split("+")):
        trials.add(TIMED.name)
    return trials


def _quotes_a_norm(verdict: Verdict) -> bool:
    check = _first_failure(verdict)
    return check is not None and not check.non_finite and check.error.norm > check.limit.norm


def definitions(rows: Iterable[Row]) -> list[str]:
    """Gives a sentence for each kind of input on which one of the rows failed, and one for an error in norm."""
    verdicts = [row.verdict for row in rows]
    quoted = {trial for verdict in verdicts for trial in _quoted_trials(verdict)}
    sentences = [text for trials, text in INPUTS.items() if any(trial.name in quoted for trial in trials)]
    if any(map(_quotes_a_norm, verdicts)):
        sentences.append(IN_NORM)
    return sentences
