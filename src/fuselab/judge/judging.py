"""Runs a contender on the trials, and finds out what it gets wrong. `diagnosis` then looks for the cause."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fuselab.judge import caching, stateful
from fuselab.judge.comparison import call_and_compare
from fuselab.judge.limits import classes_below
from fuselab.judge.one_sided import one_sided_error
from fuselab.judge.passes import Results
from fuselab.judge.policy import LARGE_VALUES, OFFSET, SECOND, TIMED, Policy
from fuselab.judge.rig import VERY_SLOW_S, Entrant, Order
from fuselab.judge.storage import keep_all
from fuselab.judge.strides import ignored_strides
from fuselab.judge.subject import Subject
from fuselab.judge.truth import Judgement, Truth, WrongResult
from fuselab.pytorch.tensors import DTYPES
from fuselab.verdicts import Check, Precision, fold
from fuselab.verdicts import findings as found
from fuselab.verdicts.endings import IllConditionedReference, Refusal
from fuselab.verdicts.symptoms import WrongType

MOST_KEPT_LATER = 2**24  # elements of each further wrong result that is kept for the diagnosis
PATIENCE_S = 5.0  # after calls that took this long in all, a very slow contender that is wrong gets no further trial


def _is_small(results: Results) -> bool:
    return sum(tensor.numel() for tensor in results.values()) <= MOST_KEPT_LATER


def _checks_in(findings: Sequence[found.Finding]) -> list[Check]:
    return [check for compared in fold.every(found.Compared, findings) for check in compared.checks]


def _is_wrong_in_every_class(findings: Sequence[found.Finding], precision: Precision, truths: Sequence[Truth]) -> bool:
    """True if no further trial could change the verdict."""
    if not fold.first_wrong_values(findings):
        return False
    return not any(_meets(lower, findings, truths) for lower in classes_below(precision))


def _on_trials(subject: Subject, entrant: Entrant, truths: Sequence[Truth], policy: Policy) -> Judgement:
    """Calls a new instance on each trial, since a contender may keep something that it derived from the weights.

    A very slow one gets no calls for the experiments, so the two that matter most are made within its later trials.
    """
    findings: list[found.Finding] = []
    wrong = None
    times_s: list[float] = []
    experiments = [stateful.compared_guarded, stateful.compared_late] if policy.experiments else []
    for truth in truths:
        rig = entrant.rig(subject, truth.trial)
        if experiments and min(times_s, default=0) > VERY_SLOW_S:
            comparison, fault = experiments.pop(0)(rig, truth, entrant.precision)
            findings += [fault] if fault else []
        else:
            comparison = call_and_compare(rig, truth, entrant.precision, poison=True)
        times_s.append(rig.fastest_s)
        if comparison.inaccuracy and not fold.first_wrong_values(findings):
            wrong = WrongResult(truth=truth, results=keep_all(comparison.results, truth.folder))
        elif comparison.inaccuracy and wrong and _is_small(comparison.results):
            wrong.later[truth.trial] = keep_all(comparison.results, truth.folder)
        findings.append(found.Compared(tuple(comparison.checks)))
        findings += [found.FailedTrial(truth.trial.name, symptom) for symptom in comparison.symptoms]
        del rig, comparison
        is_costly = min(times_s) > VERY_SLOW_S and sum(times_s) > PATIENCE_S
        if is_costly and _is_wrong_in_every_class(findings, entrant.precision, truths):
            break
    if min(times_s) > VERY_SLOW_S:
        findings.append(found.VerySlow(min(times_s)))
    if wrong:
        wrong.checks.extend(_checks_in(findings))
        _add_large_values(subject, entrant, wrong)
    return Judgement(findings, wrong)


def _add_large_values(subject: Subject, entrant: Entrant, wrong: WrongResult) -> None:
    """Keeps the outputs on one more input, by which the diagnosis tells an overflow. No verdict rests on it."""
    if not any(check.non_finite for check in wrong.checks if check.trial == OFFSET.name):
        return
    order = Order(LARGE_VALUES, wrong.truth.order.shapes, may_change_inputs=True)
    with suppress(Refusal), entrant.forgiving(subject.device):
        results = entrant.rig(subject, LARGE_VALUES).call(order).results
        outputs = {result: tensor for result, tensor in results.items() if result.role != "buffer"}
        if outputs and _is_small(outputs):
            wrong.later[LARGE_VALUES] = keep_all(outputs, wrong.truth.folder)


def _meets(lower: Precision, findings: Sequence[found.Finding], truths: Sequence[Truth]) -> bool:
    """True if the results on the trials have that class's type and are within its limits."""
    symptoms = [failed.symptom for failed in fold.every(found.FailedTrial, findings)]
    if any(isinstance(symptom, WrongType) and symptom.found != str(DTYPES.get(lower)) for symptom in symptoms):
        return False
    usable = {truth.trial.name: truth for truth in truths if truth.usable_in(lower)}
    checks = _checks_in(findings)
    # A class is not met merely by dropping the input that shows the fault.
    first_failure = next((check for check in checks if not check.passed), None)
    if not usable or (first_failure and first_failure.trial not in usable):
        return False
    kept = [check for check in checks if check.trial in usable]
    return all(check.is_within(usable[check.trial].limits[lower][check.result]) for check in kept)


def _stateful_fault(draws: stateful.Draws, findings: Sequence[found.Finding]) -> found.Fault | None:
    """Runs the experiments on one instance. Their faults may also be the cause of a wrong result on the trials."""
    first = draws.truths[0]
    rig = draws.entrant.rig(draws.subject, first.trial)
    if call_and_compare(rig, first, draws.precision).symptoms:
        race = None if rig.on_gpu else stateful.race(rig, draws)  # a call waits for every stream, but for no thread
        return race or stateful.stray_write(rig, draws)
    experiments = [caching.cached_output, stateful.race, stateful.stray_write]
    if not fold.first_wrong_values(findings):
        experiments += [caching.tolerant_cache, stateful.drift, one_sided_error]
    for experiment in experiments:
        if fault := experiment(rig, draws):
            return fault
    return None


@torch.no_grad()
def judge(subject: Subject, entrant: Entrant, truths: Sequence[Truth], policy: Policy) -> Judgement:
    """Judges a contender against the subject's truths. An exception of the contender's is not caught."""
    precision = entrant.precision
    usable = [truth for truth in truths if truth.usable_in(precision)]
    dropped = [found.IllConditionedTrial(truth.trial.name, precision) for truth in truths if truth not in usable]
    if all(truth.trial.eval_mode for truth in usable):
        return Judgement([*dropped, IllConditionedReference(precision)])

    findings, wrong = _on_trials(subject, entrant, usable, policy)
    findings = [*dropped, *findings]
    if fold.first_violation(findings):  # no experiment could compare its outputs
        return Judgement(findings, wrong)

    failed = fold.first_wrong_values(findings)
    meets = None
    if failed and policy.finds_lower_class:
        meets = next((lower for lower in classes_below(precision) if _meets(lower, findings, usable)), None)
    if meets:
        findings.append(found.MeetsLowerClass(meets))
    if not policy.experiments:
        return Judgement(findings, wrong)

    drawn = [truth for truth in usable if truth.trial in (TIMED, SECOND)]
    fault = fold.first(found.Fault, findings)
    findings = [finding for finding in findings if not isinstance(finding, found.Fault)]
    if drawn and not (fault or fold.first(found.VerySlow, findings)):
        fault = _stateful_fault(stateful.Draws(subject, entrant, drawn, meets or precision), findings)
    if wrong and failed and not fault:
        fault = ignored_strides(subject, entrant, wrong.truth, failed)
    if not fault:
        return Judgement(findings, wrong)
    # A stray write may stand beside a mistake in the arithmetic. Any other fault accounts for the wrong result.
    if wrong and not isinstance(fault, found.StrayWrite):
        wrong.discard()
        wrong = None
    return Judgement([*findings, fault], wrong)
