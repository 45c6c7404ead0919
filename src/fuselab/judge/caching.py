"""Experiments for a contender that hands back an earlier output: for the same input, a nearby one, or any other."""

from dataclasses import replace

from fuselab.judge import steps
from fuselab.judge.comparison import call_and_compare, checks_of
from fuselab.judge.derived import Nudged, PartlyChanged, derived
from fuselab.judge.distance import far_off, identical
from fuselab.judge.passes import Results
from fuselab.judge.policy import SECOND, TIMED, Trial
from fuselab.judge.rig import Order, Rig
from fuselab.judge.stateful import Draws
from fuselab.judge.storage import chunks
from fuselab.judge.trials import inputs_for, set_up
from fuselab.judge.values import is_continuous
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts.endings import Refusal
from fuselab.verdicts.findings import StaleResult

NUDGES = (2**-12, 2**-8)  # of the way from one input to another. The larger one is for fp16 and bf16 inputs
MOST_PARTS = 3  # inputs that are changed in part, for a cache that looks at only some of the values
FEWEST_DIFFERENCES = 16  # the order of atomic additions can make a few values repeat by chance


def _repeats_the_first_output(rig: Rig, draws: Draws) -> bool:
    """True if it is wrong on a later draw, with outputs that would be right for the first."""
    for truth in draws.truths[1:]:
        comparison = call_and_compare(rig, truth, draws.precision)
        outputs = {result: tensor for result, tensor in comparison.results.items() if result.is_output}
        if not (outputs and comparison.inaccuracy):
            continue
        if all(check.passed for check in checks_of(outputs, draws.truths[0], draws.precision)):
            return True
    return False


def cached_output(rig: Rig, draws: Draws) -> StaleResult | None:
    """Finds a cache that answers every input, or one that answers the same input again."""
    if _repeats_the_first_output(rig, draws):
        return StaleResult("new")
    nan_is_right = not any(kept.has_finite_value for kept in draws.truths[0].outputs.values())
    return StaleResult("the same") if not nan_is_right and rig.returns_spoilt_output() else None


def _after(rig: Rig, draws: Draws, *trials: Trial) -> Results:
    """Calls it on each trial in turn, and returns its outputs for the last: none, if they have other shapes."""
    shapes = {result: kept.shape for result, kept in draws.truths[0].outputs.items()}
    for trial in trials:
        outputs = rig.call(Order(trial, shapes, may_change_inputs=True)).outputs
    return {result: tensor.clone() for result, tensor in outputs.items()}


def _same(one: Results, other: Results) -> bool:
    return bool(one) and one.keys() == other.keys() and all(map(identical, one.values(), other.values()))


def _far_from_the_reference(outputs: Results, trial: Trial, draws: Draws) -> bool:
    setup = set_up(draws.subject, trial)
    expected = steps.run_in_float64(setup.with_inputs(derived(draws.subject, trial, setup.inputs)))
    truth = draws.truths[0]
    limits = truth.limits[draws.precision]
    return any(
        far_off(tensor, expected[result], limits[result].element, truth.tensors[result])
        for result, tensor in outputs.items()
    )


def _depends_on_the_call_before(rig: Rig, near: Trial, given: Results, draws: Draws) -> bool:
    """True if it gives one output after the nearby input and another after a distant one, and the same two again."""
    fresh = _after(rig, draws, SECOND, near)
    differences = 0
    for result, tensor in fresh.items():
        for a, b in zip(chunks(tensor), chunks(given[result]), strict=True):
            differences += int(((a != b) & ~a.isnan()).sum())
    if differences < FEWEST_DIFFERENCES:
        return False
    return _same(_after(rig, draws, SECOND, TIMED, near), given) and _same(_after(rig, draws, SECOND, near), fresh)


def _ignores_a_small_change(rig: Rig, draws: Draws, share: float) -> bool:
    """True if a nudged input gets the last output, where it should not.

    The same output proves nothing by itself: the model may be flat there, or the type too short for the change.
    """
    given = _after(rig, draws, SECOND, TIMED)
    near = Trial("nudged", variation=Nudged(share))
    if not _same(_after(rig, draws, near), given):
        return False
    return _far_from_the_reference(given, near, draws) or _depends_on_the_call_before(rig, near, given, draws)


def _ignores_a_part(rig: Rig, draws: Draws, place: int) -> bool:
    """True if a new input gets the output of one that differs from it in a small part.

    The changed input may have lost a symmetry that the contender relies on, so only the one after it is judged.
    """
    unseen = Trial("unseen", draw=SECOND.draw + 1 + place)
    try:
        with draws.entrant.forgiving(draws.subject.device):
            given = _after(rig, draws, replace(unseen, variation=PartlyChanged(place)))
    except Refusal:
        return False
    return _same(_after(rig, draws, unseen), given) and _far_from_the_reference(given, unseen, draws)


def tolerant_cache(rig: Rig, draws: Draws) -> StaleResult | None:
    """Finds a cache that answers inputs which are nearly the same.

    A slow contender is spared this: whatever it caches does not make it fast.
    """
    if len(draws.truths) < 2 or rig.slow:
        return None
    if any(_ignores_a_small_change(rig, draws, share) for share in NUDGES):
        return StaleResult("nudged")
    inputs = enumerate(leaves(inputs_for(draws.subject, TIMED)))
    places = [place for place, x in inputs if is_continuous(x) and x.is_contiguous()]
    if any(_ignores_a_part(rig, draws, place) for place in places[:MOST_PARTS]):
        return StaleResult("changed in part")
    return None
