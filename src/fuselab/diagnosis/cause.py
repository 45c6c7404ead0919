"""Searches for the cause of a wrong result: the mistakes that reproduce it, and where its error lies."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis, budget
from fuselab.diagnosis.evidence import Target, on_device, targets_of
from fuselab.diagnosis.location import locate
from fuselab.diagnosis.mistakes import unwritten
from fuselab.diagnosis.search import Explanation, Scope, Search
from fuselab.judge.distance import distance
from fuselab.judge.policy import LARGE_VALUES
from fuselab.judge.storage import load, load_on
from fuselab.judge.subject import Subject
from fuselab.judge.truth import Truth, WrongResult
from fuselab.verdicts import Check, Result
from fuselab.verdicts.findings import Mistake, Searched


def _constant(targets: Sequence[Target], result: Result, device: str) -> str | None:
    """Describes an output that has one value on every trial. No mistake could then be told from another."""
    own = [target for target in targets if target.result == result]
    if not result.is_output or sum(target.size for target in own) < 2 or any(target.check.passed for target in own):
        return None
    if all(target.stored.nans == target.size for target in own):
        return "its output is never written, or is NaN throughout"
    values: set[float] = set()
    for target in own:
        values.update(extreme.item() for extreme in load_on(target.stored, device).aminmax())
        if len(values) > 1:
            return None
    return f"its output is all {values.pop():g}, whatever the truth"


def _with_truth(wrong: WrongResult, result: Result, device: str) -> tuple[Tensor, Tensor]:
    """Loads one of the contender's results, and its truth."""
    return load_on(wrong.results[result], device), load_on(wrong.truth.tensors[result], device)


def _drops_nan(wrong: WrongResult, check: Check) -> bool:
    """True if the result is right but for being finite where the truth is NaN."""
    actual = load(wrong.results[check.result])
    truth = wrong.truth.tensors[check.result]
    if not (truth.nans and actual.is_floating_point()):
        return False
    undefined = load(truth).isnan()
    error = distance(actual.masked_fill(undefined, math.nan), truth).error
    is_right_elsewhere = error.norm <= check.limit.norm and error.element <= check.limit.element
    return is_right_elsewhere and bool(actual[undefined].isfinite().any())


def _following(lead: Searched | None, search_in: Callable[[Scope], Search]) -> Explanation:
    """Searches briefly for what was found at a smaller size, and in full unless that holds here.

    Where nothing was found at that size, a long search at this one is unlikely to do better.
    """
    if lead:
        kinds = frozenset(mistake.kind for mistake in lead.mistakes)
        found = search_in(Scope(budget.FOLLOWING, kinds)).run()
        is_refuted = found.unexplained and not (lead.unexplained or found.cut_short)
        if not kinds or (found.mistakes and not is_refuted):
            return found
    return search_in(Scope(budget.SEARCH)).run()


def _by_mutation(
    subject: Subject, targets: Sequence[Target], wrong: WrongResult, result: Result, lead: Searched | None
) -> Explanation:
    """Searches among the reference's mutants, and the mistakes that can be read from `result` itself."""
    # A counter such as num_batches_tracked follows from other mistakes, so it counts only if nothing else is wrong.
    counters = [target for target in targets if target.result.role == "buffer" and "int" in target.stored.dtype]
    wanted = [target for target in targets if target not in counters or target.result == result]
    if result.role != "gradient":  # a mutant's backward pass does not follow a mistake in its forward pass
        wanted = [target for target in wanted if target.result.role != "gradient"]
    more: list[Hypothesis] = []
    if result.role != "buffer":
        more += unwritten.tails(result, *_with_truth(wrong, result, subject.device))
    elif any(target.result == result for target in counters):
        more.append(unwritten.counter(result))
    try:
        return _following(lead, partial(Search, subject, wanted, more, wrong.later.get(LARGE_VALUES, {})))
    finally:
        on_device.cache_clear()


def _explain(subject: Subject, wrong: WrongResult, truths: Sequence[Truth], lead: Searched | None) -> Explanation:
    """Finds the mistakes behind the first failure: one that the output itself shows, a mutant, or a dropped NaN."""
    failed = wrong.first_failure
    targets = targets_of(wrong, truths)
    if constant := _constant(targets, failed.result, subject.device):
        return Explanation((Hypothesis("unwritten", constant, is_symptom=True),))
    if failed.result.is_output and "float" in wrong.results[failed.result].dtype:
        divided = unwritten.divided_index(*_with_truth(wrong, failed.result, subject.device), failed.limit.element)
        if divided:
            return Explanation((divided,))
    found = _by_mutation(subject, targets, wrong, failed.result, lead)
    if found.mistakes or not _drops_nan(wrong, failed):
        return found
    with_nans = {truth.trial for truth in truths if truth.tensors[failed.result].nans}
    others = [one for one in found.unexplained if one.result != failed.result or one.trial not in with_nans]
    return Explanation((Hypothesis("omission", "it drops a NaN, as fmaxf does"),), others)


def _as_mistakes(hypotheses: Sequence[Hypothesis]) -> tuple[Mistake, ...]:
    return tuple(Mistake(one.kind, one.text, one.confusable, one.is_symptom) for one in hypotheses)


@torch.no_grad()
def search(subject: Subject, wrong: WrongResult, truths: Sequence[Truth], lead: Searched | None = None) -> Searched:
    """Searches for the mistakes behind the first result that is inaccurate. It needs nothing of the contender.

    `lead` is the outcome of a search at a smaller size, where the contender fails alike.
    """
    failed = wrong.first_failure
    actual = load_on(wrong.results[failed.result], subject.device)
    location = locate(actual, wrong.truth.tensors[failed.result], failed.limit.element)
    del actual  # the search needs the memory
    found = _explain(subject, wrong, truths, lead)
    return Searched(
        check=failed,
        location=location,
        mistakes=_as_mistakes(found.mistakes),
        rivals=_as_mistakes(found.rivals),
        unexplained=found.unexplained[0].check if found.unexplained else None,
        approximate=any(mistake.approximate for mistake in found.mistakes),
        probable=found.probable,
        tried=found.tried,
        cut_short=found.cut_short,
    )
