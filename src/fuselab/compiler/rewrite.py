"""Replaces each matrix product of a functional ATen graph, and its epilogue, with one call."""

import operator
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuselab.compiler import constants, gates, nodes, products, reductions
from fuselab.compiler.nodes import insert, operator_of, value_of
from fuselab.compiler.program import Program, Z, decoded
from fuselab.compiler.reductions import PartialReduction
from fuselab.compiler.region import GatedRegion, Region
from fuselab.compiler.scopes import Scopes
from fuselab.compiler.ties import Ties
from fuselab.pytorch import private

aten = torch.ops.aten

# Not public; whoever rewrites a graph says how it is computed. `gemm` gives y, and `gemm.several` gives y and then the
# program's further results. They are two because Inductor's C++ wrapper cannot take a list of one tensor.
library = torch.library.Library("fuselab_traced", "DEF")
_ARGUMENTS = "str program, Tensor x, Tensor weight, Tensor? bias, Tensor[] operands"
library.define(f"gemm({_ARGUMENTS}) -> Tensor")
library.define(f"gemm.several({_ARGUMENTS}) -> Tensor[]")
library.define("bmm(Tensor left, Tensor right) -> Tensor")
GEMM = torch.ops.fuselab_traced.gemm
BMM = torch.ops.fuselab_traced.bmm.default


@torch.library.register_fake(BMM, lib=library)
def _fake_stack(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2])


@torch.library.register_fake(GEMM.default, lib=library)
def _fake_y(program: str, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] // decoded(program).sides)


@torch.library.register_fake(GEMM.several, lib=library)
def _fake_results(program: str, x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    y = _fake_y(program, x, weight)
    further = decoded(program).further_results(*y.shape)
    return [y, *(x.new_empty(shape, dtype=nodes.DTYPES[kind]) for shape, kind in further)]


class Fusion(NamedTuple):
    """A product with its epilogue, as one call in the graph."""

    call: Node
    outputs: list[Node]  # y, and then the program's further results
    program: Program
    inside: list[str]  # the model's steps that the epilogue computes, as nodes.step_of names them
    gathered: list[str]  # the reductions that it gathers statistics for

    @property
    def inputs(self) -> list[Any]:
        """The nodes of x, the weight, the bias (or None), and each operand."""
        return [*self.call.args[1:4], *self.call.args[4]]  # type: ignore[misc]

    @property
    def x(self) -> Tensor:
        """The fake tensor of x."""
        return value_of(self.inputs[0])

    @property
    def weight(self) -> Tensor:
        """The fake tensor of the weight, as [out, in]."""
        return value_of(self.inputs[1])


class Batched(NamedTuple):
    """A batched product, as one call in the graph. It has no epilogue."""

    call: Node

    @property
    def inputs(self) -> list[Any]:
        """The nodes of the two stacks of matrices."""
        return list(self.call.args)

    @property
    def outputs(self) -> list[Node]:
        """The node of the result."""
        return [self.call]


def _erase_if_unused(node: Node) -> None:
    """Removes the node if nothing reads it, and then likewise its inputs."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not (private.is_erased(node) or node.users or node.is_impure()) and node.op == "call_function":
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def _gated_region(product: Node, scopes: Scopes, ties: Ties) -> GatedRegion | None:
    """Grows the region of the gate that follows a product, if one does."""
    sides = gates.sides_of(product, product)
    if not sides:
        return None
    region = GatedRegion(sides, scopes, ties)
    region.grow()
    return region if region.joins_the_sides() else None


def _program_of(region: Region) -> Program:
    """Makes the program that stores what the rest of the graph reads of a region. It gathers nothing yet."""
    live = region.used_outside()
    names = list(dict.fromkeys(region.names[node] for node in live))
    result = next(region.names[node] for node in reversed(live) if value_of(node).dtype == region.dtype)
    saved = tuple(name for name in names if name != result)
    if isinstance(region, GatedRegion) and region.must_store_z():
        saved += (Z,)
    values = Program(tuple(region.values)).needed_for(set(names))
    return Program(values, result, saved, element=nodes.TYPES[region.dtype], gate=region.gate)


def _reductions_of(region: Region, scopes: Scopes) -> PartialReduction:
    """Finds the reductions of the value that a region stores in y."""
    result = _program_of(region).result
    aliases = [node for node in region.used_outside() if region.names[node] == result]
    return reductions.find(aliases, region.out, partial(scopes.are_shared, region.product))


def _fuse(region: Region, partial_reduction: PartialReduction) -> Fusion:
    """Replaces one product, its region and the first half of its reductions with a call of `GEMM`."""
    product = region.product
    weight = products.weight_of(product)
    live = region.used_outside()
    program = _program_of(region)._replace(statistics=partial_reduction.statistics, chunk=partial_reduction.chunk)
    stored = (program.result, *program.saved)

    # Every operand comes before the region's last node, and every user outside the region after it.
    put = max(region.members()).next
    bias = product.args[0] if len(product.args) == 3 else None
    operands = [region.tensors[value.name] for value in program.operands]
    arguments = program.encoded(), product.args[-2], weight, bias, operands
    if program.saved or program.statistics:
        call = insert(put, GEMM.several, *arguments, like=product)
        outputs = [insert(put, operator.getitem, call, place, like=product) for place in range(len(call.meta["val"]))]
    else:
        call = insert(put, GEMM.default, *arguments, like=product)
        outputs = [call]
    reductions.replace(partial_reduction, outputs[len(stored) :], region.batch)
    for node in live:
        matrix = outputs[stored.index(region.names[node])]
        sizes = region.sizes[node]
        shaped = matrix if sizes is None else insert(put, aten.reshape.default, matrix, sizes, like=node)
        node.replace_all_uses_with(shaped, lambda user: user not in region.names)
    views = region.sides.views if isinstance(region, GatedRegion) else []
    if views and Z in stored:
        for view in views:
            if view < put:
                put.prepend(view)
        product.replace_all_uses_with(outputs[stored.index(Z)])

    computed = [region.recomputed[value.name] for value in program.values if value.name in region.recomputed]
    computed += [node for node in region.members() if node is not product and operator_of(node) not in nodes.RESHAPES]
    gathered = [reduction.node for reduction in partial_reduction.reductions]
    fusion = Fusion(
        call,
        outputs,
        program,
        inside=[nodes.step_of(node) for node in sorted(computed)],
        gathered=[nodes.step_of(node) for node in sorted(gathered)],
    )
    for node in (*gathered, *reversed(region.members()), *reversed(views), product):
        _erase_if_unused(node)
    return fusion


def operands_of(product: Node) -> tuple[Tensor, Tensor]:
    """Returns the fake x, and the fake weight as [out, in]. Those of a batched product are stacks."""
    x, right = map(value_of, product.args[-2:])  # type: ignore[arg-type]
    return x, right.mT


def rewrite_batched(
    graph: Graph, is_wanted: Callable[[Node], bool], dtype: torch.dtype = torch.float32
) -> list[Batched]:
    """Replaces each batched product that `is_wanted` with a call of `BMM`, in place, and returns those calls."""
    targets = aten.bmm.default, aten.baddbmm.default
    wanted = [node for node in graph.nodes if products.is_product(node, targets, dtype) and is_wanted(node)]
    plain = list(map(products.with_a_plain_bias, wanted))
    for product in plain:
        product.target = BMM
    return list(map(Batched, plain))


class Reach(Enum):
    """How much of what follows a product may go into its epilogue."""

    NOTHING = auto()
    STEPS = auto()  # elementwise ones, and the first half of reductions
    GATES = auto()  # those, or a gate


def rewrite(
    graph: Graph,
    is_wanted: Callable[[Node], bool],
    reach_of: Callable[[Node], Reach],
    dtype: torch.dtype = torch.float32,
) -> list[Fusion]:
    """Rewrites the graph in place at each product that `is_wanted`, and returns their calls in the same order."""
    targets = aten.mm.default, aten.addmm.default
    wanted = [node for node in graph.nodes if products.is_product(node, targets, dtype) and is_wanted(node)]
    if not wanted:
        return []
    constants.cast(graph)
    plain = list(map(products.with_a_plain_bias, wanted))
    scopes = Scopes(graph)
    may_have_gates = [product for product in plain if reach_of(product) is Reach.GATES]
    if may_have_gates:
        products.spell_out_glu(graph)
    for product in may_have_gates:
        products.take_in_the_bias_of_a_gate(product, scopes)
    ties = Ties(graph)
    ties.store_what_is_indexed()

    def fused(product: Node) -> Fusion:
        # On a GPU an epilogue bears on the product's schedule, and so on its last bits.
        reach = reach_of(product) if ties.may_move(product) else Reach.NOTHING
        if reach is Reach.GATES and (gated := _gated_region(product, scopes, ties)):
            return _fuse(gated, PartialReduction())
        region = Region(product, scopes, ties)
        if reach is Reach.NOTHING:
            return _fuse(region, PartialReduction())
        region.grow()
        return _fuse(region, _reductions_of(region, scopes))

    return list(map(fused, plain))
