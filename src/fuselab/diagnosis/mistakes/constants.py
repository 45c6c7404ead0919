"""Constants that have another value, and results that are off by a factor. The search fits the number."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from fuselab.diagnosis import Fit, Hypothesis
from fuselab.diagnosis.mistakes.changes import BIASES, has_bias, on_argument
from fuselab.diagnosis.mistakes.dataflow import ACTIVATIONS, OTHER_ACTIVATIONS
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.mistakes.reductions import SUMS, count_of
from fuselab.diagnosis.mistakes.windows import each_axis
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node
from fuselab.pytorch.tensors import leaves

WHOLE = 0.005  # a fitted divisor is taken for a count only if it is this close to a whole number
UNNAMED = ("self", "other", "exponent")  # the schema's names that would tell a reader nothing


def _shown(value: float, right: float) -> str:
    """The value, with enough digits to show how far it is from the right one."""
    share = abs(value / right - 1) if right else 1.0
    digits = max(5, 2 - math.floor(math.log10(share))) if 0 < share < 1 else 5
    return f"{value:.{digits}g}"


def _with_argument(node: Node, key: str, value: float) -> Hypothesis:
    what = "the constant" if key in UNNAMED else f"{key} ="
    right = node.args[key]
    text = f"{{}} has {what} {_shown(value, right)}, and not {_shown(right, value)}"
    return node.mistake("constant", text, lambda call: call(**{key: value}))


def is_half_of_a_scale(node: Node) -> bool:
    """PyTorch's attention multiplies the query and the key by the root of its scale, where a kernel has one factor."""
    return (node.name, node.step) == ("mul", "scaled_dot_product_attention")


def _shared_scale(node: Node) -> float | None:
    half = node.first.origin
    return half.args["other"] ** 2 if isinstance(half, Node) and is_half_of_a_scale(half) else None


def arguments(node: Node) -> Iterator[Fit]:
    if node.is_view or not (node.live and node.dtype.is_floating_point) or node.name in FACTORS:
        return
    for key, value in node.args.items():
        real = type(value) is float or (type(value) is int and key in (*UNNAMED, "min", "max"))
        if real and math.isfinite(value) and (key, value) != ("alpha", 1) and key not in ("correction", "ord", "p"):
            yield Fit(value, partial(_with_argument, node, key))


def _times(factor: float, call: Call) -> Tensor:
    return leaves(call())[0] * factor


def _scaled(node: Node, factor: float) -> Hypothesis:
    text = f"the result of {{}} is multiplied by {_shown(factor, 1)}"
    if scale := _shared_scale(node):
        wrong = factor * scale
        text = f"the scores of {{}} are scaled by {_shown(wrong, scale)}, and not by {_shown(scale, wrong)}"
    elif factor and (node.name == "mean" or node.name.startswith("avg_pool")):
        count = count_of(node) or math.prod(each_axis(node, "kernel_size"))
        divisor = round(count / factor) if math.isfinite(count / factor) else count
        if divisor != count and abs(count / factor - divisor) < WHOLE:
            text = f"{{}} divides by {divisor:,}, and not by {count:,}"
    return node.mistake("constant", text, partial(_times, factor), is_factor=True)


def scales(node: Node) -> Iterator[Hypothesis]:
    """The usual wrong scales of attention need no fitting, and so can be found beside another mistake."""
    if node.name == "bmm" and (scale := _shared_scale(node)):
        yield from (_scaled(node, factor) for factor in (1 / scale, scale))


def _argument_scaled(node: Node, key: str, text: str, factor: float) -> Hypothesis:
    change = partial(on_argument, key, lambda x: x * factor)
    return node.mistake("constant", f"{text} is multiplied by {_shown(factor, 1)}", change)


def operands(node: Node) -> Iterator[Fit]:
    if node.live and not node.inner and node.name in (*ACTIVATIONS, *OTHER_ACTIVATIONS, "softmax", "log_softmax"):
        yield Fit(1.0, partial(_argument_scaled, node, "self", "the argument of {}"))
    if has_bias(node):
        yield Fit(1.0, partial(_argument_scaled, node, BIASES[node.name], "the bias of {}"))


def factors(node: Node) -> Iterator[Fit]:
    outer = not (node.inner or node.is_view)
    if (node.name, node.step) == ("add", "scaled_dot_product_attention"):  # of its mask; the scores come before
        return
    if (outer or node.name in SUMS) and node.live and node.dtype.is_floating_point:
        yield Fit(1.0, partial(_scaled, node))
