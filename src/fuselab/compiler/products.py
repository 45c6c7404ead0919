"""Recognises matrix products, and brings each into the form of a Linear layer, with any gate in plain sight."""

from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from fuselab.compiler import gates, nodes
from fuselab.compiler.nodes import insert, operator_of, value_of
from fuselab.compiler.scopes import Scopes, asks_for_pytorch
from fuselab.pytorch import private

aten = torch.ops.aten


def is_product(node: Node, targets: tuple[Any, ...], dtype: torch.dtype) -> bool:
    """True for a call of one of those products, in that type, that our GEMMs can compute."""
    if node.target not in targets or not all(map(nodes.is_tensor, (node, *node.args))):
        return False
    tensors = [value_of(given) for given in (node, *node.all_input_nodes)]
    plain = all(t.dtype == dtype and t.layout == torch.strided and not nodes.equal(t.numel(), 0) for t in tensors)
    # With a factor of 0 addmm ignores a NaN, and a multiplication would not.
    factors = all(isinstance(factor, int | float) and factor != 0 for factor in node.kwargs.values())
    return plain and factors and bool(node.users) and not asks_for_pytorch(node)


def with_a_plain_bias(node: Node) -> Node:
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


def weight_of(product: Node) -> Node:
    """Returns a node with the product's weight as a Linear layer holds it: [out, in]."""
    right: Any = product.args[-1]
    if operator_of(right) == "t" or (operator_of(right) == "permute" and list(right.args[1]) == [1, 0]):
        return right.args[0]
    return insert(product, aten.permute.default, right, [1, 0], like=product)


def spell_out_glu(graph: Graph) -> None:
    """Replaces each `F.glu` of the last dimension with its steps. Inductor has no decomposition for it."""
    for node in graph.find_nodes(op="call_function", target=aten.glu.default):
        z = node.all_input_nodes[0]
        dim = private.arguments_by_name(node.target, node.args, node.kwargs).get("dim", -1)
        half = value_of(node).shape[-1]
        if dim not in (-1, value_of(z).dim() - 1) or not isinstance(half, int) or asks_for_pytorch(node):
            continue
        call = partial(insert, node, like=node)
        a = call(aten.slice.Tensor, z, -1, 0, half)
        b = call(aten.slice.Tensor, z, -1, half, 2 * half)
        node.replace_all_uses_with(call(aten.mul.Tensor, a, call(aten.sigmoid.default, b)))
        graph.erase_node(node)


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _bias_added_by(addition: Node, z: Node, product: Node) -> Node | None:
    """Returns the vector that a node adds to each row of z, a reshape of the product, if that is what it does."""
    if addition.target is not aten.add.Tensor or addition.kwargs:
        return None
    bias = next((given for given in addition.all_input_nodes if given is not z), None)
    if bias is None or not nodes.is_tensor(bias) or value_of(bias).dtype != value_of(product).dtype:
        return None
    columns = value_of(product).shape[1:]
    fits = nodes.same_shape(value_of(bias).shape, columns) and nodes.same_shape(value_of(z).shape[-1:], columns)
    return bias if fits else None


def take_in_the_bias_of_a_gate(product: Node, scopes: Scopes) -> None:
    """Makes an addmm of `x @ weight + bias` if a gate follows, since an epilogue has no steps before its gate."""
    chain = [product]
    while (user := _only_user(chain[-1])) and nodes.is_reshape(user):
        chain.append(user)
    if product.target is not aten.mm.default or not user:
        return
    bias = _bias_added_by(user, chain[-1], product)
    if not (bias and scopes.are_shared(product, user) and gates.sides_of(user, product)):
        return
    for node in chain:  # the bias may be computed after the product
        user.prepend(node)
    product.target = aten.addmm.default
    product.args = (bias, *product.args)
    user.replace_all_uses_with(chain[-1])
    user.graph.erase_node(user)
