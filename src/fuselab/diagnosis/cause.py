"""Writes the cause of a wrong result: the mistakes that were found, and where any other error lies."""

import math
from collections.abc import Mapping, Sequence

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.evidence import Target, on_device, targets_of
from fuselab.diagnosis.location import Location, locate
from fuselab.diagnosis.mistakes import unwritten
from fuselab.diagnosis.search import Explanation, Search
from fuselab.judge import Truth, WrongResult
from fuselab.judge.comparison import in_words
from fuselab.judge.distance import distance, load
from fuselab.judge.trials import LARGE_VALUES
from fuselab.reference.tensors import is_output
from fuselab.spec.terms import Precision
from fuselab.spec.workloads import Case
from fuselab.store.records import Diagnosis, Loss, Verdict


def _constant(targets: Sequence[Target], name: str) -> str | None:
    """If the tensor has one value on every trial, no mistake could be told from another."""
    trials = [target for target in targets if target.name == name]
    if not is_output(name) or sum(target.size for target in trials) < 2 or any(t.check.passed for t in trials):
        return None
    if all(load(target.stored).isnan().all() for target in trials):
        return "its output is never written, or is NaN throughout"
    values = {extreme.item() for target in trials for extreme in load(target.stored).aminmax()}
    return f"its output is all {values.pop():g}, whatever the truth" if len(values) == 1 else None


def _drops_nan(wrong: WrongResult, name: str, limit: Loss) -> bool:
    """True if the result is right but for being finite where the truth is NaN."""
    actual, truth = load(wrong.results[name]), wrong.truth.tensors[name]
    if not (truth.nans and actual.is_floating_point()):
        return False
    undefined = load(truth).isnan()
    error = distance(actual.masked_fill(undefined, math.nan), truth).loss
    is_right_elsewhere = error.norm <= limit.norm and error.element <= limit.element
    return is_right_elsewhere and bool(actual[undefined].isfinite().any())


def _ambiguity(found: Hypothesis, renamed: Mapping[str, str]) -> str | None:
    """The mistake may be ours, if it is in tensors that we paired by something other than their names."""
    if not renamed.keys() & set(found.confusable):
        return None
    own = [renamed.get(name, name) for name in found.confusable]
    partners = found.confusable[::-1] if own[1:] else [f"{found.confusable[0]}.T"]
    return (
        f"Its tensors match the reference's ambiguously: as they were paired, {found.text}; "
        f"if that is as meant, say so with mapping=[{','.join(map('{}:{}'.format, own, partners))}]."
    )


def _explain(case: Case, targets: Sequence[Target], wrong: WrongResult, name: str) -> Explanation:
    if constant := _constant(targets, name):
        return Explanation((Hypothesis("unwritten", constant),))
    # A counter such as num_batches_tracked follows from other mistakes, so it counts only if nothing else is wrong.
    counters = [target for target in targets if not is_output(target.name) and "int" in target.stored.dtype]
    if is_output(name):
        more = list(unwritten.tails(name, load(wrong.results[name]), load(wrong.truth.tensors[name])))
    else:
        more = [unwritten.counter(name)] * any(target.name == name for target in counters)
    wanted = [target for target in targets if target not in counters or target.name == name]
    try:
        return Search(case, wanted, more, wrong.later.get(LARGE_VALUES.name, {})).run()
    finally:
        on_device.cache_clear()


def diagnose(
    case: Case, precision: Precision, verdict: Verdict, wrong: WrongResult, truths: Sequence[Truth]
) -> Verdict:
    own = {check.tensor: check for check in verdict.checks if check.trial == wrong.truth.trial.name}

    def located(name: str) -> Location:
        actual = load(wrong.results[name]).to(case.device)
        return locate(actual, wrong.truth.tensors[name], own[name].limit.element)

    name = next(name for name, check in own.items() if not check.passed)  # outputs come first
    where = located(name)
    shown = where if is_output(name) else located(next(iter(wrong.results)))
    targets = targets_of(verdict.checks, wrong, truths)
    found = _explain(case, targets, wrong, name)
    if not found.mistakes and _drops_nan(wrong, name, own[name].limit):
        with_nans = {truth.trial for truth in truths if truth.tensors[name].nans}
        others = [target for target in found.unexplained if target.name != name or target.trial not in with_nans]
        found = Explanation((Hypothesis("omission", "it drops a NaN, as fmaxf does"),), others)
    mistake = ", and that ".join(mistake.text for mistake in found.mistakes)
    diagnosis = Diagnosis(
        trial=wrong.truth.trial.name,
        mistake=mistake,
        approximate=any(mistake.approximate for mistake in found.mistakes),
        tried=found.tried,
        location=f"The error in {in_words(name)} {where.text}.",
        size=shown.size,
        error_map=shown.error_map,
    )

    # A kernel with a logical mistake meets no lower class, even if the mistake's effect is small.
    meets = verdict.meets if all(mistake.kind == "precision" for mistake in found.mistakes) else None
    lead = f"The cause is {'probably ' * found.probable}that {mistake}"
    aside = "that is within the limits of" if where.confined else "it meets the lower precision"
    cause = f"{lead if mistake else f'The cause is unknown, and the error {where.text}'}: {wrong.symptom}"
    cause += f"; {aside} {meets}." if meets else "."
    for rival in found.rivals:
        cause += f" These results would also fit the mistake that {rival.text}."
    if mistake and (rest := next(iter(found.unexplained), None)):
        cause += f" Another fault, of unknown cause, shows in {in_words(rest.name)} on the {rest.trial.name} input."
    kinds = [*verdict.cause_kind.split("+"), *(mistake.kind for mistake in found.mistakes)]
    kinds += ["unknown"] * bool(found.unexplained or not mistake)

    doubts = (_ambiguity(mistake, wrong.renamed) for mistake in found.mistakes)
    # A constructor that folds a factor into a weight gives the same result as a wrong constant.
    certain = (mistake or where.confined) and "constant" not in kinds
    if ambiguous := next(filter(None, doubts), None if certain else wrong.ambiguity):
        cause, kinds = ambiguous, ["mapping"]
    diagnosed = {
        "status": "unjudged" if ambiguous else "wrong",
        "cause": cause,
        "cause_kind": "+".join(filter(None, dict.fromkeys(kinds))),
        "meets": meets,
        "autopsy": diagnosis,
    }
    return verdict.model_copy(update=diagnosed)
