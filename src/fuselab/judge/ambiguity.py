"""Weight-mapping ambiguity: signs that a wrong result comes from how the candidate was given its weights."""

from functools import partial

import torch
from torch import Tensor

from fuselab.judge.distance import agree
from fuselab.judge.trials import TIMED, make_problem
from fuselab.reference import steps
from fuselab.reference.tensors import Problem, leaves, state_of
from fuselab.spec.workloads import Case
from fuselab.variants.candidate import Candidate

MOST_LISTED = 8


def as_mapping(candidate: Candidate, names: list[str]) -> str:
    entries = [f"{candidate.pairs[name].own}:{name}{'.T' * candidate.pairs[name].transposed}" for name in names]
    return f"mapping=[{','.join(entries[:MOST_LISTED])}{',...' * (len(entries) > MOST_LISTED)}]"


def guesses(candidate: Candidate) -> list[str]:
    return [name for name, pair in candidate.pairs.items() if pair.guessed]


def _follows_its_own_seed(candidate: Candidate, problem: Problem) -> bool:
    """The third run is the control: a race or unwritten memory differs under one seed too."""
    first, other, again = (leaves(Candidate(candidate.variant, problem, seed=seed)()) for seed in (1, 2, 1))
    return all(map(agree, first, again)) and not all(map(agree, first, other))


def _broken_by_the_transfer(case: Case, candidate: Candidate) -> bool:
    """True if it is right with the weights that it draws under the reference's seed, and wrong when given the same."""
    problem = make_problem(case, TIMED, default_parameters=True)
    with_given = leaves(Candidate(candidate.variant, problem)())
    with_drawn = leaves(Candidate(candidate.variant, problem, seed=case.seed, weights=False)())
    expected = leaves(problem.model(*problem.inputs))
    return all(map(agree, with_drawn, expected)) and not all(map(agree, with_given, expected))


def lacking(candidate: Candidate, problem: Problem) -> list[str]:
    """The parameters that the reference's results depend on, and that no tensor of the candidate could stand for."""
    parameters = dict(problem.model.named_parameters())
    names = [name for name in candidate.unpaired if name in parameters and parameters[name].is_floating_point()]
    if not names or candidate.may_hold_unpaired or _follows_its_own_seed(candidate, problem):
        return []

    def results(zeroed: str = "") -> list[Tensor]:
        copy = steps.converted(problem, torch.float64)
        if zeroed:
            state_of(copy.model)[zeroed].zero_()
        return list(steps.run(copy, torch.float64).values())

    plain = results()
    return [name for name in names[:MOST_LISTED] if not all(map(partial(agree, tolerance=1e-9), results(name), plain))]


def find(case: Case, candidate: Candidate, problem: Problem) -> str:
    """The cause to give if no hypothesis reproduces the result. Empty if the mapping is not in question."""
    remedy = "state the match with mapping=[OWN:REFERENCE,...]"
    if guessed := guesses(candidate):
        tried = as_mapping(candidate, guessed)
        return f"Its tensors match the reference's ambiguously, and the guess {tried} gives a wrong result; {remedy}."
    if candidate.may_hold_unpaired:
        names = ", ".join(candidate.unpaired[:MOST_LISTED])
        return f"None of its tensors matches the reference's {names}; add them, or {remedy}."
    if _follows_its_own_seed(candidate, problem):
        return f"Its output depends on random values of its own that have no match in the reference; {remedy}."
    if candidate.pairs and _broken_by_the_transfer(case, candidate):
        return (
            "It is right with the weights that it draws itself, and wrong when it is given the same, "
            "so its constructor must change them in place; derive a new tensor instead."
        )
    return ""
