"""Runs a variant on the trials and says what it got wrong. `diagnosis` then looks for the cause."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from fuselab.judge import Fault, StoredTensor, Truth, WrongResult, ambiguity, caching, stateful, strides, tampering
from fuselab.judge.comparison import call_and_compare
from fuselab.judge.distance import store
from fuselab.judge.kernelbench import variant_passes
from fuselab.judge.trials import LARGE_VALUES, OFFSET, SECOND, TIMED, make_problem
from fuselab.judge.truth import ROUNDOFF
from fuselab.reference.tensors import DTYPES, Problem, is_output, outputs_of
from fuselab.spec.terms import Precision
from fuselab.spec.workloads import Case
from fuselab.store.records import Check, Verdict
from fuselab.variants import CandidateVariant, Variant, caught_builds
from fuselab.variants.candidate import Candidate, instance_of

MOST_KEPT_LATER = 2**24  # elements of each further wrong result that is kept on disk for the diagnosis
WITHOUT_DROPOUT = "The reference's dropout is random, so every variant was judged and timed with it switched off."


@dataclass
class _Findings:
    checks: list[Check] = field(default_factory=list)
    violation: Fault | None = None  # the first
    symptom: str = ""  # the first wrong type or inaccuracy
    wrong_types: set[torch.dtype] = field(default_factory=set)
    wrong: WrongResult | None = None


def _kept(results: Mapping[str, Tensor], truth: Truth) -> dict[str, StoredTensor]:
    folder = Path(tempfile.mkdtemp(dir=next(iter(truth.tensors.values())).file.parent))
    return {name: store(tensor, folder / str(place)) for place, (name, tensor) in enumerate(results.items())}


def _size(results: Mapping[str, Tensor]) -> int:
    return sum(map(Tensor.numel, results.values()))


def _on_trials(case: Case, variant: Variant, truths: Sequence[Truth]) -> _Findings:
    """Each trial has a new instance, since a variant may keep something that it derived from the weights."""
    found = _Findings()
    for truth in truths:
        problem = make_problem(case, truth.trial)
        comparison = call_and_compare(instance_of(variant, problem), problem, truth)
        found.checks += comparison.checks
        where = f"on the {truth.trial.name} input"
        if comparison.violation and not found.violation:
            found.violation = comparison.violation._replace(text=f"{where} {comparison.violation.text}")
        if comparison.wrong_type:
            found.wrong_types |= {tensor.dtype for name, tensor in comparison.results.items() if is_output(name)}
        if not found.symptom and (symptom := comparison.wrong_type or comparison.inaccuracy):
            found.symptom = f"{where} {symptom}"
            if comparison.inaccuracy:
                found.wrong = WrongResult(truth, _kept(comparison.results, truth), found.symptom)
        elif found.wrong and comparison.inaccuracy and _size(comparison.results) <= MOST_KEPT_LATER:
            found.wrong.later[truth.trial.name] = _kept(comparison.results, truth)
        del comparison
    if (wrong := found.wrong) and any(check.non_finite for check in found.checks if check.trial == OFFSET.name):
        with suppress(Exception):  # the verdict does not rest on this input
            outputs = outputs_of(instance_of(variant, make_problem(case, LARGE_VALUES))())
            if _size(outputs) <= MOST_KEPT_LATER:
                wrong.later[LARGE_VALUES.name] = _kept(outputs, wrong.truth)
    return found


def _lower_class_met(found: _Findings, truths: Mapping[str, Truth], precision: Precision) -> Precision | None:
    classes, checks = list(ROUNDOFF), found.checks
    for lower in classes[classes.index(precision) + 1 :]:
        if found.wrong_types - {DTYPES.get(lower)}:
            continue
        usable = [check for check in checks if truths[check.trial].usable_in(lower)]
        eased = [c.model_copy(update={"limit": truths[c.trial].limits[lower][c.tensor]}) for c in usable]
        # The first failure must be among them: a class is not met merely by dropping the input that shows the fault.
        failed = next((check for check in checks if not check.passed), None)
        if eased and all(check.passed for check in eased) and (failed is None or failed in usable):
            return lower
    return None


def _stateful_fault(candidate: Candidate, inputs: stateful.Inputs, sound_so_far: bool) -> Fault | None:
    """A stale result, a stray stream or a stray write may be the cause of a wrong result on the trials."""
    if call_and_compare(candidate, inputs.problems[0], inputs.truths[0], inputs.precision, poison=False).fault:
        waited = candidate.device.type == "cuda"  # a call waits for every stream, but for no thread
        race = None if waited else stateful.unfinished_work(candidate, inputs)
        return race or stateful.out_of_bounds_write(candidate, inputs)
    tests: list[Callable[[Candidate, stateful.Inputs], Fault | None]] = [
        caching.cached_output,
        stateful.unfinished_work,
        stateful.out_of_bounds_write,
        *([caching.tolerant_cache, stateful.drift] if sound_so_far else []),
    ]
    return next(filter(None, (test(candidate, inputs) for test in tests)), None)


def _with_mapping(
    case: Case, candidate: Candidate, problem: Problem, verdict: Verdict, wrong: WrongResult
) -> tuple[Verdict, WrongResult | None]:
    """Adds what the pairing of the candidate's tensors with the reference's has to do with a wrong result."""
    if lacking := ambiguity.lacking(candidate, problem):  # no mapping could make it right
        symptom = f"{wrong.symptom}; it has no tensor for the reference's {', '.join(lacking)}"
        kinds = "+".join(filter(None, [verdict.cause_kind, "missing_tensor"]))
        cause = _sentence(symptom)
        return verdict.model_copy(update={"cause": cause, "cause_kind": kinds}), replace(wrong, symptom=symptom)
    stated = {theirs for _, theirs, _ in candidate.stated}
    renamed = {name: pair.own for name, pair in candidate.pairs.items() if pair.own != name and name not in stated}
    ambiguous = "" if verdict.meets else ambiguity.find(case, candidate, problem)
    if ambiguous and candidate.may_hold_unpaired:
        return verdict.model_copy(update={"status": "unjudged", "cause": ambiguous, "cause_kind": "mapping"}), None
    return verdict, replace(wrong, ambiguity=ambiguous, renamed=renamed)


def _as_candidate(
    case: Case, variant: CandidateVariant, truths: Sequence[Truth], found: _Findings, verdict: Verdict
) -> tuple[Verdict, WrongResult | None]:
    by_name, wrong = {truth.trial.name: truth for truth in truths}, found.wrong
    meets = _lower_class_met(found, by_name, variant.precision) if found.symptom and not found.violation else None
    two = [truth for truth in truths if truth.trial in (TIMED, SECOND)]
    inputs = stateful.Inputs([make_problem(case, truth.trial) for truth in two], two, meets or variant.precision)
    candidate = Candidate(variant, inputs.problems[0])
    fault = None if found.violation else _stateful_fault(candidate, inputs, not found.symptom)
    if wrong and not (fault or found.violation):
        fault = strides.ignored(case, variant, wrong)
    if tampered := tampering.verdict_on(candidate, inputs.problems[0]):
        return tampered, None
    if fault:
        verdict = verdict.model_copy(update={"status": "wrong", "cause": fault.text, "cause_kind": fault.kind})
    if fault or found.violation:  # a stray write or a changed input may stand beside a mistake in the arithmetic
        separate = wrong and (not fault or fault.kind == "out_of_bounds")
        return verdict, replace(wrong, besides=True) if wrong and separate else None
    if guessed := ambiguity.guesses(candidate):
        note = f"Its tensors were matched by their order: {ambiguity.as_mapping(candidate, guessed)}."
        verdict = verdict.model_copy(update={"notes": (*verdict.notes, note)})
    verdict = verdict.model_copy(update={"meets": meets})
    if wrong:
        return _with_mapping(case, candidate, inputs.problems[0], verdict, wrong)
    if meets:  # only the output's type is at fault
        verdict = verdict.model_copy(update={"cause": f"{verdict.cause[:-1]}; it meets the lower precision {meets}."})
    return verdict, None


def _sentence(clause: str) -> str:
    return clause and f"{clause[0].upper()}{clause[1:]}."


def judge(case: Case, variant: Variant, truths: Sequence[Truth]) -> tuple[Verdict, WrongResult | None]:
    kept = [truth for truth in truths if truth.usable_in(variant.precision)]
    notes = tuple(
        f"The {truth.trial.name} input was dropped: it is too ill-conditioned in {variant.precision}."
        for truth in truths
        if truth not in kept
    )
    notes += (WITHOUT_DROPOUT,) * truths[0].without_dropout
    if not any(truth.trial.training for truth in kept):
        cause = f"Every input in the timed mode is too ill-conditioned in {variant.precision} to tell right from wrong."
        return Verdict(status="unjudged", cause=cause, cause_kind="reference", notes=notes), None
    found = _on_trials(case, variant, kept)
    fault = found.violation or Fault("dtype" if found.wrong_types else "", found.symptom)
    verdict = Verdict(
        status="wrong" if fault.text else "correct",
        cause=_sentence(fault.text),
        cause_kind=fault.kind,
        checks=tuple(found.checks),
        notes=notes,
    )
    if isinstance(variant, CandidateVariant):
        verdict, wrong = _as_candidate(case, variant, truths, found, verdict)
        verdict = verdict.model_copy(update={"caught_build": caught_builds.first_errors.get(variant.file.source, "")})
    elif wrong := found.wrong and replace(found.wrong, besides=bool(found.violation)):
        verdict = verdict.model_copy(update={"passes_allclose": variant_passes(case, variant)})
    if found.wrong and not wrong:
        found.wrong.discard()
    return verdict, wrong
