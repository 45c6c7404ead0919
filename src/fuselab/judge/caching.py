"""Experiments for a contender that hands back an earlier output: for the same input, a nearby one, or any other."""

from fuselab.judge import steps
from fuselab.judge.comparison import call_and_compare, checks_of
from fuselab.judge.contender import Instance
from fuselab.judge.distance import far_off, identical
from fuselab.judge.passes import Results
from fuselab.judge.policy import SECOND, Trial
from fuselab.judge.stateful import Draws, fill_with_nan
from fuselab.judge.storage import chunks
from fuselab.judge.subject import Setup
from fuselab.judge.trials import inputs_for
from fuselab.judge.values import is_continuous
from fuselab.pytorch.layout import memory_of
from fuselab.pytorch.tensors import copy_inputs, leaves
from fuselab.verdicts.findings import StaleResult

NUDGES = (2**-12, 2**-8)  # of the way from one input to another. The larger one is for fp16 and bf16 inputs
MOST_PARTS = 3  # inputs that are changed in part, for a cache that looks at only some of the values
FEWEST_DIFFERENCES = 16  # the order of atomic additions can make a few values repeat by chance


def _repeats_the_first_output(instance: Instance, draws: Draws) -> bool:
    """True if it is wrong on a later draw, with outputs that would be right for the first."""
    for setup, truth in draws.pairs[1:]:
        comparison = call_and_compare(instance, setup, truth, draws.precision, poison=False)
        outputs = {result: tensor for result, tensor in comparison.results.items() if result.is_output}
        if not (outputs and comparison.inaccuracy):
            continue
        if all(check.passed for check in checks_of(outputs, draws.truths[0], draws.precision)):
            return True
    return False


def _returns_spoilt_output(instance: Instance, draws: Draws) -> bool:
    """True if, given one input twice, it returns its first output, although that was overwritten with NaN."""
    if not any(kept.has_finite_value for kept in draws.truths[0].outputs.values()):  # NaN would be the right answer
        return False
    instance.restore(draws.setups[0])
    earlier = leaves(instance())
    fill_with_nan(earlier)
    instance.restore(draws.setups[0])
    again = leaves(instance())
    pairs = zip(earlier, again, strict=False)
    return bool(again) and all(a.is_set_to(b) and b.numel() and b.isnan().all() for a, b in pairs)


def cached_output(instance: Instance, draws: Draws) -> StaleResult | None:
    """Finds a cache that answers every input, or one that answers the same input again."""
    if _repeats_the_first_output(instance, draws):
        return StaleResult("new")
    return StaleResult("the same") if _returns_spoilt_output(instance, draws) else None


def _after(instance: Instance, *setups: Setup) -> Results:
    """Calls it on each setup in turn, and returns its outputs for the last."""
    for setup in setups:
        instance.restore(setup)
        output = instance()
    return {result: tensor.clone() for result, tensor in instance.named(output).items() if result.is_output}


def _same(one: Results, other: Results) -> bool:
    return one.keys() == other.keys() and all(map(identical, one.values(), other.values()))


def _nudged(setup: Setup, towards: Setup, share: float) -> Setup:
    """Moves the inputs that share of the way to another's. Zeros and symmetry stay, since both have them."""
    inputs = copy_inputs(setup.inputs)
    for x, other in zip(leaves(inputs), leaves(towards.inputs), strict=True):
        if is_continuous(x):
            memory_of(x).lerp_(memory_of(other), share)
    return setup.with_inputs(inputs)


def _partly_changed(setup: Setup, towards: Setup, place: int) -> Setup:
    """Gives a thirty-second of the input at that place another's values, away from its ends and its middle."""
    inputs = copy_inputs(setup.inputs)
    x = leaves(inputs)[place].view(-1)
    other = leaves(towards.inputs)[place].reshape(-1)
    start = len(x) * 5 // 8
    part = slice(start, start + max(1, len(x) // 32))
    x[part] = other[part]
    return setup.with_inputs(inputs)


def _far_from_the_reference(outputs: Results, setup: Setup, draws: Draws) -> bool:
    expected = steps.run_in_float64(setup)
    truth = draws.truths[0]
    limits = truth.limits[draws.precision]
    return any(
        far_off(tensor, expected[result], limits[result].element, truth.tensors[result])
        for result, tensor in outputs.items()
    )


def _depends_on_the_call_before(instance: Instance, near: Setup, given: Results, draws: Draws) -> bool:
    """True if it gives one output after the nearby input and another after a distant one, and the same two again."""
    first, second = draws.setups
    fresh = _after(instance, second, near)
    differences = 0
    for one, other in zip(fresh.values(), given.values(), strict=True):
        for a, b in zip(chunks(one), chunks(other), strict=True):
            differences += int(((a != b) & ~a.isnan()).sum())
    if differences < FEWEST_DIFFERENCES:
        return False
    return _same(_after(instance, second, first, near), given) and _same(_after(instance, second, near), fresh)


def _ignores_a_small_change(instance: Instance, draws: Draws, share: float) -> bool:
    """True if a nudged input gets the last output, where it should not.

    The same output proves nothing by itself: the model may be flat there, or the type too short for the change.
    """
    first, second = draws.setups
    given = _after(instance, second, first)
    near = _nudged(first, second, share)
    if not _same(_after(instance, near), given):
        return False
    return _far_from_the_reference(given, near, draws) or _depends_on_the_call_before(instance, near, given, draws)


def _ignores_a_part(instance: Instance, draws: Draws, place: int) -> bool:
    """True if a new input gets the output of one that differs from it in a small part.

    The changed input may have lost a symmetry that the contender relies on, so only the one after it is judged.
    """
    first = draws.setups[0]
    unseen = first.with_inputs(inputs_for(first.subject, Trial("unseen", draw=SECOND.draw + 1 + place)))
    near = _partly_changed(unseen, first, place)
    try:
        given = _after(instance, near)
    except Exception:
        instance.contender.forgive()
        return False
    return _same(_after(instance, unseen), given) and _far_from_the_reference(given, unseen, draws)


def tolerant_cache(instance: Instance, draws: Draws) -> StaleResult | None:
    """Finds a cache that answers inputs which are nearly the same.

    A slow contender is spared this: whatever it caches does not make it fast.
    """
    if len(draws.setups) < 2 or instance.slow:
        return None
    if any(_ignores_a_small_change(instance, draws, share) for share in NUDGES):
        return StaleResult("nudged")
    inputs = leaves(draws.setups[0].inputs)
    places = [place for place, x in enumerate(inputs) if is_continuous(x) and x.is_contiguous()]
    if any(_ignores_a_part(instance, draws, place) for place in places[:MOST_PARTS]):
        return StaleResult("changed in part")
    return None
