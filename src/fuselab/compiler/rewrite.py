"""Replaces each fp32 matrix product of a functional ATen graph, and its epilogue, with one call."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuselab.compiler import constants, nodes, reductions
from fuselab.compiler.nodes import insert, operator_of, value_of
from fuselab.compiler.program import Program, decoded
from fuselab.compiler.region import Region
from fuselab.compiler.scopes import Scopes, asks_for_pytorch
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
    return x.new_empty(x.shape[0], weight.shape[0])


@torch.library.register_fake(GEMM.several, lib=library)
def _fake_results(program: str, x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    further = decoded(program).further_results(x.shape[0], weight.shape[0])
    return [_fake_y(program, x, weight), *(x.new_empty(shape, dtype=nodes.DTYPES[kind]) for shape, kind in further)]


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


def _is_product(node: Node, targets: tuple[Any, ...]) -> bool:
    """True for a call of one of those products that our GEMMs can compute."""
    if node.target not in targets or not all(map(nodes.is_tensor, (node, *node.args))):
        return False
    tensors = [value_of(given) for given in (node, *node.all_input_nodes)]
    plain = all(
        t.dtype == torch.float32 and t.layout == torch.strided and not nodes.equal(t.numel(), 0) for t in tensors
    )
    # With a factor of 0 addmm ignores a NaN, and a multiplication would not.
    factors = all(isinstance(factor, int | float) and factor != 0 for factor in node.kwargs.values())
    return plain and factors and bool(node.users) and not asks_for_pytorch(node)


def _with_a_plain_bias(node: Node) -> Node:
    """Splits an addmm or a baddbmm that is no Linear layer into elementwise steps and a product, which it returns."""
    if len(node.args) == 2:
        return node
    is_batched = node.target is aten.baddbmm.default
    addend: Any = node.args[0]
    alpha = node.kwargs.get("alpha", 1)
    beta = node.kwargs.get("beta", 1)
    if not is_batched and alpha == beta == 1 and nodes.same_shape(value_of(addend).shape, value_of(node).shape[1:]):
        return node
    call = partial(insert, node, like=node)
    added = addend if beta == 1 else call(aten.mul.Tensor, addend, beta)
    product = call(aten.bmm.default if is_batched else aten.mm.default, *node.args[1:])
    scaled = product if alpha == 1 else call(aten.mul.Tensor, product, alpha)
    node.replace_all_uses_with(call(aten.add.Tensor, scaled, added))
    node.graph.erase_node(node)
    return product


def _weight_of(product: Node) -> Node:
    """Returns a node with the product's weight as a Linear layer holds it: [out, in]."""
    right: Any = product.args[-1]
    if operator_of(right) == "t" or (operator_of(right) == "permute" and list(right.args[1]) == [1, 0]):
        return right.args[0]
    return insert(product, aten.permute.default, right, [1, 0], like=product)


def _erase_if_unused(node: Node) -> None:
    """Removes the node if nothing reads it, and then likewise its inputs."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not (private.is_erased(node) or node.users or node.is_impure()) and node.op == "call_function":
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def _fuse(product: Node, scopes: Scopes, ties: Ties, *, with_epilogue: bool) -> Fusion:
    """Replaces one product, its region and the first half of its reductions with a call of `GEMM`."""
    region = Region(product, scopes, ties)
    weight = _weight_of(product)
    if with_epilogue:
        region.grow()
    live = region.used_outside()
    names = list(dict.fromkeys(region.names[node] for node in live))
    last_float = next(node for node in reversed(live) if value_of(node).dtype == torch.float32)
    result = region.names[last_float]
    saved = tuple(name for name in names if name != result)
    aliases = [node for node in live if region.names[node] == result] if with_epilogue else []
    partial_reduction = reductions.find(aliases, region.out, partial(scopes.are_shared, product))
    values = Program(tuple(region.values)).needed_for(set(names))
    program = Program(values, result, saved, partial_reduction.statistics, partial_reduction.chunk)

    # Every operand comes before the region's last node, and every user outside the region after it.
    put = max(region.names).next
    bias = product.args[0] if len(product.args) == 3 else None
    operands = [region.tensors[value.name] for value in program.operands]
    arguments = program.encoded(), product.args[-2], weight, bias, operands
    if program.saved or program.statistics:
        call = insert(put, GEMM.several, *arguments, like=product)
        outputs = [insert(put, operator.getitem, call, place, like=product) for place in range(len(call.meta["val"]))]
    else:
        call = insert(put, GEMM.default, *arguments, like=product)
        outputs = [call]
    reductions.replace(partial_reduction, outputs[1 + len(saved) :], region.batch)
    for node in live:
        matrix = outputs[(result, *saved).index(region.names[node])]
        sizes = region.sizes[node]
        shaped = matrix if sizes is None else insert(put, aten.reshape.default, matrix, sizes, like=node)
        node.replace_all_uses_with(shaped, lambda user: user not in region.names)

    computed = [region.recomputed[value.name] for value in program.values if value.name in region.recomputed]
    computed += [node for node in region.names if node is not product and operator_of(node) not in nodes.RESHAPES]
    gathered = [reduction.node for reduction in partial_reduction.reductions]
    fusion = Fusion(
        call,
        outputs,
        program,
        inside=[nodes.step_of(node) for node in sorted(computed)],
        gathered=[nodes.step_of(node) for node in sorted(gathered)],
    )
    for node in (*gathered, *reversed(region.names)):
        _erase_if_unused(node)
    return fusion


def operands_of(product: Node) -> tuple[Tensor, Tensor]:
    """Returns the fake x, and the fake weight as [out, in]. Those of a batched product are stacks."""
    x, right = map(value_of, product.args[-2:])  # type: ignore[arg-type]
    return x, right.mT


def rewrite_batched(graph: Graph, is_wanted: Callable[[Node], bool]) -> list[Batched]:
    """Replaces each batched product that `is_wanted` with a call of `BMM`, in place, and returns those calls."""
    targets = aten.bmm.default, aten.baddbmm.default
    wanted = [node for node in graph.nodes if _is_product(node, targets) and is_wanted(node)]
    products = list(map(_with_a_plain_bias, wanted))
    for product in products:
        product.target = BMM
    return list(map(Batched, products))


def rewrite(graph: Graph, is_wanted: Callable[[Node], bool], *, with_epilogues: bool = True) -> list[Fusion]:
    """Rewrites the graph in place at each product that `is_wanted`, and returns their calls in the same order."""
    targets = aten.mm.default, aten.addmm.default
    wanted = [node for node in graph.nodes if _is_product(node, targets) and is_wanted(node)]
    if not wanted:
        return []
    constants.cast(graph)
    products = [_with_a_plain_bias(node) for node in wanted]
    scopes = Scopes(graph)
    ties = Ties(graph)
    ties.store_what_is_indexed()
    fusions = []
    for product in products:
        # On a GPU an epilogue bears on the product's schedule, and so on its last bits.
        with_epilogue = with_epilogues and ties.may_move(product)
        fusions.append(_fuse(product, scopes, ties, with_epilogue=with_epilogue))
    return fusions
