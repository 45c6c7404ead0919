"""Constants that have another value, and results that are off by a factor. The search fits the number."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from fuselab.diagnosis import Fit, Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import BIASES, given, has_bias, on_argument
from fuselab.diagnosis.mistakes.dataflow import ACTIVATIONS, OTHER_ACTIVATIONS
from fuselab.diagnosis.mistakes.folding import SUMS, count_of
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.mistakes.windows import each_axis
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

WHOLE = 0.005  # a fitted divisor is taken for a count only if it is this close to a whole number
UNNAMED = ("self", "other", "exponent")  # the schema's names that would tell a reader nothing
SETTINGS = ("correction", "ord", "p")  # numbers that choose a formula, and so are not fitted
FEWEST_DIGITS = 5


def _shown(value: float, right: float) -> str:
    """Writes the value with enough digits to show how far it is from the right one."""
    share = abs(value / right - 1) if right else 1.0
    digits = max(FEWEST_DIGITS, 2 - math.floor(math.log10(share))) if 0 < share < 1 else FEWEST_DIGITS
    return f"{value:.{digits}g}"


def _with_argument(node: Node, key: str, value: float) -> Hypothesis:
    what = "the constant" if key in UNNAMED else f"{key} ="
    right = node.args[key]
    text = f"{{}} has {what} {_shown(value, right)}, and not {_shown(right, value)}"
    return node.mistake("constant", text, given(**{key: value}))


def is_half_of_a_scale(node: Node) -> bool:
    """True for attention's product of the query, or of the key, with the root of its scale. A kernel has one factor."""
    return (node.name, node.step) == ("mul", "scaled_dot_product_attention")


def _shared_scale(node: Node) -> float | None:
    """The scale of attention's scores, if this node multiplies the scaled query with the key."""
    half = node.first.origin
    return half.args["other"] ** 2 if isinstance(half, Node) and is_half_of_a_scale(half) else None


def arguments(node: Node) -> Iterator[Fit]:
    """Yields a fit for each real number among an operator's arguments."""
    if not (node.live and node.computes_real_values) or node.name in FACTORS:
        return
    for key, value in node.args.items():
        is_real = type(value) is float or (type(value) is int and key in (*UNNAMED, "min", "max"))
        is_unused = (key, value) == ("alpha", 1)  # the default of add and sub, which no kernel has a constant for
        if is_real and math.isfinite(value) and not is_unused and key not in SETTINGS:
            yield Fit(value, partial(_with_argument, node, key))


def _times(factor: float, call: Call) -> Tensor:
    return leaves(call())[0] * factor


def _scaled(node: Node, factor: float) -> Hypothesis:
    """Multiplies an operator's result, and words that as a wrong scale or divisor where it can be one."""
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
    """Yields the usual wrong scales of attention. They need no fitting, and so can be found beside another mistake."""
    scale = _shared_scale(node) if node.name == "bmm" else None
    if scale:
        yield from (_scaled(node, factor) for factor in (1 / scale, scale))


def _argument_scaled(node: Node, key: str, text: str, factor: float) -> Hypothesis:
    change = partial(on_argument, key, lambda x: x * factor)
    return node.mistake("constant", f"{text} is multiplied by {_shown(factor, 1)}", change)


def operands(node: Node) -> Iterator[Fit]:
    """Yields fits for a factor on an activation's argument, and on a bias."""
    if node.live and not node.inner and node.name in (*ACTIVATIONS, *OTHER_ACTIVATIONS, "softmax", "log_softmax"):
        yield Fit(1.0, partial(_argument_scaled, node, "self", "the argument of {}"))
    if has_bias(node):
        yield Fit(1.0, partial(_argument_scaled, node, BIASES[node.name], "the bias of {}"))


def _shifted(node: Node, offset: float) -> Hypothesis:
    return node.mistake("constant", f"{_shown(offset, 0)} is added to the result of {{}}", lambda call: call() + offset)


def offsets(node: Node) -> Iterator[Fit]:
    """Yields a fit for a number that is added to a sum, as it is when masked lanes count."""
    if node.name in SUMS and node.live and not node.inner and count_of(node) > 1:
        yield Fit(0.0, partial(_shifted, node))


def factors(node: Node) -> Iterator[Fit]:
    """Yields a fit for a factor on an operator's result."""
    outer = not (node.inner or node.is_view)
    if (node.name, node.step) == ("add", "scaled_dot_product_attention"):  # of its mask; the scores come before
        return
    if (outer or node.name in SUMS) and node.live and node.dtype.is_floating_point:
        yield Fit(1.0, partial(_scaled, node))
