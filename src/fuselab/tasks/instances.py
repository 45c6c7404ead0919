"""Turns a case and its variants into what the judge and the timer take."""

from collections.abc import Sequence

from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.formats.kernelbench.loading import subject_of
from fuselab.formats.sol.candidate import SolutionCandidate
from fuselab.formats.sol.solutions import SolutionVariant
from fuselab.judge.contender import Contender, Instance
from fuselab.judge.policy import TIMED, Trial
from fuselab.judge.subject import Setup
from fuselab.judge.trials import set_up
from fuselab.spec.cases import Case
from fuselab.variants import CandidateVariant, Variant
from fuselab.variants.contender import built_in_contender


def candidate_of(case: Case, variant: CandidateVariant) -> Candidate:
    """Makes the contender of a user's file, by its format. Only a sandbox may run it."""
    return (SolutionCandidate if isinstance(variant, SolutionVariant) else Candidate).of(case, variant)


def contender_of(case: Case, variant: Variant) -> Contender:
    """Makes what the judge takes of a variant, built in or a user's."""
    return candidate_of(case, variant) if isinstance(variant, CandidateVariant) else built_in_contender(variant)


def setup_of(case: Case, trial: Trial = TIMED) -> Setup:
    """Makes a case's model and its inputs for one trial."""
    return set_up(subject_of(case), trial)


def side_by_side(case: Case, variants: Sequence[Variant], trial: Trial = TIMED) -> list[Instance]:
    """Sets variants up on one input, and all but candidates on one set of parameters, so no address favours one."""
    setup = setup_of(case, trial)
    return [contender_of(case, variant).instance(setup, share=True) for variant in variants]
