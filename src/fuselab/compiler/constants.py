"""Recognises tensors that are filled with one number, which an epilogue has as literals."""

import torch
from torch.fx import Graph, Node

from fuselab.compiler.nodes import is_tensor, operator_of, value_of
from fuselab.pytorch import private

_PLACE_OF_THE_NUMBER = {"full": 1, "full_like": 1, "scalar_tensor": 0}


def number_of(node: Node) -> bool | int | float | None:
    """Returns the real number that fills the node, or None if it is no such constant."""
    place = _PLACE_OF_THE_NUMBER.get(operator_of(node))
    if place is None or not is_tensor(node) or value_of(node).is_complex():
        return None
    number = node.args[place]
    return number if isinstance(number, bool | int | float) else None


def cast(graph: Graph) -> None:
    """Replaces each constant's number with what its type holds: 2 for 2.7 as an integer, and 2.703125 as bf16.

    The graph itself is changed: Inductor does not round a half type's number, and its steps must agree with ours.
    """
    for node in graph.nodes:
        number = number_of(node)
        if number is None or value_of(node).dtype in (torch.float32, torch.float64):
            continue
        with private.unset_fake_temporarily():
            held = torch.full((), number, dtype=value_of(node).dtype, device="cpu").item()
        node.update_arg(_PLACE_OF_THE_NUMBER[operator_of(node)], held)
