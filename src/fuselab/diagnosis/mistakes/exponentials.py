"""Exponentials that leave the range of fp32, and formulas built from them that lose digits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import Rewrite, on_result
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

TEXTBOOK: dict[str, Callable[[Tensor], Tensor]] = {  # each as a formula in e = exp(x)
    "sigmoid": lambda e: e / (1 + e),
    "tanh": lambda e: (e * e - 1) / (e * e + 1),
    "softplus": torch.log1p,
    "log_sigmoid_forward": lambda e: (e / (1 + e)).log(),
}


def _maximum_behind(node: Node) -> Node | None:
    """Finds the maximum, if this node is the exponential in exp(x - max(x))."""
    difference = node.first.origin
    if node.name != "exp" or not isinstance(difference, Node) or difference.name != "sub":
        return None
    origin = getattr(difference.args["other"], "origin", None)
    if isinstance(origin, Node) and origin.name == "masked_fill":  # logsumexp guards against an infinite maximum
        origin = origin.first.origin
    return origin if isinstance(origin, Node) and origin.name in ("amax", "max") else None


def _underflowed(e: Tensor) -> Tensor:
    return e.masked_fill(e.float() == 0, 0)


def _out_of_range(e: Tensor) -> Tensor:
    """Gives exponentials the range of fp32. They keep float64's accuracy, so that no rounding passes for overflow."""
    return _underflowed(e).masked_fill(e.float().isinf(), torch.inf)


def _without_maximum(node: Node, maximum: Node, effect: str, limit: Rewrite) -> Hypothesis:
    changes = maximum.changed(lambda call: call(torch.zeros_like(call.first))) | node.changed(partial(on_result, limit))
    return Hypothesis("overflow", f"{{}} does not subtract the maximum, so its exponentials {effect}", changes)


def _by_formula(name: str, call: Call) -> Tensor:
    return TEXTBOOK[name](call.first.float().exp()).double()


def _lost_by_formula(name: str, call: Call, *, only_underflow: bool = False) -> Tensor:
    """Gives the right result, but for the values that the formula turns into NaN or infinity."""
    naive = _by_formula(name, call)
    lost = ~naive.isfinite()
    if only_underflow:
        lost &= call.first < 0
    return torch.where(lost, naive, leaves(call())[0])


def overflows(node: Node) -> Iterator[Hypothesis]:
    """Yields the ways in which an operator's exponentials can leave the range of fp32.

    Code that can overflow can underflow too. It is said to overflow only if underflow does not explain as much.
    """
    if maximum := _maximum_behind(node):
        either = _without_maximum(node, maximum, "overflow", _out_of_range)
        yield replace(either, milder=(_without_maximum(node, maximum, "underflow to 0", _underflowed),))
    elif node.name in TEXTBOOK:
        text = "{} is built from exp(x), so its exponentials"
        either = node.mistake("overflow", f"{text} overflow", partial(_lost_by_formula, node.name))
        underflowing = partial(_lost_by_formula, node.name, only_underflow=True)
        yield replace(either, milder=(node.mistake("overflow", f"{text} underflow to 0", underflowing),))


def _rounded_by_formula(call: Call) -> Tensor:
    """Gives the rounding errors of tanh's formula, without its overflow."""
    naive = _by_formula("tanh", call)
    return torch.where(naive.isfinite(), naive, call())


def lost_digits(node: Node) -> Iterator[Hypothesis]:
    """Yields a tanh that is built from exponentials, which cancel near 0."""
    if node.name == "tanh":
        yield node.mistake("operation", "{} is built from exp(x), and so loses digits near 0", _rounded_by_formula)
