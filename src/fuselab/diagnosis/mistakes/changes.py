"""Ways to change a call that several families of mistakes share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Change
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node
from fuselab.pytorch.tensors import leaves

Rewrite = Callable[[Tensor], Tensor]
BIASES = {"addmm": "self", "convolution": "bias"}  # the argument's name


def given(**changed: Any) -> Change:
    return lambda call: call(**changed)


def on_argument(key: str, rewrite: Rewrite, call: Call) -> Any:
    return call(**{key: rewrite(call.args[key])})


def on_result(rewrite: Rewrite, call: Call) -> Tensor:
    return rewrite(leaves(call())[0])


def strided(shape: Sequence[int], strides: Sequence[int], x: Tensor, start: int = 0) -> Tensor:
    """What a kernel reads from contiguous memory with these strides. Outside the tensor it reads zeros."""
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return pad(x.reshape(-1), (-start, last + 1 - x.numel())).as_strided(tuple(shape), tuple(strides))


def along(dim: int, shape: torch.Size, values: Tensor) -> Tensor:
    """As a kernel sees them that indexes them by another dimension, or for -1 by the flat index."""
    sizes = shape if dim < 0 else [size if other == dim else 1 for other, size in enumerate(shape)]
    return values.flatten()[torch.arange(math.prod(sizes), device=values.device) % values.numel()].view(sizes)


def index_in_words(dim: int) -> str:
    return f"dimension {dim}" if dim >= 0 else "the flat index, modulo its length"


def read_channels_last(x: Tensor) -> Tensor:
    return x.reshape(x.movedim(1, -1).shape).movedim(-1, 1)


def has_bias(node: Node) -> bool:
    return BIASES.get(node.name) in node.operands


def without_bias(call: Call) -> tuple[Call, Tensor | float]:
    """Of addmm or a convolution. The bias comes in a shape that can be added to the result."""
    key = "bias" if "bias" in call.args else "self"
    if (bias := call.args[key]) is None:
        return call, 0.0
    unbiased = Call(call.function, call.args | {key: 0 * bias}, call.kept)
    return unbiased, bias.view(-1, *[1] * (call.first.dim() - 2)) if key == "bias" else bias
