"""Finds the reductions of an epilogue's result, and rewrites each to read the partial statistics in its place.

A row is cut into segments: one for a softmax or a LayerNorm, a group for GroupNorm, a window for pooling. A segment
is cut into chunks, and the epilogue leaves one value for each chunk. Merging those is Inductor's.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch.fx import Node

from fuselab.compiler import nodes
from fuselab.compiler.nodes import operator_of, value_of
from fuselab.compiler.program import HALF_TYPES, Statistic
from fuselab.pytorch import private

aten = torch.ops.aten
WIDEST_CHUNK = 16  # kWidestChunk of kernels/problem.h
Kinds = tuple[str | None, ...]
NEEDS: dict[str, tuple[Statistic, ...]] = {
    "sum": ("kSum",),
    "mean": ("kSum",),
    "var": ("kSum", "kM2"),
    "amax": ("kMax",),
    "amin": ("kMin",),
    "sum_exp": ("kMax", "kExponentials"),
}
OVER_DIMENSIONS: dict[Any, Kinds] = {  # what each gives; None is an index, which we do not have
    aten.sum.dim_IntList: ("sum",),
    aten.mean.dim: ("mean",),
    aten.amax.default: ("amax",),
    aten.amin.default: ("amin",),
    aten.max.dim: ("amax", None),
    aten.min.dim: ("amin", None),
    aten.var.correction: ("var",),
    aten.var_mean.correction: ("var", "mean"),
}
POOLS: dict[str, tuple[Kinds, dict[str, int | None]]] = {  # with the arguments that must be absent, zero or one
    "avg_pool2d": (("mean",), {"padding": 0, "divisor_override": None}),
    "max_pool2d_with_indices": (("amax", None), {"padding": 0, "dilation": 1}),
    "_low_memory_max_pool_with_offsets": (("amax", None), {"padding": 0, "dilation": 1}),
}


@dataclass(frozen=True)
class Reduction:
    """One of the model's reductions of an epilogue's result."""

    node: Node  # the one to replace
    kind: str  # a key of NEEDS
    segment: int  # features; 0 is a reduction over the batch
    correction: float = 0  # of a variance
    shift: Node | None = None  # of sum(exp(y - shift))


def _arguments(node: Node) -> dict[str, Any]:
    """Returns all the node's arguments by name, with their defaults."""
    defaults = {argument.name: argument.default_value for argument in private.schema_of(node.target).arguments}
    return defaults | private.arguments_by_name(node.target, node.args, node.kwargs)


def _pooled_segment(node: Node, shape: torch.Size, out: int) -> int | None:
    """Returns the length of a pooling's window, if the windows cut each row into equal parts."""
    given = _arguments(node)
    _, required = POOLS[operator_of(node)]
    for name, wanted in required.items():
        settings = given[name] if isinstance(given[name], list | tuple) else [given[name]]
        if any(setting != wanted for setting in settings):
            return None
    window = list(given["kernel_size"])
    strides = list(given["stride"] or window)
    if window != strides or window[:-1] != [1] or not isinstance(shape[-1], int):
        return None
    length = window[-1]
    return length if shape[-1] % length == 0 and out % length == 0 else None


def _segment(node: Node, out: int) -> int | None:
    """Returns how many consecutive features the node reduces, 0 if it reduces the batch, and otherwise None."""
    shape = value_of(node.args[0]).shape  # type: ignore[arg-type]
    if operator_of(node) in POOLS:
        return _pooled_segment(node, shape, out)
    given = _arguments(node)["dim"]
    listed = [given] if isinstance(given, int) else given or range(len(shape))
    dims = {dim % len(shape) for dim in listed if not nodes.equal(shape[dim], 1)} if shape else set()
    length = math.prod(shape[dim] for dim in dims)
    if not isinstance(length, int) or length < 2:
        return None
    kept = [dim for dim in range(len(shape)) if dim not in dims and not nodes.equal(shape[dim], 1)]
    if all(dim < min(dims) for dim in kept):
        return length if out % length == 0 else None
    if all(dim > max(dims) for dim in kept) and nodes.equal(math.prod(shape[dim] for dim in kept), out):
        return 0
    return None


def _kinds_of(node: Node) -> Kinds:
    """Returns the kind of reduction that each of the node's results is. It is empty for any other operator."""
    if operator_of(node) in POOLS:
        return POOLS[operator_of(node)][0]
    return OVER_DIMENSIONS.get(node.target, ())


def _can_be_merged(reduction: Reduction) -> bool:
    """True if an epilogue has statistics for the reduction, and their merged values can take its place."""
    known_kinds = NEEDS if reduction.segment else ("var", "mean")
    if reduction.kind not in known_kinds:
        return False
    result = value_of(reduction.node)
    return nodes.TYPES.get(result.dtype) in ("float", *HALF_TYPES) and nodes.sizes_for_reshape(result) is not None


def _direct(node: Node, out: int) -> list[Reduction]:
    """Returns a reduction for each result of the node that is used, or none unless all of them can be merged."""
    kinds = _kinds_of(node)
    if not kinds or "val" not in node.meta or node.kwargs.get("dtype") not in (None, torch.float32):
        return []
    segment = _segment(node, out)
    if segment is None:
        return []
    correction = _arguments(node).get("correction")
    if correction is None:
        correction = 1
    uses = [(node, kinds[0])]
    if len(kinds) > 1:  # each result is then read through a `getitem`
        uses = [(user, kinds[user.args[1]]) for user in node.users if user.users]  # type: ignore[index]
    found = [Reduction(use, kind or "", segment, correction) for use, kind in uses]
    return found if all(map(_can_be_merged, found)) else []


def _is_maximum_of(shift: Node, source: Node) -> bool:
    """True if the shift is a maximum of the source. logsumexp adds a `where`, which replaces an infinite one by 0."""
    if operator_of(shift) in ("amax", "max"):
        return shift.args[0] is source
    passes_it_on = nodes.is_reshape(shift) or shift.target is operator.getitem or operator_of(shift) == "where"
    return passes_it_on and any(_is_maximum_of(given, source) for given in shift.all_input_nodes)


def _sums_of_exponentials(source: Node, out: int) -> Iterator[Reduction]:
    """Yields each sum(exp(y - shift)), as softmax and logsumexp are decomposed.

    The shift must be the maximum. For another one that is infinite, a chunk's statistics cannot tell Inf from NaN.
    """
    for difference in source.users:
        if difference.target is not aten.sub.Tensor or difference.args[0] is not source or difference.kwargs:
            continue
        shift: Any = difference.args[1]
        if not (nodes.is_tensor(shift) and _is_maximum_of(shift, source)):
            continue
        shape = value_of(source).shape
        if not nodes.same_shape(value_of(shift).shape, (*shape[:-1], 1)):  # one shift for each segment
            continue
        powers = [user for user in difference.users if user.target is aten.exp.default]
        for user in (user for power in powers for user in power.users):
            for found in _direct(user, out):
                if found.kind == "sum" and nodes.equal(shape[-1], found.segment):
                    yield Reduction(found.node, "sum_exp", found.segment, shift=shift)


def _reductions_of(source: Node, out: int) -> Iterator[Reduction]:
    """Yields the reductions of the source, and those of its reshapes and of its casts to float32."""
    yield from _sums_of_exponentials(source, out)
    for user in source.users:
        if not user.args or user.args[0] is not source:
            continue
        if nodes.is_reshape(user) or nodes.is_widening(user):
            yield from _reductions_of(user, out)
        else:
            yield from _direct(user, out)


@dataclass(frozen=True)
class PartialReduction:
    """The first half of some reductions, which an epilogue does by gathering one set of statistics for them all."""

    reductions: tuple[Reduction, ...] = ()
    chunk: int = 0  # features in each partial statistic of a row; 0 for statistics over the batch

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        """The statistics that the epilogue must gather."""
        if self.reductions and not self.chunk:
            return ("kBatchMoments",)
        needed = {statistic for reduction in self.reductions for statistic in NEEDS[reduction.kind]}
        return tuple(statistic for statistic in get_args(Statistic) if statistic in needed)


def find(aliases: list[Node], out: Any, may_join: Callable[[Node], bool]) -> PartialReduction:
    """Finds the reductions of the result, which `aliases` all hold. The first decides between rows and batch."""
    if not isinstance(out, int):
        return PartialReduction()
    found = [reduction for alias in aliases for reduction in _reductions_of(alias, out)]
    by_node = {reduction.node: reduction for reduction in found if may_join(reduction.node)}
    found = [by_node[node] for node in sorted(by_node)]
    if found and not found[0].segment:
        return PartialReduction(tuple(reduction for reduction in found if not reduction.segment))
    # Only a row's last chunk may be short, so a chunk must divide any segment that is less than the row.
    found = [one for one in found if one.segment and (one.segment == out or one.segment % 2 == 0)]
    chunk = math.gcd(WIDEST_CHUNK, *(reduction.segment for reduction in found if reduction.segment < out))
    return PartialReduction(tuple(found), chunk) if found else PartialReduction()


def _over_a_segment(call: Callable[..., Node], reduction: Reduction, chunk: int, partials: Mapping[str, Node]) -> Node:
    """Adds the nodes that merge the chunks' statistics into one value for each segment, and returns the last."""
    length = reduction.segment
    chunks = -(-length // chunk)
    own = {name: call(aten.reshape.default, partials[name], [-1, chunks]) for name in NEEDS[reduction.kind]}

    def total(terms: Node) -> Node:
        keepdim = True
        return call(aten.sum.dim_IntList, terms, [1], keepdim)

    match reduction.kind:
        case "amax" | "amin":
            return call(getattr(aten, reduction.kind).default, *own.values(), [1])
        case "sum":
            return total(own["kSum"])
        case "sum_exp":
            apart = call(aten.sub.Tensor, own["kMax"], call(aten.reshape.default, reduction.shift, [-1, 1]))
            return total(call(aten.mul.Tensor, own["kExponentials"], call(aten.exp.default, apart)))
    mean = call(aten.div.Tensor, total(own["kSum"]), length)
    if reduction.kind == "mean":
        return mean
    # Chan's update: the chunks' M2, and that of their means. A short last chunk is merged apart from the others.
    m2 = total(own["kM2"])
    whole = length // chunk
    for first, end, count in ((0, whole, chunk), (whole, chunks, length % chunk)):
        if first < end:
            means = call(aten.div.Tensor, call(aten.slice.Tensor, own["kSum"], 1, first, end), count)
            apart = call(aten.sub.Tensor, means, mean)
            squares = total(call(aten.mul.Tensor, apart, apart))
            m2 = call(aten.add.Tensor, m2, call(aten.mul.Tensor, squares, count))
    return call(aten.div.Tensor, m2, max(0, length - reduction.correction))


def replace(partial_reduction: PartialReduction, arrays: list[Node], batch: int) -> None:
    """Replaces each reduction with nodes that merge the statistics, which `arrays` hold."""
    for reduction in partial_reduction.reductions:
        call = partial(nodes.insert, reduction.node, like=reduction.node)
        if reduction.segment:
            partials: dict[str, Node] = dict(zip(partial_reduction.statistics, arrays, strict=True))
            merged = _over_a_segment(call, reduction, partial_reduction.chunk, partials)
        elif reduction.kind == "mean":
            merged = arrays[0]
        else:
            merged = call(aten.div.Tensor, arrays[1], max(0, batch - reduction.correction))
        result = value_of(reduction.node)
        if result.dtype != torch.float32:  # the statistics are floats, whatever y is
            merged = call(torch.ops.prims.convert_element_type.default, merged, result.dtype)
        shaped = call(aten.reshape.default, merged, nodes.sizes_for_reshape(result))
        reduction.node.replace_all_uses_with(shaped)
