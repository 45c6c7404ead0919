"""Reductions by a tree in shared memory, where that memory does not hold what the kernel takes it to."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.folding import (
    BLOCKS,
    VARIANCES,
    Fold,
    as_rows,
    count_of,
    dims_of,
    from_rows,
    whole,
    with_total,
)
from fuselab.diagnosis.mistakes.tiles import SOFTMAXES
from fuselab.diagnosis.operators import Call

COMMON_BLOCKS = BLOCKS[2:]


def _strides(threads: int) -> list[int]:
    """Lists the strides of a tree over that many threads, the widest first."""
    return [1 << level for level in reversed(range((threads - 1).bit_length()))]


def _never_stored(fold: Fold, rows: Tensor) -> Tensor:
    """Gives the first thread's total, if each thread's partner still holds its own term."""
    return whole(fold, rows[:, [0, *_strides(rows.shape[1])]])


def _after_a_maximum(threads: int, rows: Tensor) -> Tensor:
    """Gives the terms as they are once a block has found their maximum in the memory that holds them."""
    count = rows.shape[1]
    terms = pad(rows, (0, -count % threads), value=-torch.inf)
    terms[:, :threads] = terms.unflatten(1, (-1, threads)).amax(1)
    for stride in _strides(threads):
        terms[:, :stride] = terms[:, :stride].maximum(terms[:, stride : 2 * stride])
    return terms[:, :count]


def _on_overwritten_terms(threads: int, call: Call) -> Tensor:
    dims = dims_of(call.args["dim"], call.first.dim())
    return call(from_rows(_after_a_maximum(threads, as_rows(call.first, dims)), call))


def _in_one_array(name: str, threads: int, call: Call) -> Tensor | tuple[Tensor, Tensor]:
    """Computes a variance whose squares overwrite its terms, so that each step of the tree adds them twice."""
    rows = as_rows(call.first, dims_of(call.args["dim"], call.first.dim()))
    count = rows.shape[1]
    weights = rows.new_tensor([2 ** thread.bit_count() for thread in range(threads)])
    mean = whole(torch.sum, rows * rows * weights[torch.arange(count, device=rows.device) % threads]) / count
    variance = from_rows(mean - mean * mean, call)
    return variance if name == "var" else (variance, from_rows(mean, call))


def unstored(node: Node) -> Iterator[Hypothesis]:
    """Yields a tree whose threads keep their partial results to themselves."""
    if 3 < count_of(node) <= BLOCKS[-1] and node.dtype.is_floating_point:
        text = "reduces with a tree that never stores its partial results, so only the terms 0, 1, 2, 4, ... count"
        yield from with_total(node, text, _never_stored)


def reused(node: Node) -> Iterator[Hypothesis]:
    """Yields a kernel that has one array in shared memory for two purposes."""
    if node.name in VARIANCES and count_of(node) > 1:
        for threads in COMMON_BLOCKS:
            text = f"{{}} has one shared array for both its sum and its sum of squares, in a block of {threads} threads"
            yield node.mistake("reduction", text, partial(_in_one_array, node.name, threads))
    if node.name not in (*SOFTMAXES, "logsumexp") or not node.first.shape:
        return
    shape = node.first.shape
    count = max(shape[dim] for dim in dims_of(node.args["dim"], len(shape)))
    for threads in COMMON_BLOCKS:
        text = "{} overwrites its terms in shared memory while it finds their maximum"
        if threads < count:  # otherwise every larger block has the same effect
            text += f", in a block of {threads} threads"
        yield node.mistake("reduction", text, partial(_on_overwritten_terms, threads))
        if threads >= count:
            break
