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
from fuselab.compiler.program import Statistic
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
    node: Node  # the one to replace
    kind: str  # a key of NEEDS
    segment: int  # features; 0 is a reduction over the batch
    correction: float = 0  # of a variance
    shift: Node | None = None  # of sum(exp(y - shift))


def _arguments(node: Node) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in private.schema_of(node.target).arguments}
    return defaults | private.arguments_by_name(node.target, node.args, node.kwargs)


def _segment(node: Node, out: int) -> int | None:
    """The length of the runs of features that it reduces; 0 if it reduces the batch."""
    shape, given = value_of(node.args[0]).shape, _arguments(node)  # type: ignore[arg-type]
    if operator_of(node) in POOLS:
        window, strides = list(given["kernel_size"]), list(given["stride"] or given["kernel_size"])
        settings = ((given[name], wanted) for name, wanted in POOLS[operator_of(node)][1].items())
        plain = all(
            set(got) <= {wanted} if isinstance(got, list | tuple) else got == wanted for got, wanted in settings
        )
        tiles = window == strides and window[:-1] == [1] and isinstance(shape[-1], int) and shape[-1] % window[-1] == 0
        return window[-1] if plain and tiles and out % window[-1] == 0 else None
    listed = [given["dim"]] if isinstance(given["dim"], int) else given["dim"] or range(len(shape))
    dims = {dim % len(shape) for dim in listed if not nodes.equal(shape[dim], 1)} if shape else set()
    length = math.prod(shape[dim] for dim in dims)
    if not isinstance(length, int) or length < 2:
        return None
    kept = [dim for dim in range(len(shape)) if dim not in dims and not nodes.equal(shape[dim], 1)]
    if all(dim < min(dims) for dim in kept):
        return length if out % length == 0 else None
    return 0 if all(dim > max(dims) for dim in kept) and nodes.equal(math.prod(shape[d] for d in kept), out) else None


def _direct(node: Node, out: int) -> list[Reduction]:
    kinds = OVER_DIMENSIONS.get(node.target) or POOLS.get(operator_of(node), ((), {}))[0]
    if not kinds or "val" not in node.meta or (segment := _segment(node, out)) is None:
        return []
    correction = _arguments(node).get("correction")
    uses = [(node, kinds[0])] if len(kinds) == 1 else [(user, kinds[user.args[1]]) for user in node.users if user.users]  # type: ignore[index]
    found = [Reduction(use, kind or "", segment, 1 if correction is None else correction) for use, kind in uses]
    fits = all(
        r.kind in (NEEDS if segment else ("var", "mean")) and value_of(r.node).dtype == torch.float32 for r in found
    )
    return found if fits and all(nodes.sizes_for_reshape(value_of(r.node)) is not None for r in found) else []


def _is_maximum_of(shift: Node, source: Node) -> bool:
    """Whether it is a maximum of the source. logsumexp puts a `where` after that, to replace an infinite one by 0."""
    if operator_of(shift) in ("amax", "max"):
        return shift.args[0] is source
    passes_it_on = nodes.is_reshape(shift) or shift.target is operator.getitem or operator_of(shift) == "where"
    return passes_it_on and any(_is_maximum_of(given, source) for given in shift.all_input_nodes)


def _sums_of_exponentials(source: Node, out: int) -> Iterator[Reduction]:
    """Yields each sum(exp(y - shift)), as softmax and logsumexp are decomposed.

    The shift must be the maximum. For another one that is infinite, a chunk's statistics cannot tell Inf from NaN.
    """
    for less in source.users:
        if (
            less.target is aten.sub.Tensor
            and less.args[0] is source
            and not less.kwargs
            and nodes.is_tensor(less.args[1])
            and _is_maximum_of(less.args[1], source)  # type: ignore[arg-type]
        ):
            shift: Any = less.args[1]
            sums = (user for power in less.users if power.target is aten.exp.default for user in power.users)
            for found in (found for user in sums for found in _direct(user, out) if found.kind == "sum"):
                one_a_segment = nodes.same_shape(value_of(shift).shape, (*value_of(source).shape[:-1], 1))
                if one_a_segment and nodes.equal(value_of(source).shape[-1], found.segment):
                    yield Reduction(found.node, "sum_exp", found.segment, shift=shift)


def _reductions_of(source: Node, out: int) -> Iterator[Reduction]:
    yield from _sums_of_exponentials(source, out)
    for user in source.users:
        if user.args and user.args[0] is source:
            yield from _reductions_of(user, out) if nodes.is_reshape(user) else _direct(user, out)


@dataclass(frozen=True)
class Gathering:
    """The reductions that one set of statistics serves."""

    reductions: tuple[Reduction, ...] = ()
    chunk: int = 0

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        if self.reductions and not self.chunk:
            return ("kBatchMoments",)
        needed = {statistic for reduction in self.reductions for statistic in NEEDS[reduction.kind]}
        return tuple(statistic for statistic in get_args(Statistic) if statistic in needed)


def find(aliases: list[Node], out: Any, may_join: Callable[[Node], bool]) -> Gathering:
    """Returns the reductions of the result, which `aliases` all hold. The first decides between rows and batch."""
    found = [r for alias in aliases for r in _reductions_of(alias, out)] if isinstance(out, int) else []
    by_node = {reduction.node: reduction for reduction in found if may_join(reduction.node)}
    found = [by_node[node] for node in sorted(by_node)]
    if found and not found[0].segment:
        return Gathering(tuple(reduction for reduction in found if not reduction.segment))
    # Only a row's last chunk may be short, so a chunk must divide any segment that is less than the row.
    found = [r for r in found if r.segment and (r.segment == out or r.segment % 2 == 0)]
    chunk = math.gcd(WIDEST_CHUNK, *(reduction.segment for reduction in found if reduction.segment < out))
    return Gathering(tuple(found), chunk) if found else Gathering()


def _over_a_segment(call: Callable[..., Node], reduction: Reduction, chunk: int, partials: Mapping[str, Node]) -> Node:
    length, chunks = reduction.segment, -(-reduction.segment // chunk)
    own = {name: call(aten.reshape.default, partials[name], [-1, chunks]) for name in NEEDS[reduction.kind]}

    def total(terms: Node) -> Node:
        return call(aten.sum.dim_IntList, terms, [1], True)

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
    m2, whole = total(own["kM2"]), length // chunk
    for first, end, count in ((0, whole, chunk), (whole, chunks, length % chunk)):
        if first < end:
            means = call(aten.div.Tensor, call(aten.slice.Tensor, own["kSum"], 1, first, end), count)
            apart = call(aten.sub.Tensor, means, mean)
            m2 = call(aten.add.Tensor, m2, call(aten.mul.Tensor, total(call(aten.mul.Tensor, apart, apart)), count))
    return call(aten.div.Tensor, m2, max(0, length - reduction.correction))


def replace(gathering: Gathering, arrays: list[Node], batch: int) -> None:
    """`arrays` hold the gathering's statistics."""
    for reduction in gathering.reductions:
        call = partial(nodes.insert, reduction.node, like=reduction.node)
        if reduction.segment:
            partials: dict[str, Node] = dict(zip(gathering.statistics, arrays, strict=True))
            merged = _over_a_segment(call, reduction, gathering.chunk, partials)
        elif reduction.kind == "mean":
            merged = arrays[0]
        else:
            merged = call(aten.div.Tensor, arrays[1], max(0, batch - reduction.correction))
        shaped = call(aten.reshape.default, merged, nodes.sizes_for_reshape(value_of(reduction.node)))
        reduction.node.replace_all_uses_with(shaped)
