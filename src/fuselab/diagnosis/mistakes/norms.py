"""Norms that take their statistics over other values than the model's, or that take none."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import along, by_flat_block
from fuselab.diagnosis.mistakes.folding import BLOCKS
from fuselab.diagnosis.operators import Call

NORMS = ("native_batch_norm", "native_group_norm", "native_layer_norm")
Normalise = Callable[[Tensor, float], Tensor]  # takes the operand and eps, and leaves the affine step out


def _with_affine(normalise: Normalise, call: Call) -> Tensor:
    """Normalises in another way, and then applies the norm's own weight and bias."""
    if call.args.get("running_var") is not None:
        call()  # to update the running statistics, which would otherwise be a second mistake
    y = normalise(call.first, call.args["eps"])
    for key, apply in (("weight", torch.mul), ("bias", torch.add)):
        values = call.args[key]
        if values is not None:
            y = apply(y, values if "normalized_shape" in call.args else along(1, y.shape, values))
    return y


def _standardised(rows: Tensor, eps: float, by: Tensor | None = None) -> Tensor:
    """Normalises along the last dimension, with the statistics of `by` if that is given."""
    variance, mean = torch.var_mean(rows if by is None else by, -1, correction=0, keepdim=True)
    return (rows - mean) * (variance + eps).rsqrt()


def _by_block(size: int, x: Tensor, eps: float) -> Tensor:
    return by_flat_block(size, partial(_standardised, eps=eps), x)


def _by_first_sample(groups: int, x: Tensor, eps: float) -> Tensor:
    rows = x.reshape(len(x), groups, -1)
    return _standardised(rows, eps, by=rows[:1]).view(x.shape)


def _by_groups_in_turn(groups: int, x: Tensor, eps: float) -> Tensor:
    members = x.unflatten(1, (-1, groups)).transpose(1, 2)
    y = _standardised(members.flatten(2), eps)
    return y.view(members.shape).transpose(1, 2).flatten(1, 2)


def _first_group_alone(call: Call) -> Tensor:
    """Makes the call for the first group, and passes the other channels through."""
    channels = call.first.shape[1] // call.args["group"]
    return torch.cat([call()[0][:, :channels], call.first[:, channels:]], 1)


def without_statistics(node: Node) -> Iterator[Hypothesis]:
    """Yields a norm that never reduces, as one in a kernel with a thread for each element may."""
    if node.name not in NORMS:
        return
    text = "{} takes its statistics from each element alone, so only its bias is left"
    yield node.mistake("statistics", text, partial(_with_affine, lambda x, eps: torch.zeros_like(x)))
    if "weight" in node.operands:
        text = "{} does not normalise, and applies only its weight and bias"
        yield node.mistake("omission", text, partial(_with_affine, lambda x, eps: x))
    text = "{} computes no statistics, and takes 0 for the mean and 1 for the variance"
    yield node.mistake("statistics", text, partial(_with_affine, lambda x, eps: x / (1 + eps) ** 0.5))


def other_statistics(node: Node) -> Iterator[Hypothesis]:
    """Yields a norm whose statistics are those of a block of threads, or of other groups."""
    if node.name not in NORMS:
        return
    for size in BLOCKS:
        if size < node.shape.numel():
            text = f"{{}} takes its statistics over each block of {size} neighbours in memory"
            yield node.mistake("statistics", text, partial(_with_affine, partial(_by_block, size)))
    groups = node.args.get("group", 1)
    if groups == 1:
        return
    text = "{} has no batch offset for its statistics, so those of the first sample serve all"
    yield node.mistake("indexing", text, partial(_with_affine, partial(_by_first_sample, groups)))
    text = "{} takes a channel's group as its index modulo the number of groups"
    yield node.mistake("indexing", text, partial(_with_affine, partial(_by_groups_in_turn, groups)))
    yield node.mistake(
        "indexing", "{} reaches only the first group, and leaves the others as they were", _first_group_alone
    )
