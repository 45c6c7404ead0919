"""Tasks that compute a case's truths, judge a variant against them, and search for the cause of a wrong result."""

from collections.abc import Sequence
from pathlib import Path

from fuselab.diagnosis import cause, divergence
from fuselab.formats.kernelbench import original_test, review
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.formats.kernelbench.loading import loaded, subject_of
from fuselab.formats.sol import original_test as sol_test
from fuselab.formats.sol.solutions import SolutionVariant
from fuselab.judge import judging, training
from fuselab.judge.float64 import compute_truth
from fuselab.judge.policy import Trial
from fuselab.judge.trials import trials_for
from fuselab.judge.truth import Judgement, Truth, WrongResult
from fuselab.profiling.ranges import within
from fuselab.spec.cases import Case
from fuselab.tasks.instances import contender_of, policy_of
from fuselab.tasks.state import clean_state, phase
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts import Check, Precision
from fuselab.verdicts.findings import Divergence, DropoutOff, KernelBenchTest, Searched, SolTest


def list_trials(case: Case) -> list[Trial]:
    """Lists the trials that suit a case, the timed one first."""
    with clean_state(case):
        return trials_for(subject_of(case), case.policy)


def find_truth(case: Case, precisions: Sequence[Precision], folder: Path, trial: Trial, first: Truth | None) -> Truth:
    """Computes one trial's truth into `folder`. `first` is that of the timed trial."""
    with clean_state(case), within(case.workload.name, case.shape, "float64", "truth"):
        return compute_truth(subject_of(case), trial, first, policy=case.policy, precisions=precisions, folder=folder)


def judge(case: Case, variant: Variant, truths: Sequence[Truth]) -> Judgement:
    """Judges a variant, and adds what the format of its files has to say."""
    with phase("judge", case, variant):
        subject = subject_of(case)
        contender = contender_of(case, variant)
        judgement = judging.judge(subject, contender, truths, policy_of(case, variant))
        if loaded(case).has_dropout:
            judgement.findings.append(DropoutOff())
        if isinstance(contender, Candidate):
            return review.reviewed(contender, judgement)
        if judgement.wrong:
            judgement.findings.append(KernelBenchTest(original_test.variant_passes(loaded(case).subject, contender)))
        return judgement


def has_own_backward(case: Case, variant: CandidateVariant) -> bool:
    """Finds out whether a candidate's gradients pass through code of its own."""
    with phase("judge", case, variant):
        return training.has_own_backward(subject_of(case), Candidate.of(case, variant))


def diagnose(case: Case, variant: str, wrong: WrongResult, truths: Sequence[Truth]) -> Searched:
    """Searches for the cause of the wrong result that the variant of that name gave."""
    with clean_state(case), within(case.workload.name, case.shape, variant, "diagnose"):
        return cause.search(subject_of(case), wrong, truths)


def judge_values(case: Case, variant: CandidateVariant, truths: Sequence[Truth]) -> WrongResult | None:
    """Returns a candidate's inaccurate results on the trials, if it has any, and looks for no other fault."""
    with phase("diagnose", case, variant):
        policy = case.policy.for_trusted_code()
        return judging.judge(subject_of(case), Candidate.of(case, variant), truths, policy).wrong


def find_divergence(case: Case, variant: CandidateVariant, trial: Trial, failed: Check) -> Divergence | None:
    """Finds a candidate's first value that matches no step of the reference."""
    with phase("diagnose", case, variant):
        return divergence.find(subject_of(case), Candidate.of(case, variant), trial, failed)


def kernelbench_test(case: Case, variant: CandidateVariant) -> KernelBenchTest | SolTest:
    """Runs the own test of the candidate's benchmark. The worker must run nothing else."""
    with phase("kernelbench", case, variant):
        if isinstance(variant, SolutionVariant):
            return sol_test.evaluate(Candidate.of(case, variant))
        return KernelBenchTest(original_test.candidate_passes(Candidate.of(case, variant)))
