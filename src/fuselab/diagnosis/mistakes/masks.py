"""Masks that are off by one, too coarse, or applied in another way."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import Rewrite, given, on_argument
from fuselab.diagnosis.operators import Call

TILES = (8, 16, 32, 64, 128)


def _moved(step: int, mask: Tensor) -> Tensor:
    """Moves a mask by one place along its rows. What enters is the value in the corner on that side."""
    if step > 0:
        return torch.cat([mask[..., -1:, :1].expand_as(mask[..., :1]), mask[..., :-1]], -1)
    return torch.cat([mask[..., 1:], mask[..., :1, -1:].expand_as(mask[..., :1])], -1)


def _by_tile(size: int, mask: Tensor) -> Tensor:
    """Gives each tile the value of its lower left corner, so a causal mask leaves the diagonal's tiles open."""
    rows, columns = (torch.arange(count, device=mask.device) // size * size for count in mask.shape[-2:])
    return mask[..., (rows + size - 1).clamp(max=len(rows) - 1), :][..., columns]


def _coarse(shape: torch.Size) -> dict[str, Rewrite]:
    """The mistakes of masking whole tiles only, by their texts."""
    text = "only skips whole tiles of {}, and leaves those on the diagonal unmasked"
    return {text.format(size): partial(_by_tile, size) for size in TILES if size < shape[-1]}


def _triangle(rewrite: Rewrite, call: Call) -> Tensor:
    """Makes a tril or a triu with its mask rewritten."""
    return call.first * rewrite(call(torch.ones_like(call.first)))


def _of_a_triangle(node: Node) -> Iterator[Hypothesis]:
    right = node.args["diagonal"]
    for step in (1, -1):
        text = f"the mask of {{}} is off by one: its edge is at diagonal {right + step}, and not {right}"
        yield node.mistake("mask", text, given(diagonal=right + step))
    other = torch.triu if node.name == "tril" else torch.tril
    text = "the mask of {} is transposed, and keeps the other triangle"
    yield node.mistake("mask", text, lambda call: other(call.first, -call.args["diagonal"]))
    yield node.mistake("mask", "the mask of {} is left out", lambda call: call.first)
    for text, rewrite in _coarse(node.shape).items():
        yield node.mistake("mask", f"the mask of {{}} {text}", partial(_triangle, rewrite))


def _of_a_boolean_operand(node: Node, key: str) -> Iterator[Hypothesis]:
    shape = node.args[key].shape
    rewrites: dict[str, Rewrite] = {"is inverted": torch.logical_not}
    if len(shape) > 1:
        rewrites["is off by one, to the right"] = partial(_moved, 1)
        rewrites["is off by one, to the left"] = partial(_moved, -1)
        rewrites["is transposed"] = lambda mask: mask.mT
        rewrites |= _coarse(shape)
    for text, rewrite in rewrites.items():
        yield node.mistake("mask", f"the mask of {{}} {text}", partial(on_argument, key, rewrite))


def masks(node: Node) -> Iterator[Hypothesis]:
    """Yields wrong masks for a tril or a triu, and for any operator that is given one."""
    if node.name in ("tril", "triu"):
        yield from _of_a_triangle(node)
    if node.computes_real_values and not node.inner:
        for key, operand in node.operands.items():
            if operand.dtype == torch.bool:
                yield from _of_a_boolean_operand(node, key)


def _unmasked(masking: Node, call: Call) -> Tensor:
    """Skips the masking, and keeps the places that it would have hidden."""
    call.kept[masking, "hidden"] = call().isneginf()
    return call.first


def of_a_softmax(node: Node) -> Iterator[Hypothesis]:
    """Yields the ways in which masked scores can still count in the softmax that follows."""
    masking = node.first.origin
    if not (node.name.endswith("softmax") and isinstance(masking, Node) and masking.name in ("masked_fill", "add")):
        return

    def hidden(call: Call) -> Tensor:
        return call.kept[masking, "hidden"].reshape(call.first.shape)

    softmaxes: dict[str, Change] = {
        "is applied after it, so the hidden scores stay in its sum": lambda call: call().masked_fill(hidden(call), 0),
        "sets the hidden scores to 0, and not to -inf": lambda call: call(call.first.masked_fill(hidden(call), 0)),
    }
    for text, change in softmaxes.items():
        changes = masking.changed(partial(_unmasked, masking)) | node.changed(change)
        yield Hypothesis("mask", f"the mask of {{}} {text}", changes)


def fills(values: Sequence[float], node: Node) -> Iterator[Hypothesis]:
    """Yields a masked_fill that writes 0, or one of those values, in place of an infinity."""
    right = node.args.get("value")
    if node.name == "masked_fill" and isinstance(right, float) and math.isinf(right) and not node.inner:
        for value in dict.fromkeys((0.0, *values)):
            yield node.mistake("mask", f"{{}} fills with {value:g}, and not with {right}", given(value=value))
