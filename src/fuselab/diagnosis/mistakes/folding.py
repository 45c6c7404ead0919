"""Recognises a reduction, and computes one in another way. Its operand is seen as one row of terms for each result."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.operators import Call

# The sizes that kernels usually have: of a warp and of a block in threads, and of a tile in elements.
WARP = 32
TILES = (4, 8, 16, 32, 64, 128)
BLOCKS = (32, 64, 128, 256, 512, 1024)
SIZES = sorted({*TILES, *BLOCKS})

SUMS, VARIANCES = ("sum", "mean"), ("var_mean", "var")
MAXIMA, MINIMA = ("amax", "max", "argmax"), ("amin", "min", "argmin")

Fold = Callable[..., Tensor]  # torch.sum, amax or amin
Total = Callable[[Fold, Tensor], Tensor]  # reduces each row to one value, or to one for each of its elements
IDENTITIES: dict[Fold, float] = {torch.sum: 0.0, torch.amax: -math.inf, torch.amin: math.inf}


def fold_of(name: str) -> Fold:
    """The function that combines the terms of the reduction of that name."""
    if name in MAXIMA:
        return torch.amax
    return torch.amin if name in MINIMA else torch.sum


def dims_of(dim: Any, rank: int) -> list[int]:
    """Lists the dimensions that a `dim` argument stands for, in order and none negative."""
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted(one % rank for one in dims)


def count_of(node: Node) -> int:
    """Counts the terms of each result. It is 0 if the node is no reduction of real numbers."""
    if node.name not in (*SUMS, *VARIANCES, *MAXIMA, *MINIMA) or len(node.operands) != 1:
        return 0
    return node.first.shape.numel() // node.shape.numel() if node.first.dtype.is_floating_point else 0


def padded_counts(count: int) -> list[int]:
    """Lists the counts that padding gives: up to a multiple of a tile or a block, or to a power of two."""
    next_power_of_two = 1 << (count - 1).bit_length()
    sizes = (*TILES[1:], *BLOCKS, next_power_of_two)
    return sorted({count + -count % size for size in sizes} - {count})


def as_rows(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Lays a tensor out with one row for each result of a reduction over those dimensions."""
    reduced_last = x.movedim(tuple(dims), tuple(range(-len(dims), 0)))
    return reduced_last.reshape(-1, math.prod(x.shape[dim] for dim in dims))


def from_rows(rows: Tensor, call: Call) -> Tensor:
    """Undoes `as_rows`. One value a row gets the shape of the call's result, and several that of its operand."""
    shape = call.first.shape
    dims = dims_of(call.args.get("dim"), len(shape))
    others = [size for dim, size in enumerate(shape) if dim not in dims]
    if rows.shape[1] > 1:
        reduced_last = rows.reshape(*others, *(shape[dim] for dim in dims))
        return reduced_last.movedim(tuple(range(-len(dims), 0)), tuple(dims))
    if call.args.get("keepdim"):
        return rows.reshape([1 if dim in dims else size for dim, size in enumerate(shape)])
    return rows.reshape(others)


def degrees_of_freedom(call: Call, count: int) -> float:
    """What a variance over that many terms divides by."""
    return count - (1 if call.args["correction"] is None else call.args["correction"])


def whole(fold: Fold, rows: Tensor) -> Tensor:
    """The right total of each row."""
    return fold(rows, 1, keepdim=True)


def reduced(name: str, total: Total, call: Call) -> Any:
    """Computes a sum, a mean or an extreme with that total."""
    rows = as_rows(call.first, dims_of(call.args.get("dim"), call.first.dim()))
    divisor = rows.shape[1] if name == "mean" else 1
    return from_rows(total(fold_of(name), rows) / divisor, call)


def _moments(name: str, call: Call, *, of_values: Total, of_squares: Total, one_pass: bool = False) -> Any:
    """Computes a variance, with one total for its mean and one for its squares."""
    rows = as_rows(call.first, dims_of(call.args["dim"], call.first.dim()))
    count = rows.shape[1]
    mean = of_values(torch.sum, rows) / count
    if one_pass:
        squares = of_squares(torch.sum, rows * rows) - count * mean * mean
    else:
        centre = rows.mean(1, keepdim=True) if of_squares is whole else mean
        squares = of_squares(torch.sum, (rows - centre) ** 2)
    variance = from_rows(squares / degrees_of_freedom(call, count), call)
    return variance if name == "var" else (variance, from_rows(mean, call))


def with_total(node: Node, text: str, total: Total) -> Iterator[Hypothesis]:
    """Yields a reduction with that faulty total. A variance has two sums, and either or both may be faulty."""
    if node.name not in VARIANCES:
        yield node.mistake("reduction", f"{{}} {text}", partial(reduced, node.name, total))
        return
    moments = partial(_moments, node.name)
    changes = {
        "{}": partial(moments, of_values=total, of_squares=total),
        "{}, in one pass,": partial(moments, of_values=total, of_squares=total, one_pass=True),
        "the mean of {}": partial(moments, of_values=total, of_squares=whole),
        "the variance of {}": partial(moments, of_values=whole, of_squares=total),
    }
    for what, change in changes.items():
        yield node.mistake("reduction", f"{what} {text}", change)
