"""Reductions whose threads, warps or blocks do not combine their parts properly."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import on_result
from fuselab.diagnosis.mistakes.folding import (
    BLOCKS,
    IDENTITIES,
    SIZES,
    SUMS,
    VARIANCES,
    WARP,
    Fold,
    Total,
    count_of,
    reduced,
    whole,
    with_total,
)

SHUFFLE_STEPS = (16, 8, 4, 2, 1)


def _tiled(fold: Fold, rows: Tensor, size: int) -> Tensor:
    """Splits each row into tiles of that size. The last is padded with values that change no total."""
    return pad(rows, (0, -rows.shape[1] % size), value=IDENTITIES[fold]).unflatten(1, (-1, size))


def _by_thread(fold: Fold, rows: Tensor, threads: int) -> Tensor:
    """Computes each thread's part, from a loop whose stride is the block's size."""
    return fold(_tiled(fold, rows, threads), 1)


def _handed_back(values: Tensor, rows: Tensor) -> Tensor:
    """Gives each element the value of the thread that read it."""
    count = rows.shape[1]
    return values.repeat(1, math.ceil(count / values.shape[1]))[:, :count]


def _each_block(size: int, fold: Fold, rows: Tensor) -> Tensor:
    return fold(_tiled(fold, rows, size), 2).repeat_interleave(size, 1)[:, : rows.shape[1]]


def _first_warp(threads: int, fold: Fold, rows: Tensor) -> Tensor:
    return whole(fold, _by_thread(fold, rows, threads)[:, :WARP])


def _first_thread(threads: int, fold: Fold, rows: Tensor) -> Tensor:
    return whole(fold, rows[:, ::threads])


def _each_warp(threads: int, fold: Fold, rows: Tensor) -> Tensor:
    return _handed_back(_each_block(WARP, fold, _by_thread(fold, rows, threads)), rows)


def _not_broadcast(fold: Fold, rows: Tensor) -> Tensor:
    """Reduces a warp by shuffling down, and leaves each lane what it has. One that reads past the warp gets its own."""
    lanes = _by_thread(fold, rows, WARP)
    for step in SHUFFLE_STEPS:
        shuffled = torch.cat([lanes[:, step:], lanes[:, -step:]], 1)
        lanes = fold(torch.stack([lanes, shuffled]), 0)
    return _handed_back(lanes, rows)


def _halving(fold: Fold, rows: Tensor) -> Tensor:
    """Reduces a block of one thread a value, up to 1024, by halving its count as if that were a power of two."""
    values = _by_thread(fold, rows, min(rows.shape[1], BLOCKS[-1]))
    while values.shape[1] > 1:
        half = values.shape[1] // 2
        values = fold(values[:, : 2 * half].unflatten(1, (2, half)), 1)
    return values


def _pooled(size: int, fold: Fold, rows: Tensor) -> Tensor:
    """Gives each group of `size` rows the mean of their totals."""
    return torch.cat([part.mean(0).expand_as(part) for part in whole(fold, rows).split(size)])


def _mean_of_means(size: int, fold: Fold, rows: Tensor) -> Tensor:
    return torch.stack([part.mean(1, keepdim=True) for part in rows.split(size, 1)]).mean(0) * rows.shape[1]


def _roots_added(size: int, fold: Fold, rows: Tensor) -> Tensor:
    """Computes the total whose root is the sum of the blocks' roots."""
    return whole(fold, fold(_tiled(fold, rows, size), 2).sqrt()) ** 2


def _in_a_block(node: Node, count: int, size: int, *, is_broadcast: bool) -> Iterator[tuple[str, Total]]:
    """Yields the faulty totals of blocks of that many threads."""
    if size > WARP:
        yield f"has only the first warp's part, in a block of {size} threads", partial(_first_warp, size)
    yield f"has only the first thread's part, in a block of {size} threads", partial(_first_thread, size)
    if is_broadcast and size < count:
        yield f"stays within each block of {size} elements", partial(_each_block, size)
        if size > WARP:
            yield f"stays within each warp, in a block of {size} threads", partial(_each_warp, size)
    if node.name in SUMS and size < count and count % size:
        yield f"averages the means of blocks of {size}, though the last is shorter", partial(_mean_of_means, size)


def _totals(node: Node, count: int) -> Iterator[tuple[str, Total]]:
    """Yields the faulty totals of a reduction over that many terms, each with a predicate that describes it."""
    is_broadcast = bool(node.args.get("keepdim")) or not node.shape  # the result goes back to the terms' own threads
    is_power_of_two = count.bit_count() == 1
    if not is_power_of_two and count < BLOCKS[-1]:
        yield "reduces with a tree over a count that is no power of two, which drops values", _halving
    if is_broadcast:
        yield "is never broadcast after its warp's shuffles, so only lane 0 has the whole result", _not_broadcast
    for size in BLOCKS:
        if size // 2 < count:
            yield from _in_a_block(node, count, size, is_broadcast=is_broadcast)
    if node.name in VARIANCES:
        results = node.shape.numel()
        what = "features" if node.step == "batch_norm" else "groups"
        fewer = [size for size in SIZES if size < results]
        for size in (*fewer, results):
            yield f"sums {size} different {what} together in one reduction", partial(_pooled, size)


def _blocks_under(count: int) -> list[int]:
    return [size for size in BLOCKS if size < count]


def _early_roots(total: Node) -> Iterator[Hypothesis]:
    """Yields a norm whose blocks each take their own root. `total` is the sum under the root."""
    for size in _blocks_under(count_of(total)):
        text = f"{{}} takes the root of each block of {size} terms, before their sums are added"
        yield total.mistake("reduction", text, partial(reduced, "sum", partial(_roots_added, size)))


def _local_indices(node: Node) -> Iterator[Hypothesis]:
    """Yields an argmax or an argmin that gives only a part of the index."""
    for size in _blocks_under(count_of(node)):
        text = f"{{}} gives the index within a block of {size}, without the block's offset"
        yield node.mistake("indexing", text, partial(on_result, partial(torch.remainder, other=size)))
        text = f"{{}} gives the number of a block of {size}, and not the index"
        yield node.mistake("indexing", text, partial(on_result, partial(torch.floor_divide, other=size)))


def threads(node: Node) -> Iterator[Hypothesis]:
    """Yields the ways in which a reduction's threads can fail to combine their parts."""
    count = count_of(node)
    if count > 1 and node.dtype.is_floating_point:
        for text, total in _totals(node, count):
            yield from with_total(node, text, total)
    origin = node.first.origin
    is_root = node.name in ("sqrt", "rsqrt") or node.args.get("exponent") == 0.5
    if is_root and isinstance(origin, Node) and origin.name == "sum":
        yield from _early_roots(origin)
    if node.name.startswith("arg"):
        yield from _local_indices(node)
