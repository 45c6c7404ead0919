"""Masks that are off by one, too coarse, or applied in another way."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.mistakes.changes import Rewrite, given, on_argument
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node

TILES = (8, 16, 32, 64, 128)


def _moved(step: int, mask: Tensor) -> Tensor:
    """Along its rows. What enters is the value in the corner on that side of the diagonal."""
    if step > 0:
        return torch.cat([mask[..., -1:, :1].expand_as(mask[..., :1]), mask[..., :-1]], -1)
    return torch.cat([mask[..., 1:], mask[..., :1, -1:].expand_as(mask[..., :1])], -1)


def _by_tile(size: int, mask: Tensor) -> Tensor:
    """Each tile takes the value of its lower left corner, so a causal mask leaves the diagonal's tiles open."""
    rows, columns = (torch.arange(count, device=mask.device) // size * size for count in mask.shape[-2:])
    return mask[..., (rows + size - 1).clamp(max=len(rows) - 1), :][..., columns]


def _coarse(shape: torch.Size) -> dict[str, Rewrite]:
    text = "only skips whole tiles of {}, and leaves those on the diagonal unmasked"
    return {text.format(size): partial(_by_tile, size) for size in TILES if size < shape[-1]}


def _triangle(rewrite: Rewrite, call: Call) -> Tensor:
    return call.first * rewrite(call(torch.ones_like(call.first)))


def masks(node: Node) -> Iterator[Hypothesis]:
    if node.name in ("tril", "triu"):
        for step in (1, -1):
            right = node.args["diagonal"]
            text = f"the mask of {{}} is off by one: its edge is at diagonal {right + step}, and not {right}"
            yield node.mistake("mask", text, given(diagonal=right + step))
        other = torch.triu if node.name == "tril" else torch.tril
        text = "the mask of {} is transposed, and keeps the other triangle"
        yield node.mistake("mask", text, lambda call: other(call.first, -call.args["diagonal"]))
        yield node.mistake("mask", "the mask of {} is left out", lambda call: call.first)
        for text, rewrite in _coarse(node.shape).items():
            yield node.mistake("mask", f"the mask of {{}} {text}", partial(_triangle, rewrite))
    for key, operand in node.operands.items() if node.dtype.is_floating_point and not node.is_view else ():
        if operand.dtype != torch.bool or node.inner:
            continue
        rewrites: dict[str, Rewrite] = {"is inverted": torch.logical_not}
        if len(operand.shape) > 1:
            rewrites["is off by one, to the right"] = partial(_moved, 1)
            rewrites["is off by one, to the left"] = partial(_moved, -1)
            rewrites["is transposed"] = lambda mask: mask.mT
            rewrites |= _coarse(operand.shape)
        for text, rewrite in rewrites.items():
            yield node.mistake("mask", f"the mask of {{}} {text}", partial(on_argument, key, rewrite))


def _unmasked(masking: Node, call: Call) -> Tensor:
    call.kept[masking, "hidden"] = call().isneginf()
    return call.first


def of_a_softmax(node: Node) -> Iterator[Hypothesis]:
    masking = node.first.origin
    if not (node.name.endswith("softmax") and isinstance(masking, Node) and masking.name in ("masked_fill", "add")):
        return

    def hidden(call: Call) -> Tensor:
        return call.kept[masking, "hidden"].reshape(call.first.shape)

    for text, change in {
        "is applied after it, so the hidden scores stay in its sum": lambda call: call().masked_fill(hidden(call), 0),
        "sets the hidden scores to 0, and not to -inf": lambda call: call(call.first.masked_fill(hidden(call), 0)),
    }.items():
        changes = masking.changed(partial(_unmasked, masking)) | node.changed(change)
        yield Hypothesis("mask", f"the mask of {{}} {text}", changes)


def fills(values: Sequence[float], node: Node) -> Iterator[Hypothesis]:
    right = node.args.get("value")
    if node.name == "masked_fill" and isinstance(right, float) and math.isinf(right) and not node.inner:
        for value in dict.fromkeys((0.0, *values)):
            yield node.mistake("mask", f"{{}} fills with {value:g}, and not with {right}", given(value=value))
