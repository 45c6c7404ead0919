"""Memory that is read or written in another layout, with another stride, or at another index."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis, Kind
from fuselab.diagnosis.graph import Node, Operand, is_transposed
from fuselab.diagnosis.mistakes.changes import (
    BIASES,
    FLAT_INDEX,
    Rewrite,
    along,
    given,
    index_in_words,
    on_argument,
    on_result,
    read_channels_last,
    strided,
    without_bias,
)
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

Rewrites = Iterator[tuple[Kind, str, Rewrite]]  # each with a predicate, as in "is read transposed"
BINARY = ("add", "sub", "mul", "div")
MOST_HEADS = 32  # of a query, key and value that are packed head by head


def _read_transposed(one: int, other: int, x: Tensor) -> Tensor:
    return x.reshape(x.transpose(one, other).shape).transpose(one, other)


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _with_stride(x: Tensor, dim: int, stride: int) -> Tensor:
    strides = _contiguous_strides(x.shape)
    strides[dim] = stride
    return strided(x.shape, strides, x)


def _shifted(step: int, x: Tensor) -> Tensor:
    return pad(x, (-step, step))


def _with_row_stride(stride: int, x: Tensor) -> Tensor:
    return _with_stride(x.mT, -2, stride).mT if is_transposed(x) else _with_stride(x, -2, stride)


def _wrong_strides(node: Node, operand: Operand) -> Rewrites:
    """Yields strides that are made from another of the operator's sizes, or that are left out."""
    shape = operand.shape
    all_shapes = [node.shape, *(other.shape for other in node.operands.values())]
    is_product = node.name in FACTORS and node.name != "convolution"
    matrices = all_shapes if is_product else [shape]
    right = shape[-2] if operand.transposed else shape[-1]
    for width in sorted({size for matrix in matrices for size in matrix[-2:]} - {right, 1}):
        yield "layout", f"has a row stride of {width:,}, and not {right:,}", partial(_with_row_stride, width)
    if len(shape) <= 2:
        return

    if shape[0] > 1:
        text = "has no batch offset, so the first sample serves all"
        yield "indexing", text, partial(_with_stride, dim=0, stride=0)
        right = shape[1:].numel()
        sample_sizes = [other[1:].numel() for other in all_shapes if len(other) > 2 and other[0] == shape[0]]
        for stride in sorted({shape[2:].numel(), *sample_sizes} - {right}):
            text = f"has a batch stride of {stride:,}, and not {right:,}"
            yield "layout", text, partial(_with_stride, dim=0, stride=stride)
    if shape[1] > 1:
        text = "has no offset along dimension 1, so the first index serves all"
        yield "indexing", text, partial(_with_stride, dim=1, stride=0)


def _misreadings(node: Node, operand: Operand) -> Rewrites:
    """Yields the ways to read an operand in another layout, or at another index."""
    rank = len(operand.shape)
    if rank >= 2:
        yield "layout", "is read transposed", partial(_read_transposed, -1, -2)
    if rank > 2:
        yield "layout", "is read as channels-last", read_channels_last
        yield "layout", "is read with its first two dimensions swapped", partial(_read_transposed, 0, 1)
    if rank >= 2:
        yield from _wrong_strides(node, operand)
    for step in (1, -1):
        yield "indexing", f"is read at an index that is off by {step:+}", partial(_shifted, step)


def _mixes_elements(node: Node) -> bool:
    """True if a result depends on elements in other places. Otherwise a wrong index in and out would cancel."""
    origins = {id(operand.origin) for operand in node.operands.values() if operand.live}
    mixing = node.name in FACTORS or node.name.endswith("norm") or {"dim", "kernel_size"} & node.args.keys()
    return bool(mixing or len(origins) > 1)


def _read_contiguously(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, _contiguous_strides(x.shape))


def operands(node: Node) -> Iterator[Hypothesis]:
    """Yields the ways to misread each of an operator's operands."""
    if node.inner or (node.is_view and node.name != "clone"):
        return
    keys = FACTORS.get(node.name, node.operands)
    for key, place in zip(keys, ("first", "second", "third"), strict=False):
        operand = node.args[key]
        what = f"the {place} operand" if len(keys) > 1 else "the operand"
        is_plain_weight = operand.transposed and not operand.live  # as a Linear layer passes it
        if not (operand.contiguous or is_plain_weight):
            text = f"{what} of {{}} is a strided view, and is read as if it were contiguous"
            yield node.mistake("layout", text, partial(on_argument, key, _read_contiguously))
        if operand.live and _mixes_elements(node):
            for kind, text, rewrite in _misreadings(node, operand):
                yield node.mistake(kind, f"{what} of {{}} {text}", partial(on_argument, key, rewrite))


def _written_channels_last(y: Tensor) -> Tensor:
    return y.movedim(1, -1).reshape(y.shape)


def _all_channels_last(call: Call) -> Tensor:
    return _written_channels_last(leaves(call(read_channels_last(call.first)))[0])


def _all_transposed(call: Call) -> Tensor:
    y = leaves(call(_read_transposed(0, 1, call.first)))[0]
    return y.transpose(0, 1).reshape(y.shape)


def results(node: Node) -> Iterator[Hypothesis]:
    """Yields the ways to write an operator's result in another layout."""
    if node.inner or node.is_view or not (node.live and _mixes_elements(node)) or len(node.shape) < 2:
        return
    rewrites: dict[str, Rewrite] = {"transposed": lambda y: y.mT.reshape(y.shape)}
    if len(node.shape) > 2:
        rewrites["as channels-last"] = _written_channels_last
        rewrites["with its first two dimensions swapped"] = lambda y: y.transpose(0, 1).reshape(y.shape)
    for text, rewrite in rewrites.items():
        yield node.mistake("layout", f"the result of {{}} is written {text}", partial(on_result, rewrite))
    if len(node.shape) > 2 and node.name != "cat":
        yield node.mistake("layout", "{} treats both its operand and its result as channels-last", _all_channels_last)
    if node.name != "cat" and node.name not in FACTORS:
        text = "{} treats both its operand and its result as if their first two dimensions were swapped"
        yield node.mistake("layout", text, _all_transposed)


def _one_after_another(call: Call) -> Any:
    """Makes a cat or a split whose parts each take up one piece of the memory."""
    if "tensors" in call.args:
        return torch.cat([part.flatten() for part in call.first]).view(call().shape)
    pieces = call.first.flatten().split([part.numel() for part in call()])
    return [piece.view(part.shape) for piece, part in zip(pieces, call(), strict=True)]


def _interleaved(size: int, call: Call) -> Any:
    """Makes a cat or a split whose parts, which are of one length, take turns with `size` elements each."""
    dim = call.args["dim"] % leaves(call.first)[0].dim()
    if "tensors" in call.args:
        return torch.stack([part.unflatten(dim, (-1, size)) for part in call.first], dim + 1).flatten(dim, dim + 2)
    runs = call.first.unflatten(dim, (-1, len(call()), size))
    return [part.flatten(dim, dim + 1) for part in runs.unbind(dim + 1)]


def parts(node: Node) -> Iterator[Hypothesis]:
    """Yields other ways in which the parts of a cat or a split may lie in memory."""
    if not node.live or (node.name != "cat" and "split_size" not in node.args):
        return
    text = "{} has its parts one after another in memory, as if it worked along the first dimension"
    yield node.mistake("layout", text, _one_after_another)
    length = node.args.get("split_size", 1)
    head_sizes = {length // heads for heads in range(2, MOST_HEADS + 1) if length % heads == 0}
    for size in sorted({1, *head_sizes}):
        yield node.mistake("layout", f"{{}} has its parts interleaved, in runs of {size}", partial(_interleaved, size))


def _regrouped(fine: Sequence[int], coarse: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Finds each range of dimensions in `fine` that is one dimension in `coarse`, and yields its first and last."""
    edges = {math.prod(coarse[:dim]) for dim in range(len(coarse) + 1)}
    cuts = [dim for dim in range(len(fine) + 1) if math.prod(fine[:dim]) in edges]
    return ((first, end - 1) for first, end in itertools.pairwise(cuts) if end - first > 1)


def _merged(source: int, destination: int, call: Call) -> Tensor:
    return call.first.movedim(source, destination).reshape(call().shape)


def _divided(source: int, destination: int, call: Call) -> Tensor:
    return call.first.reshape(call().movedim(source, destination).shape).movedim(destination, source)


def transposes(node: Node) -> Iterator[Hypothesis]:
    """Yields a transpose that changes only the shape, and moves no element."""
    if node.live and node.name in ("transpose", "permute", "t"):
        text = "{} is left out, and the memory is read in its old order"
        yield node.mistake("layout", text, lambda call: call.first.reshape(node.shape))


def _other_index_orders(first: int, last: int) -> dict[tuple[int, int], str]:
    """The wrong orders of a range of dimensions, each as the one that is moved and where it goes."""
    orders = {(first, last): "first index running fastest"}
    if last - first == 1:  # two dimensions have only one other order
        return orders
    return {(last, first): "last index running slowest"} | orders


def _merges(node: Node) -> Iterator[Hypothesis]:
    old = node.first.shape
    for first, last in _regrouped(old, node.shape):
        sizes = " x ".join(map(str, old[first : last + 1]))
        for move, how in _other_index_orders(first, last).items():
            text = f"{{}} merges {sizes} with the {how}"
            if move == (1, len(old) - 1):
                text = "{} takes its elements in channels-last order"
            yield node.mistake("layout", text, partial(_merged, *move))


def _splits(node: Node) -> Iterator[Hypothesis]:
    new = node.shape
    for first, last in _regrouped(new, node.first.shape):
        sizes = " x ".join(map(str, new[first : last + 1]))
        for move, how in _other_index_orders(first, last).items():
            text = f"{{}} splits a dimension into {sizes} with the {how}"
            yield node.mistake("layout", text, partial(_divided, *move))
        if last == first + 1 and new[first] != new[last]:
            swapped = [*new[:first], new[last], new[first], *new[last + 1 :]]
            text = f"{{}} splits a dimension into {new[last]} x {new[first]}, and not {sizes}"
            yield node.mistake("layout", text, given(size=swapped))


def views(node: Node) -> Iterator[Hypothesis]:
    """Yields other orders for the dimensions that a view merges or splits."""
    if not node.live or node.name not in ("view", "unsafe_view") or node.inner or node.step in ("linear", "matmul"):
        return
    yield from _merges(node)
    yield from _splits(node)


def _off_by(step: int, call: Call) -> Tensor:
    return call(call.first.roll(-step, call.args["dim"]))


def indices(node: Node) -> Iterator[Hypothesis]:
    """Yields wrong indices for an operator that picks elements."""
    is_plain_select = node.name == "select" and node.groups == (node.step,)  # and no part of another call
    if not node.live or not (is_plain_select or node.name in ("gather", "index_select")):
        return
    for step in (1, -1):
        yield node.mistake("indexing", f"the index of {{}} is off by {step:+}", partial(_off_by, step))
    if is_plain_select:
        text = "{} takes the mean along its dimension, and not one index"
        yield node.mistake("indexing", text, lambda call: call.first.mean(call.args["dim"]))


def _misindexed(node: Node, keys: Sequence[str], dim: int, call: Call) -> Any:
    """Makes the call with those arguments indexed by another dimension of the result."""
    values = [along(dim, node.shape, call.args[key]) for key in keys]
    if node.name.endswith("norm"):
        weight, bias = values
        return call(weight=None, bias=None)[0] * weight + bias
    if node.name in BIASES:
        unbiased, _ = without_bias(call)
        return unbiased() + values[0]
    return call(**{keys[0]: values[0]})


def _broadcast_arguments(node: Node) -> list[list[str]]:
    """Lists the arguments that an operator may broadcast. Those that share one index come together."""
    if node.name.endswith("norm"):
        return [["weight", "bias"]]
    if node.name in BIASES:
        return [[BIASES[node.name]]]
    return [[key] for key in node.operands] if node.name in BINARY else []


def broadcasts(node: Node) -> Iterator[Hypothesis]:
    """Yields a bias, a gain or any other broadcast operand that is indexed by another dimension."""
    if not node.live or len(node.shape) < 2:
        return
    for keys in _broadcast_arguments(node):
        if not set(keys) <= node.operands.keys():
            continue
        operand = node.args[keys[0]]
        if not 1 < operand.shape.numel() < node.shape.numel():
            continue
        names = [node.args[key].origin for key in keys]
        has_names = not node.inner and not operand.live and all(isinstance(name, str) for name in names)
        what = " and ".join(names) if has_names else "its broadcast operand"
        for dim in (FLAT_INDEX, *range(len(node.shape))):
            text = f"{{}} indexes {what} by {index_in_words(dim)}"
            yield node.mistake("indexing", text, partial(_misindexed, node, keys, dim))
