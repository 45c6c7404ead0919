"""Steps that are left out, added, or replaced by others."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.graph import Node, Operand
from fuselab.diagnosis.mistakes.changes import given, on_argument, on_result
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

ARITHMETIC = {
    "add": "the addition of",
    "sub": "the subtraction of",
    "mul": "the multiplication by",
    "div": "the division by",
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "silu": functional.silu,
}
OTHER_ACTIVATIONS = ("leaky_relu", "elu", "hardtanh", "hardswish", "hardsigmoid", "mish", "softplus")
# By operator: what a kernel may compute in its place.
MISTAKEN_FOR: dict[str, dict[str, Change]] = {
    "add": {"subtracts, and does not add": lambda call: call(other=-call.args["other"])},
    "sub": {"adds, and does not subtract": lambda call: call(other=-call.args["other"])},
    "mul": {"divides, and does not multiply": lambda call: call.first / call.args["other"]},
    "div": {"multiplies, and does not divide": lambda call: call.first * call.args["other"]},
    "rsqrt": {
        "takes no square root": lambda call: 1 / call.first,
        "takes no reciprocal": lambda call: call.first.sqrt(),
    },
    "sqrt": {"takes the reciprocal too": lambda call: call.first.rsqrt()},
    "abs": {"squares, and does not take the magnitude": lambda call: call.first.square()},
    "pow": {"takes the magnitude, and no power": lambda call: call.first.abs()},
    "exp": {
        "has the wrong sign in its exponent": lambda call: call(-call.first),
        "is to the base 2": lambda call: call.first.exp2(),
    },
    "log": {"is to the base 2": lambda call: call.first.log2(), "is to the base 10": lambda call: call.first.log10()},
    "where": {"has its branches swapped": lambda call: call(~call.first)},
    "softmax": {"takes a logarithm too": lambda call: call().log()},
    "sigmoid": {"gives its complement, 1 - sigmoid(x)": lambda call: call(-call.first)},
    "log_softmax": {"takes no logarithm": lambda call: call().exp()},
}
ROOT, CUBIC = math.sqrt(2 / math.pi), 0.044715  # the constants in GELU's tanh form
GELU_SLOPE = 1.702  # the constant in its sigmoid form
# Wrong arguments for the tanh in that form.
TANH_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "without the cubic term": lambda x: ROOT * x,
    "with a square for the cube": lambda x: ROOT * (x + CUBIC * x**2),
    "without the factor sqrt(2 / pi)": lambda x: x + CUBIC * x**3,
    "whose factor sqrt(2 / pi) misses the cubic term": lambda x: ROOT * x + CUBIC * x**3,
    "with 2 / pi for its square root": lambda x: ROOT**2 * (x + CUBIC * x**3),
}
MOST_PARTS = 4  # of a cat or a split, for each two to be tried in one another's place


def _is_residual(node: Node, key: str) -> bool:
    """True for the older operand of an addition of two values that depend on the input."""
    ages = {name: operand.age for name, operand in node.operands.items() if operand.age is not None}
    return node.name == "add" and not node.inner and len(set(ages.values())) == 2 and ages[key] == min(ages.values())


def operand_in_words(node: Node, key: str) -> str:
    """Names an argument by its value, or by where it comes from."""
    value = node.args[key]
    if not isinstance(value, Operand):
        return f"{value:g}"
    if _is_residual(node, key):
        return "the residual"
    if isinstance(value.origin, Node):
        return f"the result of {value.origin.title}"
    return value.origin or "a constant"


def in_words(node: Node, kept: str, title: str) -> str:
    """Names a step by what it does to the argument `kept`, as in "the multiplication by 3"."""
    if node.name == "pow" and node.args.get("exponent") == 0.5:
        return f"the square root ({title})"
    if (node.name, node.step) == ("add", "scaled_dot_product_attention"):
        return f"the mask ({title})"
    if node.name not in ARITHMETIC:
        return f"the step {title}"
    other = "other" if kept == "self" else "self"
    words = f"{ARITHMETIC[node.name]} {operand_in_words(node, other)}"
    is_the_only_one = node.groups == (node.title,)
    return words if is_the_only_one else f"{words} ({title})"


def carried(node: Node) -> list[str]:
    """Lists the arguments that could stand in for the operator's result."""
    if not node.computes_real_values:
        return []
    fitting = (node.shape, node.dtype)
    return [key for key, value in node.operands.items() if (value.shape, value.dtype) == fitting and value.live]


def _argument(key: str, call: Call) -> Any:
    return call.args[key]


def _one_branch(key: str, call: Call) -> Tensor:
    return call(self=call.args[key], other=call.args[key])


def left_out(node: Node) -> Iterator[Hypothesis]:
    """Yields the ways to skip an operator: one argument passes through, or a branch or a factor is ignored."""
    if node.name == "where" and node.live:
        for key, which in (("self", "first"), ("other", "second")):
            yield node.mistake("omission", f"{{}} always takes its {which} branch", partial(_one_branch, key))
        return
    for key in carried(node):
        yield node.mistake("omission", f"{in_words(node, key, '{}')} is left out", partial(_argument, key))
    if node.name != "mul" or len(node.operands) != 2:
        return
    for key, other in (("self", "other"), ("other", "self")):
        if node.args[key].live and other not in carried(node):
            change = partial(on_argument, key, torch.ones_like)
            yield node.mistake("omission", f"{in_words(node, other, '{}')} is left out", change)


def _exchanged(parts: Sequence[Tensor], one: int, other: int) -> list[Tensor]:
    parts = list(parts)
    parts[one], parts[other] = parts[other], parts[one]
    return parts


def _parts_exchanged(one: int, other: int, call: Call) -> Any:
    if "tensors" in call.args:
        return call(_exchanged(call.args["tensors"], one, other))
    return _exchanged(call(), one, other)


def _number_of_parts(node: Node) -> int:
    """Counts the parts of a cat or a split. Any other operator has none."""
    if node.name == "cat":
        return len(node.args["tensors"])
    return node.first.shape[node.args["dim"]] // node.args["split_size"] if "split_size" in node.args else 0


def _tanh_form(inner: Callable[[Tensor], Tensor], call: Call) -> Tensor:
    return 0.5 * call.first * (1 + inner(call.first).tanh())


def _other_gelus(node: Node) -> Iterator[Hypothesis]:
    form, setting = ("exact", "none") if node.args["approximate"] == "tanh" else ("tanh", "tanh")
    yield node.mistake("operation", f"{{}} uses the {form} form of GELU", given(approximate=setting))
    text = f"{{}} uses the sigmoid form of GELU, x * sigmoid({GELU_SLOPE} x)"
    yield node.mistake("operation", text, lambda call: call.first * (GELU_SLOPE * call.first).sigmoid())
    for text, inner in TANH_FORMS.items():
        yield node.mistake("operation", f"{{}} uses a tanh form of GELU {text}", partial(_tanh_form, inner))


def _activation(name: str, call: Call) -> Tensor:
    return ACTIVATIONS[name](call.first)


def _other_orders(node: Node) -> Iterator[Hypothesis]:
    if node.name in ("mm", "bmm", "sub", "div") and len(node.operands) == 2:
        first, second = node.operands
        text = "{} has its operands the other way round"
        yield node.mistake("order", text, lambda call: call(call.args[second], call.args[first]))
    count = _number_of_parts(node)
    if count <= MOST_PARTS:
        for one, other in itertools.combinations(range(count), 2):
            text = f"{{}} has its parts in another order, with part {one + 1} and part {other + 1} swapped"
            yield node.mistake("order", text, partial(_parts_exchanged, one, other))


def replaced(node: Node) -> Iterator[Hypothesis]:
    """Yields the operators that this one may be mistaken for, and other orders of its operands."""
    if not node.live:
        return
    for text, change in MISTAKEN_FOR.get(node.name, {}).items():
        yield node.mistake("operation", f"{{}} {text}", change)
    if node.name == "gelu":
        yield from _other_gelus(node)
    if node.name in (*ACTIVATIONS, *OTHER_ACTIVATIONS):
        for name in ACTIVATIONS:
            if name != node.name:
                yield node.mistake("operation", f"{name} is computed in place of {{}}", partial(_activation, name))
    yield from _other_orders(node)


def _twice(key: str, call: Call) -> Any:
    return call(**{key: leaves(call())[0]})


def added(node: Node) -> Iterator[Hypothesis]:
    """Yields steps that a kernel may add after an operator: an activation, or the operator once more."""
    if node.inner or not (node.live and node.computes_real_values):
        return
    for name in ("relu", "sigmoid", "tanh"):
        text = f"it applies a {name} after {{}}, which the model does not"
        yield node.mistake("operation", text, partial(on_result, ACTIVATIONS[name]))
    if keys := carried(node):
        yield node.mistake("operation", f"{in_words(node, keys[0], '{}')} is done twice", partial(_twice, keys[0]))
