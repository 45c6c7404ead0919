"""Looks for signs that a wrong result comes from how the candidate was given its weights."""

from dataclasses import replace

import torch
from torch import Tensor

from fuselab.formats.kernelbench import seeding
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.formats.kernelbench.weights import Pairing
from fuselab.judge import steps
from fuselab.judge.distance import agree
from fuselab.judge.subject import Setup
from fuselab.judge.trials import as_written
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts import findings as found

MOST_TRIED = 8  # unpaired parameters
NO_EFFECT = 1e-9  # a parameter that changes no float64 result by more than this does not matter


def guesses(pairing: Pairing) -> tuple[str, ...]:
    """Writes the pairs that follow only from the order of the tensors as entries of `mapping=`."""
    entries = []
    for name, pair in pairing.pairs.items():
        if pair.guessed:
            entries.append(f"{pair.own}:{name}.T" if pair.transposed else f"{pair.own}:{name}")
    return tuple(entries)


def _outputs(candidate: Candidate, setup: Setup) -> list[Tensor]:
    return leaves(candidate.instance(setup)())


def _are_built_alike(one: Candidate, other: Candidate, setup: Setup) -> bool:
    """Constructs both, and returns True if they are known to hold the same values."""

    def holdings(candidate: Candidate) -> seeding.Holdings | None:
        model = candidate.instance(setup, share=True).model
        return seeding.holdings(model, candidate.imported()[0])

    return seeding.are_alike(holdings(one), holdings(other))


def _follows_its_own_seed(candidate: Candidate, setup: Setup, *, is_very_slow: bool) -> bool:
    """True if its output changes with its constructor's seed, and only with that.

    The third call is the control: a race or unwritten memory differs under one seed too. A very slow candidate is
    called only if the seed changes what it holds.
    """
    one, other = replace(candidate, seed=1), replace(candidate, seed=2)
    if is_very_slow and _are_built_alike(one, other, setup):
        return False
    first = _outputs(one, setup)
    if all(map(agree, first, _outputs(other, setup))):
        return False
    return all(map(agree, first, _outputs(one, setup)))


def _broken_by_the_transfer(candidate: Candidate, setup: Setup, *, is_very_slow: bool) -> bool:
    """True if it is right with the weights that it draws under the reference's seed, and wrong when given the same."""
    plain = as_written(setup.subject)
    drawing = replace(candidate, seed=setup.subject.seed, takes_weights=False)
    if is_very_slow and _are_built_alike(drawing, candidate, plain):
        return False
    with_drawn = _outputs(drawing, plain)
    expected = leaves(plain.model(*plain.inputs))  # which may change `plain`
    if not all(map(agree, with_drawn, expected)):
        return False
    return not all(map(agree, _outputs(candidate, as_written(setup.subject)), expected))


def lacking(candidate: Candidate, pairing: Pairing, setup: Setup, *, is_very_slow: bool) -> found.LacksTensors | None:
    """Finds the parameters that the reference's results depend on, and that no tensor of the candidate could hold."""
    parameters = dict(setup.model.named_parameters())
    names = [name for name in pairing.unpaired if name in parameters and parameters[name].is_floating_point()]
    if not names or pairing.may_hold_unpaired or _follows_its_own_seed(candidate, setup, is_very_slow=is_very_slow):
        return None
    usual = steps.run_in_float64(setup)

    def matters(name: str) -> bool:
        copy = steps.converted(setup, torch.float64)
        state_of(copy.model)[name].zero_()
        changed = steps.run(copy, torch.float64)
        return not all(agree(changed[result], usual[result], tolerance=NO_EFFECT) for result in usual)

    needed = tuple(filter(matters, names[:MOST_TRIED]))
    return found.LacksTensors(needed) if needed else None


def renamed(pairing: Pairing) -> found.Renamed:
    """Lists the tensors that fuselab paired by something other than their names."""
    pairs = pairing.pairs.items()
    return found.Renamed({name: pair.own for name, pair in pairs if pair.own != name and name not in pairing.stated})


def evident(pairing: Pairing) -> found.PairingDoubt | None:
    """Finds what puts the pairing in question without a call, if anything does."""
    if guessed := guesses(pairing):
        return found.GuessedPairs(guessed)
    return found.UnpairedTensors(pairing.unpaired) if pairing.may_hold_unpaired else None


def by_calls(candidate: Candidate, pairing: Pairing, setup: Setup, *, is_very_slow: bool) -> found.PairingDoubt | None:
    """Calls the candidate a few times, for whatever else puts the pairing in question."""
    if _follows_its_own_seed(candidate, setup, is_very_slow=is_very_slow):
        return found.OwnRandomValues()
    if pairing.pairs and _broken_by_the_transfer(candidate, setup, is_very_slow=is_very_slow):
        return found.ChangesGivenWeights()
    return None
