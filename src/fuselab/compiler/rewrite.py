"""Replaces each matrix product of a functional ATen graph, and its epilogue, with one call."""

import itertools
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuselab.compiler import constants, gates, nodes, normalising, products, reductions
from fuselab.compiler.nodes import insert, value_of
from fuselab.compiler.normalising import SecondHalf
from fuselab.compiler.program import Program, Z, decoded
from fuselab.compiler.reductions import PartialReduction
from fuselab.compiler.region import GatedRegion, Region
from fuselab.compiler.scopes import Scopes
from fuselab.compiler.ties import Ties
from fuselab.pytorch import private

aten = torch.ops.aten

# Not public; whoever rewrites a graph says how it is computed. `gemm` gives y, and `gemm.several` gives y and then the
# program's further results. They are two because Inductor's C++ wrapper cannot take a list of one tensor.
# `gemm.updating` gives y, and changes the program's buffers in place. No other node of the graph reads those.
library = torch.library.Library("fuselab_traced", "DEF")
_ARGUMENTS = "str program, Tensor x, Tensor weight, Tensor? bias, Tensor[] operands"
library.define(f"gemm({_ARGUMENTS}) -> Tensor")
library.define(f"gemm.several({_ARGUMENTS}) -> Tensor[]")
library.define(f"gemm.updating({_ARGUMENTS}, Tensor(a!)[] buffers) -> Tensor")
library.define("bmm(Tensor left, Tensor right) -> Tensor")
GEMM = torch.ops.fuselab_traced.gemm
BMM = torch.ops.fuselab_traced.bmm.default


@torch.library.register_fake(BMM, lib=library)
def _fake_stack(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2])


@torch.library.register_fake(GEMM.default, lib=library)
@torch.library.register_fake(GEMM.updating, lib=library)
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
        """The nodes of x, the weight, the bias (or None), each operand and each buffer."""
        lists: Any = self.call.args[4:]
        return [*self.call.args[1:4], *itertools.chain(*lists)]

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


def _reductions_of(region: Region) -> PartialReduction:
    """Finds the reductions of the value that a region stores in y."""
    result = region.program().result
    aliases = [node for node in region.used_outside() if region.names[node] == result]
    return reductions.find(aliases, region.out, partial(region.scopes.are_shared, region.product))


def _arguments_of(program: Program, region: Region, weight: Node) -> tuple[Any, ...]:
    """Returns the arguments that every form of `GEMM` takes."""
    product = region.product
    bias = product.args[0] if len(product.args) == 3 else None
    operands = [region.tensors[value.name] for value in program.operands]
    return program.encoded(), product.args[-2], weight, bias, operands


def _hand_over(region: Region, matrices: dict[str, Node], put: Node) -> None:
    """Gives the nodes outside a region the stored matrices, which go by their values' names, in place of its own."""
    for node in region.used_outside():
        matrix = matrices[region.names[node]]
        sizes = region.sizes[node]
        shaped = matrix if sizes is None else insert(put, aten.reshape.default, matrix, sizes, like=node)
        node.replace_all_uses_with(shaped, lambda user: user not in region.names)
    if region.must_store_z():
        for view in region.views_of_z():
            if view < put:
                put.prepend(view)
        region.product.replace_all_uses_with(matrices[Z])


def _steps(graph_nodes: Iterable[Node]) -> list[str]:
    return [nodes.step_of(node) for node in sorted(graph_nodes)]


def _fuse(region: Region, partial_reduction: PartialReduction) -> Fusion:
    """Replaces one product, its region and the first half of its reductions with a call of `GEMM`."""
    product = region.product
    program = region.program()._replace(statistics=partial_reduction.statistics, chunk=partial_reduction.chunk)
    stored = (program.result, *program.saved)
    arguments = _arguments_of(program, region, products.weight_of(product))

    # Every operand comes before the region's last node, and every user outside the region after it.
    put = max(region.members()).next
    if program.saved or program.statistics:
        call = insert(put, GEMM.several, *arguments, like=product)
        outputs = [insert(put, operator.getitem, call, place, like=product) for place in range(len(call.meta["val"]))]
    else:
        call = insert(put, GEMM.default, *arguments, like=product)
        outputs = [call]
    reductions.replace(partial_reduction, outputs[len(stored) :], region.batch)
    _hand_over(region, dict(zip(stored, outputs, strict=False)), put)

    gathered = [reduction.node for reduction in partial_reduction.reductions]
    fusion = Fusion(call, outputs, program, inside=_steps(region.steps_of(program.values)), gathered=_steps(gathered))
    for node in (*gathered, *reversed(region.members()), *reversed(region.views_of_z()), product):
        _erase_if_unused(node)
    return fusion


def _fuse_both_halves(first: Region, partial_reduction: PartialReduction, second: SecondHalf) -> Fusion:
    """Replaces one product and all of an epilogue that normalises with a call of `GEMM`."""
    product = first.product
    normalisation, region, writes = second
    program = first.program()._replace(statistics=partial_reduction.statistics, normalisation=normalisation)
    arguments = _arguments_of(program, region, products.weight_of(product))

    put = max(region.members()).next
    if writes:
        call = insert(put, GEMM.updating, *arguments, [write.args[0] for write in writes], like=product)
    else:
        call = insert(put, GEMM.default, *arguments, like=product)
    _hand_over(region, {normalisation.result: call}, put)

    computed = [*first.steps_of(program.values), *region.steps_of(normalisation.values)]
    computed += [reduction.node for reduction in partial_reduction.reductions]
    fusion = Fusion(call, [call], program, inside=_steps(computed), gathered=[])
    new_values = [write.all_input_nodes[-1] for write in writes]
    for write in writes:
        product.graph.erase_node(write)
    for node in (*new_values, *reversed(region.members()), *first.members()):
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


def rewrite(
    graph: Graph,
    is_wanted: Callable[[Node], bool],
    dtype: torch.dtype = torch.float32,
    *,
    with_epilogues: bool = True,
) -> list[Fusion]:
    """Rewrites the graph in place at each product that `is_wanted`, and returns their calls in the same order."""
    targets = aten.mm.default, aten.addmm.default
    wanted = [node for node in graph.nodes if products.is_product(node, targets, dtype) and is_wanted(node)]
    if not wanted:
        return []
    constants.cast(graph)
    plain = list(map(products.with_a_plain_bias, wanted))
    scopes = Scopes(graph)
    if with_epilogues:
        products.spell_out_glu(graph)
        for product in plain:
            products.take_in_the_bias_of_a_gate(product, scopes)
    ties = Ties(graph)
    ties.store_what_is_indexed()

    def fused(product: Node) -> Fusion:
        # On a GPU an epilogue bears on the product's schedule, and so on its last bits.
        if not (with_epilogues and ties.may_move(product)):
            return _fuse(Region(product, scopes, ties), PartialReduction())
        if gated := _gated_region(product, scopes, ties):
            return _fuse(gated, PartialReduction())
        region = Region(product, scopes, ties)
        region.grow()
        partial_reduction = _reductions_of(region)
        if second := normalising.find(region, partial_reduction):
            return _fuse_both_halves(region, partial_reduction, second)
        return _fuse(region, partial_reduction)

    return list(map(fused, plain))
