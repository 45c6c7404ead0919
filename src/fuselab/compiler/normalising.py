"""Finds the second half of an epilogue: the steps that follow its statistics over the batch, as in BatchNorm.

It is taken whole or not at all. Nothing outside it may then read the statistics or the first half's result, so that y
is the only matrix that is stored. The running statistics and the counter of batches are updated in place, since a
kernel of Inductor's for each would take as long as a small product does.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.fx import Node

from fuselab.compiler import nodes, operators
from fuselab.compiler.nodes import equal, is_tensor, value_of
from fuselab.compiler.program import MOMENTS, Extent, Normalisation, Program, Z
from fuselab.compiler.reductions import PartialReduction, Reduction
from fuselab.compiler.region import Region, Unsupported

aten = torch.ops.aten
MEAN, M2 = MOMENTS


def _followers(start: Iterable[Node], follows: Callable[[Node], bool]) -> set[Node]:
    """Returns those nodes and all that read them, directly or not, by way of nodes that it `follows`."""
    found = set(start)
    pending = list(found)
    while pending:
        new = {user for user in pending.pop().users if user not in found and follows(user)}
        found |= new
        pending += new
    return found


def _have_no_effect(graph_nodes: Iterable[Node]) -> bool:
    """True if none of them is the graph's output or changes anything. Inputs do not count."""
    return not any(node.op != "placeholder" and node.is_impure() for node in graph_nodes)


def _writes_back(node: Node, dtype: torch.dtype) -> bool:
    """True if the node copies a value into a dense input of the graph, as a changed buffer is written at its end."""
    if node.target is not aten.copy_.default or node.users or not all(map(is_tensor, node.args[:2])):
        return False
    buffer, new = node.all_input_nodes[0], node.all_input_nodes[-1]
    old_value, new_value = value_of(buffer), value_of(new)
    is_alike = nodes.same_shape(old_value.shape, new_value.shape) and old_value.dtype == new_value.dtype == dtype
    return buffer.op == "placeholder" and is_alike and nodes.is_contiguous(old_value)


def _counts(write: Node) -> bool:
    """True if the node writes back a counter that has grown by one, and which nothing else reads."""
    if not _writes_back(write, torch.int64):
        return False
    counter, grown = write.all_input_nodes[0], write.all_input_nodes[-1]
    adds_one = grown.target is aten.add.Tensor and grown.args == (counter, 1) and not grown.kwargs
    return adds_one and value_of(counter).dim() == 0 and len(counter.users) == 2 and len(grown.users) == 1


class NormalisedRegion(Region):
    """The region that follows a first one's result and its statistics over the batch.

    A step on the statistics alone has a value for each feature, so it joins as any such operand does.
    """

    def __init__(self, first: Region, reductions: Iterable[Reduction]) -> None:
        super().__init__(first.product, first.scopes, first.ties)
        self._reductions = {reduction.node: reduction for reduction in reductions}
        self._aliases = first.used_outside()
        self._first = first
        self.names = dict.fromkeys(self._aliases, Z)
        self.sizes = {node: first.sizes[node] for node in self._aliases}
        # The two halves are one struct, so they share its limits and its numbering.
        self.values = list(first.values)
        self.tensors = dict(first.tensors)
        self.steps = dict(first.steps)
        # A node such as var_mean gives several reductions, and is none itself.
        sources = {given for node in self._reductions for given in node.all_input_nodes}
        self._gathered = {*self._reductions, *(node for node in sources if not is_tensor(node))}

        of_features = _followers(self._reductions, lambda node: is_tensor(node) and not self._is_matrix(node))
        self.writes = sorted(node for node in of_features if _writes_back(node, torch.float32))
        self._updated = [write.all_input_nodes[0] for write in self.writes]

    def _is_matrix(self, node: Node) -> bool:
        return not equal(value_of(node).numel(), self.out)

    def _is_outside(self, node: Node) -> bool:
        return node not in self.names and node not in self._gathered and node not in self._first.names

    def _next_users(self) -> list[Node]:
        return [user for node in self.names for user in node.users if self._is_outside(user)]

    def members(self) -> list[Node]:
        return [node for node in self.names if node not in self._aliases]

    def used_outside(self) -> list[Node]:
        return [node for node in self.names if any(map(self._is_outside, node.users))]

    def _is_worth_storing(self) -> bool:
        """True if it leaves one matrix, which Inductor would store too. Any other it can normalise as it reads it."""
        live = self.used_outside()
        names = {self.names[node] for node in live}
        are_floats = all(value_of(node).dtype == self.dtype for node in live)
        return len(names) == 1 and Z not in names and are_floats and any(map(nodes.is_stored_anyway, live))

    def _literal(self, number: bool | int | float, extent: Extent) -> str:
        """Names BatchNorm's factor for the unbiased variance, which would put the batch's size into the source."""
        if extent == "feature" and number == self.batch / (self.batch - 1):
            return "unbiasing"
        return super()._literal(number, extent)

    def _recomputed(self, node: Node, extent: Extent, depth: int) -> str:
        if extent == "feature" and node in self._updated:
            return self._add("buffer", node, extent, f"buffer({self._updated.index(node)}, feature)")
        if extent != "feature" or node not in self._reductions:
            return super()._recomputed(node, extent, depth)
        reduction = self._reductions[node]
        if reduction.kind == "mean":
            return self._add("mean", node, extent, MEAN, [MEAN])
        divisor = f"fmaxf(0.f, rows - {operators.literal(reduction.correction)})" if reduction.correction else "rows"
        return self._add("variance", node, extent, f"math::divide({M2}, {divisor})", [M2])

    def normalisation(self) -> Normalisation:
        """Grows the region, and writes it with the updates of its buffers. Raises Unsupported unless that is all."""
        self.grow()
        if not (self.members() and self._is_worth_storing()):
            raise Unsupported
        result = self.names[self.used_outside()[0]]
        updates = tuple(self._operand(write.all_input_nodes[-1], "feature", depth=0) for write in self.writes)
        everything = Program(tuple(self.values))
        values = everything.needed_for({result, *updates})
        for_y = Program(everything.needed_for({result}))
        # A GEMM would wait for long steps. In a pass of Inductor's they hide behind the memory's traffic.
        if not (for_y.is_short and any(value.extent == "feature" for value in for_y.values)):
            raise Unsupported
        self._require_to_be_alone({self.tensors[value.name] for value in Program(values).operands})
        return Normalisation(values, result, updates)

    def _require_to_be_alone(self, operands: set[Node]) -> None:
        """Raises Unsupported if anything else needs the statistics or a buffer, or if an operand comes too late."""
        ends = {*self.members(), *self.writes}
        from_statistics = _followers(self._reductions, lambda node: node not in ends)
        # Some blocks would read a buffer after another has written it, so only its update may.
        from_buffers = _followers(self._updated, lambda node: node not in self.writes)
        replaced = from_statistics | from_buffers
        if not _have_no_effect(replaced) or replaced & operands or len(set(self._updated)) < len(self._updated):
            raise Unsupported
        if any(operand > max(self.members()) for operand in operands):
            raise Unsupported

    def counter(self) -> Node | None:
        """Finds the write of a counter of batches to take along. Nothing reads one, so any layer's will do."""
        for write in self.product.graph.find_nodes(op="call_function", target=aten.copy_.default):
            is_near = _counts(write) and value_of(write).device == value_of(self.product).device
            if is_near and self.scopes.are_shared(write.all_input_nodes[-1], self.product):
                return write
        return None


class SecondHalf(NamedTuple):
    """A normalisation, with the nodes whose place it takes."""

    normalisation: Normalisation
    region: NormalisedRegion
    writes: list[Node]  # the copy into each of its buffers


def find(first: Region, partial_reduction: PartialReduction) -> SecondHalf | None:
    """Finds the second half of an fp32 epilogue that gathers statistics over the batch, if it can have one."""
    if partial_reduction.statistics != ("kBatchMoments",) or first.dtype != torch.float32 or first.program().saved:
        return None
    region = NormalisedRegion(first, partial_reduction.reductions)
    try:
        normalisation = region.normalisation()
    except Unsupported:
        return None
    if region.writes and (counter := region.counter()):
        return SecondHalf(normalisation._replace(counts=True), region, [*region.writes, counter])
    return SecondHalf(normalisation, region, region.writes)
