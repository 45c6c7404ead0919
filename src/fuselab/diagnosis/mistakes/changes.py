"""Ways to change a call that several families of mistakes share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Change
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

Rewrite = Callable[[Tensor], Tensor]
BIASES = {"addmm": "self", "convolution": "bias"}  # the argument's name
FLAT_INDEX = -1  # in place of a dimension


def given(**changed: Any) -> Change:
    """A change that gives named arguments other values."""
    return lambda call: call(**changed)


def on_argument(key: str, rewrite: Rewrite, call: Call) -> Any:
    """Makes the call with one argument rewritten."""
    return call(**{key: rewrite(call.args[key])})


def on_result(rewrite: Rewrite, call: Call) -> Tensor:
    """Makes the call, and rewrites its first result."""
    return rewrite(leaves(call())[0])


def strided(shape: Sequence[int], strides: Sequence[int], x: Tensor, start: int = 0) -> Tensor:
    """Reads a contiguous tensor's memory with these strides, as a kernel would. Outside the tensor it reads zeros."""
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last < 2 * x.numel():
        return pad(x.reshape(-1), (-start, last + 1 - x.numel())).as_strided(tuple(shape), tuple(strides))
    # So many zeros may not fit in memory.
    offsets = torch.tensor(start, device=x.device)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(size, device=x.device)
    between_zeros = pad(x.reshape(-1), (1, 1))
    return between_zeros[offsets.clamp(-1, x.numel()) + 1]


def first_values(shape: Sequence[int], x: Tensor) -> Tensor:
    """Reads the start of a tensor's memory as a tensor of that shape."""
    return x.flatten()[: math.prod(shape)].view(tuple(shape))


def by_flat_block(size: int, rewrite: Rewrite, x: Tensor) -> Tensor:
    """Rewrites a tensor as rows of `size` neighbours in memory. The last row may be shorter."""
    flat = x.flatten()
    in_whole_blocks = len(flat) // size * size
    blocks = flat[:in_whole_blocks].view(-1, size), flat[None, in_whole_blocks:]
    return torch.cat([rewrite(rows).flatten() for rows in blocks if rows.numel()]).view(x.shape)


def along(dim: int, shape: torch.Size, values: Tensor) -> Tensor:
    """Lays a vector out as a kernel reads it that indexes it by that dimension of `shape`, or by FLAT_INDEX."""
    sizes = shape if dim == FLAT_INDEX else [size if other == dim else 1 for other, size in enumerate(shape)]
    return values.flatten()[torch.arange(math.prod(sizes), device=values.device) % values.numel()].view(sizes)


def index_in_words(dim: int) -> str:
    """Names the index that `along` reads by."""
    return "the flat index, modulo its length" if dim == FLAT_INDEX else f"dimension {dim}"


def read_channels_last(x: Tensor) -> Tensor:
    """Reads a tensor's memory as if its channels were its last dimension."""
    return x.reshape(x.movedim(1, -1).shape).movedim(-1, 1)


def has_bias(node: Node) -> bool:
    """True for an addmm or a convolution that adds a bias."""
    return BIASES.get(node.name) in node.operands


def without_bias(call: Call) -> tuple[Call, Tensor | float]:
    """Splits an addmm or a convolution into a call with no bias, and the bias in a shape that fits the result."""
    is_convolution = "bias" in call.args
    key = "bias" if is_convolution else "self"
    bias = call.args[key]
    if bias is None:
        return call, 0.0
    unbiased = call.with_arguments(**{key: 0 * bias})
    if is_convolution:
        spatial_axes = call.first.dim() - 2
        bias = bias.view(-1, *[1] * spatial_axes)
    return unbiased, bias
