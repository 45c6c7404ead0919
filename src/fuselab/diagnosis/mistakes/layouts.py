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
from fuselab.diagnosis.mistakes.changes import (
    BIASES,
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
from fuselab.diagnosis.outline import Node, Operand, is_transposed
from fuselab.pytorch.tensors import leaves

Rewrites = Iterator[tuple[Kind, str, Rewrite]]
BINARY = ("add", "sub", "mul", "div")
MOST_HEADS = 32  # of a query, key and value that are packed head by head


def _read_transposed(one: int, other: int, x: Tensor) -> Tensor:
    return x.reshape(x.transpose(one, other).shape).transpose(one, other)


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _with_stride(dim: int, stride: int, x: Tensor) -> Tensor:
    strides = _contiguous_strides(x.shape)
    strides[dim] = stride
    return strided(x.shape, strides, x)


def _shifted(step: int, x: Tensor) -> Tensor:
    return pad(x, (-step, step))


def _with_row_stride(stride: int, x: Tensor) -> Tensor:
    return _with_stride(-2, stride, x.mT).mT if is_transposed(x) else _with_stride(-2, stride, x)


def _strides(node: Node, operand: Operand) -> Rewrites:
    """Another size of the setup stands in for the right one."""
    shape, is_product = operand.shape, node.name in FACTORS and node.name != "convolution"
    shapes = [node.shape, *(other.shape for other in node.operands.values())]
    right = shape[-1 - operand.transposed]
    for width in sorted({size for other in (shapes if is_product else [shape]) for size in other[-2:]} - {right, 1}):
        yield "layout", f"has a row stride of {width:,}, and not {right:,}", partial(_with_row_stride, width)
    if len(shape) > 2 and shape[0] > 1:
        yield "indexing", "has no batch offset, so the first sample serves all", partial(_with_stride, 0, 0)
        right, batched = shape[1:].numel(), [other for other in shapes if other[:1] == shape[:1] and other[2:]]
        for stride in sorted({shape[2:].numel(), *(other[1:].numel() for other in batched)} - {right}):
            yield "layout", f"has a batch stride of {stride:,}, and not {right:,}", partial(_with_stride, 0, stride)
    if len(shape) > 2 and shape[1] > 1:
        yield "indexing", "has no offset along dimension 1, so the first index serves all", partial(_with_stride, 1, 0)


def _of_an_operand(node: Node, operand: Operand) -> Rewrites:
    rank = len(operand.shape)
    if rank >= 2:
        yield "layout", "is read transposed", partial(_read_transposed, -1, -2)
    if rank > 2:
        yield "layout", "is read as channels-last", read_channels_last
        yield "layout", "is read with its first two dimensions swapped", partial(_read_transposed, 0, 1)
    if rank >= 2:
        yield from _strides(node, operand)
    for step in (1, -1):
        yield "indexing", f"is read at an index that is off by {step:+}", partial(_shifted, step)


def _mixes_elements(node: Node) -> bool:
    """In a step that does not, a wrong index on the way in is undone by the same one on the way out."""
    live = [operand for operand in node.operands.values() if operand.age is not None]
    mixing = node.name in FACTORS or node.name.endswith("norm") or {"dim", "kernel_size"} & node.args.keys()
    return bool(mixing or len({id(operand.origin) for operand in live}) > 1)


def operands(node: Node) -> Iterator[Hypothesis]:
    if node.inner or (node.is_view and node.name != "clone"):
        return
    keys = FACTORS.get(node.name, node.operands)
    for key, place in zip(keys, ("first", "second", "third"), strict=False):
        operand, what = node.args[key], f"the {place} operand" if len(keys) > 1 else "the operand"
        if not operand.contiguous and (operand.age is not None or not operand.transposed):  # or it is a plain weight
            text = f"{what} of {{}} is a strided view, and is read as if it were contiguous"
            raw = partial(on_argument, key, lambda x: x.as_strided(x.shape, _contiguous_strides(x.shape)))
            yield node.mistake("layout", text, raw)
        for kind, text, rewrite in (
            _of_an_operand(node, operand) if operand.age is not None and _mixes_elements(node) else ()
        ):
            yield node.mistake(kind, f"{what} of {{}} {text}", partial(on_argument, key, rewrite))


def results(node: Node) -> Iterator[Hypothesis]:
    if node.inner or node.is_view or not (node.live and _mixes_elements(node)) or len(node.shape) < 2:
        return
    rewrites: dict[str, Rewrite] = {"transposed": lambda y: y.mT.reshape(y.shape)}
    if len(node.shape) > 2:
        rewrites["as channels-last"] = lambda y: y.movedim(1, -1).reshape(y.shape)
        rewrites["with its first two dimensions swapped"] = lambda y: y.transpose(0, 1).reshape(y.shape)
    for text, rewrite in rewrites.items():
        yield node.mistake("layout", f"the result of {{}} is written {text}", partial(on_result, rewrite))
    if len(node.shape) > 2 and node.name != "cat":
        text = "{} treats both its operand and its result as channels-last"
        last = rewrites["as channels-last"]
        yield node.mistake("layout", text, lambda call: last(leaves(call(read_channels_last(call.first)))[0]))


def _one_after_another(call: Call) -> Any:
    """Of a cat or a split."""
    if "tensors" in call.args:
        return torch.cat([part.flatten() for part in call.first]).view(call().shape)
    pieces = call.first.flatten().split([part.numel() for part in call()])
    return [piece.view(part.shape) for piece, part in zip(pieces, call(), strict=True)]


def _interleaved(size: int, call: Call) -> Any:
    """The parts, which are of one length, take turns with runs of `size`."""
    dim = call.args["dim"] % leaves(call.first)[0].dim()
    if "tensors" in call.args:
        return torch.stack([part.unflatten(dim, (-1, size)) for part in call.first], dim + 1).flatten(dim, dim + 2)
    runs = call.first.unflatten(dim, (-1, len(call()), size))
    return [part.flatten(dim, dim + 1) for part in runs.unbind(dim + 1)]


def parts(node: Node) -> Iterator[Hypothesis]:
    if not node.live or (node.name != "cat" and "split_size" not in node.args):
        return
    text = "{} has its parts one after another in memory, as if it worked along the first dimension"
    yield node.mistake("layout", text, _one_after_another)
    length = node.args.get("split_size", 1)
    for size in sorted({1, *(length // heads for heads in range(2, MOST_HEADS + 1) if length % heads == 0)}):
        yield node.mistake("layout", f"{{}} has its parts interleaved, in runs of {size}", partial(_interleaved, size))


def _regrouped(fine: Sequence[int], coarse: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each first and last dimension of `fine` that are one dimension of `coarse`."""
    edges = {math.prod(coarse[:dim]) for dim in range(len(coarse) + 1)}
    cuts = [dim for dim in range(len(fine) + 1) if math.prod(fine[:dim]) in edges]
    return ((first, end - 1) for first, end in itertools.pairwise(cuts) if end - first > 1)


def _merged(source: int, destination: int, call: Call) -> Tensor:
    return call.first.movedim(source, destination).reshape(call().shape)


def _divided(source: int, destination: int, call: Call) -> Tensor:
    return call.first.reshape(call().movedim(source, destination).shape).movedim(destination, source)


def transposes(node: Node) -> Iterator[Hypothesis]:
    if node.live and node.name in ("transpose", "permute", "t"):
        text = "{} is left out, and the memory is read in its old order"
        yield node.mistake("layout", text, lambda call: call.first.reshape(node.shape))


def views(node: Node) -> Iterator[Hypothesis]:
    if not node.live or node.name not in ("view", "unsafe_view") or node.inner or node.step in ("linear", "matmul"):
        return
    old, new = node.first.shape, node.shape
    for change, fine, coarse, verb in ((_merged, old, new, "merges"), (_divided, new, old, "splits a dimension into")):
        for first, last in _regrouped(fine, coarse):
            sizes = " x ".join(map(str, fine[first : last + 1]))
            moves = {(last, first): "last index running slowest", (first, last): "first index running fastest"}
            for move, how in list(moves.items())[last - first == 1 :]:
                text = f"{{}} {verb} {sizes} with the {how}"
                if (move, change) == ((1, len(old) - 1), _merged):
                    text = "{} takes its elements in channels-last order"
                yield node.mistake("layout", text, partial(change, *move))
            if change is _divided and last == first + 1 and fine[first] != fine[last]:
                swapped = [*fine[:first], fine[last], fine[first], *fine[last + 1 :]]
                text = f"{{}} {verb} {fine[last]} x {fine[first]}, and not {sizes}"
                yield node.mistake("layout", text, given(size=swapped))


def indices(node: Node) -> Iterator[Hypothesis]:
    chosen = node.name == "select" and node.groups == (node.step,)
    if not node.live or not (chosen or node.name in ("gather", "index_select")):
        return
    for step in (1, -1):
        change = partial(lambda step, call: call(call.first.roll(-step, call.args["dim"])), step)
        yield node.mistake("indexing", f"the index of {{}} is off by {step:+}", change)
    if chosen:
        text = "{} takes the mean along its dimension, and not one index"
        yield node.mistake("indexing", text, lambda call: call.first.mean(call.args["dim"]))


def _misindexed(node: Node, keys: Sequence[str], dim: int, call: Call) -> Any:
    values = [along(dim, node.shape, call.args[key]) for key in keys]
    if node.name.endswith("norm"):
        return call(weight=None, bias=None)[0] * values[0] + values[1]
    return without_bias(call)[0]() + values[0] if node.name in BIASES else call(**{keys[0]: values[0]})


def broadcasts(node: Node) -> Iterator[Hypothesis]:
    keys = [
        [key] for key in ([BIASES[node.name]] if node.name in BIASES else node.operands if node.name in BINARY else ())
    ]
    for some in [["weight", "bias"]] if node.name.endswith("norm") else keys:
        if not (node.live and len(node.shape) > 1 and set(some) <= node.operands.keys()):
            continue
        operand = node.args[some[0]]
        if not 1 < operand.shape.numel() < node.shape.numel():
            continue
        names = [node.args[key].origin for key in some]
        named = not node.inner and operand.age is None and all(isinstance(name, str) for name in names)
        what = " and ".join(names) if named else "its broadcast operand"
        for dim in range(-1, len(node.shape)):
            text = f"{{}} indexes {what} by {index_in_words(dim)}"
            yield node.mistake("indexing", text, partial(_misindexed, node, some, dim))
