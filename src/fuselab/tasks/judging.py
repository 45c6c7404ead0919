"""Tasks that compute a case's truths, judge a variant against them, and search for the cause of a wrong result."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fuselab.diagnosis import cause
from fuselab.formats.kernelbench import original_test, review
from fuselab.formats.kernelbench.loading import loaded, subject_of
from fuselab.judge import judging
from fuselab.judge.float64 import compute_truth
from fuselab.judge.policy import Trial
from fuselab.judge.trials import trials_for
from fuselab.judge.truth import Judgement, Truth, WrongResult
from fuselab.profiling.ranges import within
from fuselab.spec.cases import Case
from fuselab.tasks import rigs, sandboxed
from fuselab.tasks.proxy import in_sandbox
from fuselab.tasks.state import clean_state, phase
from fuselab.variants import CandidateVariant, Variant
from fuselab.variants.contender import built_in_contender
from fuselab.verdicts import Precision, fold
from fuselab.verdicts.findings import DropoutOff, KernelBenchTest, Searched, VerySlow


def list_trials(case: Case) -> list[Trial]:
    """Lists the trials that suit a case, the timed one first."""
    with clean_state(case):
        return trials_for(subject_of(case), case.policy)


def find_truth(case: Case, precisions: Sequence[Precision], folder: Path, trial: Trial, first: Truth | None) -> Truth:
    """Computes one trial's truth into `folder`. `first` is that of the timed trial."""
    with clean_state(case), within(case.workload.name, case.shape, "float64", "truth"):
        return compute_truth(subject_of(case), trial, first, policy=case.policy, precisions=precisions, folder=folder)


def _noting_dropout(case: Case, judgement: Judgement) -> Judgement:
    if loaded(case).has_dropout:
        judgement.findings.append(DropoutOff())
    return judgement


def _judge_built_in(case: Case, variant: Variant, truths: Sequence[Truth]) -> Judgement:
    with phase("judge", case, variant):
        contender = built_in_contender(variant)
        judgement = judging.judge(subject_of(case), contender, truths, case.policy.for_trusted_code())
        if judgement.wrong:
            judgement.findings.append(KernelBenchTest(original_test.variant_passes(loaded(case).subject, contender)))
        return _noting_dropout(case, judgement)


def judge(case: Case, variant: Variant, truths: Sequence[Truth]) -> Judgement:
    """Judges a variant, and adds what the format of its files has to say."""
    if not isinstance(variant, CandidateVariant):
        return _judge_built_in(case, variant, truths)
    with in_sandbox(case, variant, variant.name, "judge") as candidate:
        judgement = judging.judge(subject_of(case), candidate, truths, case.policy)
        is_very_slow = bool(fold.first(VerySlow, judgement.findings))

        def ask(outcome: review.Outcome) -> review.Review:
            return candidate.ask(review.Review, partial(rigs.review_candidate, outcome, is_very_slow=is_very_slow))

        return review.reviewed(_noting_dropout(case, judgement), ask)


def has_own_backward(case: Case, variant: CandidateVariant) -> bool:
    """Finds out whether a candidate's gradients pass through code of its own."""
    with in_sandbox(case, variant, variant.name, "judge") as candidate:
        return candidate.ask(bool, partial(sandboxed.has_own_backward, case, variant))


def diagnose(
    case: Case, variant: str, wrong: WrongResult, truths: Sequence[Truth], lead: Searched | None = None
) -> Searched:
    """Searches for the cause of the wrong result that the variant of that name gave."""
    with clean_state(case), within(case.workload.name, case.shape, variant, "diagnose"):
        return cause.search(subject_of(case), wrong, truths, lead)


def judge_values(case: Case, variant: CandidateVariant, truths: Sequence[Truth]) -> WrongResult | None:
    """Returns a candidate's inaccurate results on the trials, if it has any, and looks for no other fault."""
    with in_sandbox(case, variant, variant.name, "diagnose") as candidate:
        return judging.judge(subject_of(case), candidate, truths, case.policy.for_trusted_code()).wrong
