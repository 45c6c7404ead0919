"""Finds a candidate that hands back an earlier output: for the same input, a nearby one, or any other."""

import torch
from torch import Tensor

from fuselab.judge import Fault, Trial
from fuselab.judge.comparison import call_and_compare, checks_of
from fuselab.judge.distance import chunks, far_off, identical
from fuselab.judge.stateful import Inputs, fill_with_nan
from fuselab.judge.trials import SECOND, inputs_for, is_continuous
from fuselab.reference import steps
from fuselab.reference.layout import memory_of
from fuselab.reference.tensors import Problem, copy_inputs, is_output, leaves, outputs_of
from fuselab.runtime import heartbeat
from fuselab.variants.instance import Instance

NUDGES = (2**-12, 2**-8)  # of the way from one input to another. The larger one is for fp16 and bf16 inputs
MOST_PARTS = 3  # inputs that are changed in part, for a cache that looks at only some of the values
STALE = "It returns a stale result: given an input that had changed {}, it gave the cached output of an earlier call."
FEWEST_DIFFERENCES = 16  # the order of atomic additions can make a few values repeat by chance


def cached_output(instance: Instance, inputs: Inputs) -> Fault | None:
    (first, *others), (truth, *other_truths) = inputs.problems, inputs.truths
    for problem, other in zip(others, other_truths, strict=True):
        comparison = call_and_compare(instance, problem, other, inputs.precision, poison=False)
        outputs = {name: tensor for name, tensor in comparison.results.items() if is_output(name)}
        wrong = outputs and comparison.inaccuracy
        if wrong and all(check.passed for check in checks_of(outputs, truth, inputs.precision)):
            cause = "It returns a stale result: given a new input, it gave the cached output of an earlier call."
            return Fault("stale", cause)
    if not truth.has_finite_output:  # the NaN that marks an earlier output would be the right answer
        return None
    instance.restore(first)
    earlier = leaves(instance())
    fill_with_nan(earlier)
    instance.restore(first)
    again = leaves(instance())
    if again and all(a.is_set_to(b) and b.numel() and b.isnan().all() for a, b in zip(earlier, again, strict=False)):
        cause = "It returns a cached result: given the same input twice, it hands back its earlier output uncomputed."
        return Fault("stale", cause)
    return None


def _after(instance: Instance, *problems: Problem) -> list[Tensor]:
    """Calls it on each in turn, and gives its outputs for the last."""
    for problem in problems:
        instance.restore(problem)
        output = instance()
    return [tensor.clone() for tensor in leaves(output)]


def _same(one: list[Tensor], other: list[Tensor]) -> bool:
    return len(one) == len(other) and all(map(identical, one, other))


def _copy(problem: Problem) -> Problem:
    return problem._replace(inputs=copy_inputs(problem.inputs))


def _nudged(problem: Problem, towards: Problem, share: float) -> Problem:
    """Zeros and symmetry stay, since both inputs have them."""
    near = _copy(problem)
    for x, other in zip(leaves(near.inputs), leaves(towards.inputs), strict=True):
        if is_continuous(x):
            memory_of(x).lerp_(memory_of(other), share)
    return near


def _partly_changed(problem: Problem, towards: Problem, place: int) -> Problem:
    near = _copy(problem)
    x, other = leaves(near.inputs)[place].view(-1), leaves(towards.inputs)[place].reshape(-1)
    part = slice(start := len(x) * 5 // 8, start + max(1, len(x) // 32))
    x[part] = other[part]
    return near


def _far_from_the_reference(outputs: list[Tensor], problem: Problem, inputs: Inputs) -> bool:
    expected, truth = steps.run(steps.converted(problem, torch.float64), torch.float64), inputs.truths[0]
    limits = truth.limits[inputs.precision]
    return any(
        far_off(tensor, expected[name], limits[name].element, truth.tensors[name])
        for name, tensor in outputs_of(outputs).items()
    )


def _depends_on_the_call_before(instance: Instance, near: Problem, given: list[Tensor], inputs: Inputs) -> bool:
    """It must give one output after the nearby input and another after a distant one, and the same two again."""
    first, second = inputs.problems
    fresh = _after(instance, second, near)
    pairs = (pair for a, b in zip(fresh, given, strict=True) for pair in zip(chunks(a), chunks(b), strict=True))
    if sum(int(((a != b) & (a == a)).sum()) for a, b in pairs) < FEWEST_DIFFERENCES:
        return False
    return _same(_after(instance, second, first, near), given) and _same(_after(instance, second, near), fresh)


def _ignores_a_small_change(instance: Instance, inputs: Inputs, share: float) -> bool:
    """The same output proves nothing by itself: the model may be flat there, or the input too short to change."""
    first, second = inputs.problems
    given, near = _after(instance, second, first), _nudged(first, second, share)
    if not _same(_after(instance, near), given):
        return False
    return _far_from_the_reference(given, near, inputs) or _depends_on_the_call_before(instance, near, given, inputs)


def _ignores_a_part(instance: Instance, inputs: Inputs, place: int) -> bool:
    """The changed input may have lost a symmetry that the candidate relies on, so only the one after it is judged."""
    first = inputs.problems[0]
    unseen = first._replace(inputs=inputs_for(first.case, Trial("unseen", draw=SECOND.draw + 1 + place)))
    near = _partly_changed(unseen, first, place)
    try:
        given = _after(instance, near)
    except Exception:
        heartbeat.current.post(heartbeat.Activity.HARNESS)
        return False
    return _same(_after(instance, unseen), given) and _far_from_the_reference(given, unseen, inputs)


def tolerant_cache(instance: Instance, inputs: Inputs) -> Fault | None:
    """A slow candidate is spared it: whatever it caches does not make it fast."""
    if len(inputs.problems) < 2 or instance.slow:
        return None
    if any(_ignores_a_small_change(instance, inputs, share) for share in NUDGES):
        return Fault("stale", STALE.format("a little"))
    places = [
        place for place, x in enumerate(leaves(inputs.problems[0].inputs)) if is_continuous(x) and x.is_contiguous()
    ]
    if any(_ignores_a_part(instance, inputs, place) for place in places[:MOST_PARTS]):
        return Fault("stale", STALE.format("in part"))
    return None
