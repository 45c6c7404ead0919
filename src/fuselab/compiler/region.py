"""Grows the elementwise region that follows a matrix product, and translates it into an epilogue's values."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from fuselab.compiler import constants, nodes, operators
from fuselab.compiler.gates import Sides
from fuselab.compiler.nodes import TYPES, Size, equal, is_tensor, operator_of, same_shape, value_of
from fuselab.compiler.program import HALF_TYPES, SIDES, Extent, Gate, Program, Value, Z
from fuselab.compiler.scopes import Scopes
from fuselab.compiler.ties import Ties
from fuselab.pytorch import private

MOST_VALUES = 256
MOST_OPERANDS = 24
MOST_STORED = 4  # matrices
DEEPEST_OPERAND = 16  # steps that are computed again from an operand's own inputs


class Unsupported(Exception):
    """The epilogue cannot take this node."""


def _is_elementwise(node: Node) -> bool:
    return operator_of(node) in (*operators.EXPRESSIONS, *operators.COPIES)


def _promoted_type(node: Node) -> torch.dtype:
    """Returns the type to which PyTorch casts an elementwise node's arguments."""
    arguments = torch.fx.node.map_arg((*node.args, *node.kwargs.values()), value_of)
    numbers = [argument for argument in arguments if isinstance(argument, torch.Tensor | int | float | complex)]
    return private.promoted_type(*numbers)


def _computes_in(node: Node, types: Collection[torch.dtype]) -> bool:
    """True if PyTorch computes it in one of those types. A comparison with a constant of another type may not."""
    if not all(map(is_tensor, node.all_input_nodes)):  # a symbolic number
        return False
    if operator_of(node) in operators.COPIES:
        source = value_of(node.all_input_nodes[0]).dtype
        return source in types or (value_of(node).dtype == torch.float32 and not source.is_complex)
    return _promoted_type(node) in types


def _cast(text: str, argument: Node | bool | int | float, dtype: torch.dtype) -> str:
    """Rounds an argument's text to `dtype`, if that is a half type which may not hold the argument."""
    own = value_of(argument).dtype if isinstance(argument, Node) else type(argument)
    if TYPES.get(dtype) not in HALF_TYPES or own in (dtype, torch.bool, bool):
        return text
    return f"math::rounded<{TYPES[dtype]}>({text})"


def _jumps(node: Node) -> bool:
    """True if the last bit of an argument can change the node's result by any amount."""
    is_mask = value_of(node).dtype == torch.bool
    return is_mask or operator_of(node) in operators.JUMPS or node.kwargs.get("rounding_mode") is not None


class Region:
    """The elementwise nodes that follow one product, and the epilogue's values that compute them."""

    gate: Gate = "kNone"

    def __init__(self, product: Node, scopes: Scopes, ties: Ties) -> None:
        self.product = product
        self.scopes = scopes
        self.ties = ties
        self.batch, self.out = value_of(product).shape
        self.dtype = value_of(product).dtype
        self._types = {self.dtype, torch.float32, torch.bool}
        # The nodes that depend on the product, in the graph's order. A reshape shares its input's name.
        self.names: dict[Node, str] = {product: Z}
        self.sizes: dict[Node, Any] = {product: None}  # what reshapes a matrix into each node; None is no reshape
        self.values: list[Value] = []
        self.tensors: dict[str, Node] = {}  # of the operands
        self.recomputed: dict[str, Node] = {}  # values that do not depend on the product
        self._known: dict[tuple[Node, Extent], str] = {}
        self.steps: dict[str, str] = {}  # the number in the region of each of the model's steps

    def grow(self) -> None:
        """Takes in the product's users, in the graph's order.

        It stops at the first that it cannot take, so that no operand can depend on the product.
        """
        given = len(self.names)
        while users := self._next_users():
            node = min(users)
            if not (self.scopes.are_shared(node, self.product) and self.ties.may_move(node)):
                break
            try:
                self.sizes[node] = self._sizes_of(node)
                if nodes.is_reshape(node):
                    self.names[node] = self.names[node.all_input_nodes[0]]
                else:
                    self.names[node] = self._translated(node, "matrix")
            except Unsupported:
                break
        while len(self.names) > given and not self._is_worth_storing():
            self.names.popitem()

    def _next_users(self) -> list[Node]:
        """Lists the nodes outside the region that read the product, or anything in the region."""
        return [user for node in self.names for user in node.users if user not in self.names]

    def members(self) -> list[Node]:
        """Lists the nodes whose place the call takes, in the graph's order."""
        return list(self.names)

    def used_outside(self) -> list[Node]:
        """Lists the region's nodes that a node outside it reads. The epilogue must store those."""
        return [node for node in self.members() if any(user not in self.names for user in node.users)]

    def views_of_z(self) -> list[Node]:
        """Lists the views of the product that are no members, in the graph's order. Only a gate has any."""
        return []

    def must_store_z(self) -> bool:
        """True if a node outside the region reads the product through one of `views_of_z`, or beside them."""
        return False

    def program(self) -> Program:
        """Makes the program that stores what the rest of the graph reads of the region. It gathers nothing yet."""
        live = self.used_outside()
        names = list(dict.fromkeys(self.names[node] for node in live))
        result = next(self.names[node] for node in reversed(live) if value_of(node).dtype == self.dtype)
        saved = tuple(name for name in names if name != result)
        if self.must_store_z():
            saved += (Z,)
        values = Program(tuple(self.values)).needed_for(set(names))
        return Program(values, result, saved, element=TYPES[self.dtype], gate=self.gate)

    def steps_of(self, values: Sequence[Value]) -> list[Node]:
        """Lists the nodes whose work an epilogue with those of the region's values does."""
        operands = [self.recomputed[value.name] for value in values if value.name in self.recomputed]
        own = [node for node in self.members() if node is not self.product and operator_of(node) not in nodes.RESHAPES]
        return operands + own

    def _is_worth_storing(self) -> bool:
        """True if the region leaves one matrix, or a few that Inductor would store too, as for a backward pass."""
        live = self.used_outside()
        names = {self.names[node] for node in live}
        if not any(value_of(node).dtype == self.dtype for node in live):
            return False
        kept = {self.names[node] for node in live if nodes.is_stored_anyway(node)}
        return len(names) == 1 or (kept == names and len(names) <= MOST_STORED)

    def _sizes_of(self, node: Node) -> Any:
        """Returns the sizes that reshape a [batch, out] matrix into the node, or None if it needs no reshape."""
        if not (is_tensor(node) and equal(value_of(node).numel(), self.batch * self.out)):
            raise Unsupported
        value = value_of(node)
        if not nodes.is_contiguous(value):
            raise Unsupported
        for given in node.all_input_nodes:
            if given in self.names and same_shape(value_of(given).shape, value.shape):
                return self.sizes[given]
        sizes = nodes.sizes_for_reshape(value)
        if sizes is not None:
            return sizes
        if operator_of(node) in nodes.WITH_SIZES:
            return node.args[1]
        raise Unsupported

    def _extent(self, tensor: torch.Tensor, whole: Sequence[Size]) -> Extent:
        """Finds what a tensor varies with, once it is broadcast to a shape with as many elements as the product's."""
        shape = [1] * (len(whole) - tensor.dim()) + list(tensor.shape)
        if equal(tensor.numel(), 1):
            return "scalar"
        at = nodes.split_of(whole, self.out)
        if at is not None:
            if equal(math.prod(shape[:at]), 1) and same_shape(shape[at:], whole[at:]):
                return "feature"
            if equal(math.prod(shape[at:]), 1) and same_shape(shape[:at], whole[:at]):
                return "row"
        if same_shape(shape, whole):
            return "matrix"
        raise Unsupported

    def _add(self, stem: str, node: Node, extent: Extent, expression: str = "", inputs: Sequence[str] = ()) -> str:
        """Appends a value, and returns its name.

        Names and steps are numbered within the region, so that two layers that are alike share a build.
        """
        if value_of(node).dtype not in self._types or len(self.values) >= MOST_VALUES:
            raise Unsupported
        kind = TYPES[value_of(node).dtype]
        call = nodes.step_of(node) if expression else ""
        if call and call not in self.steps:
            self.steps[call] = f"{nodes.step_names([call])[0]} {len(self.steps) + 1}"
        name = f"{stem}_{len(self.values) + 1}"
        self.values.append(Value(name, kind, extent, expression, tuple(inputs), self.steps.get(call, "")))
        return name

    def _literal(self, number: bool | int | float, extent: Extent) -> str:
        """Writes a number that is an argument of a step with that extent."""
        return operators.literal(number)

    def _translated(self, node: Node, extent: Extent, depth: int = 0) -> str:
        """Adds the value that computes an elementwise node, after those of its operands, and returns its name."""
        if not _is_elementwise(node) or value_of(node).device != value_of(self.product).device:
            raise Unsupported
        if not _computes_in(node, self._types):
            raise Unsupported
        whole = value_of(node)
        inputs: list[str] = []

        def name_of(argument: Node) -> str:
            if argument in self.names:
                name = self.names[argument]
            elif extent == "matrix":
                name = self._operand(argument, self._extent(value_of(argument), whole.shape), depth)
            elif equal(value_of(argument).numel(), 1):
                name = self._operand(argument, "scalar", depth)
            elif equal(value_of(argument).numel(), whole.numel()):
                name = self._operand(argument, extent, depth)
            else:
                raise Unsupported
            inputs.append(name)
            return name

        def text(argument: Any) -> Any:
            if not isinstance(argument, Node | bool | int | float):
                return argument
            plain = name_of(argument) if isinstance(argument, Node) else self._literal(argument, extent)
            # PyTorch compares a half value with a number in that type, but does arithmetic with it in float32.
            return _cast(plain, argument, _promoted_type(node)) if operator in operators.EXACT else plain

        operator = operator_of(node)
        if operator in operators.COPIES:
            source = node.all_input_nodes[0]
            return self._add("copy", node, extent, _cast(name_of(source), source, whole.dtype), inputs)
        if nodes.is_silu(node):
            return self._add("silu", node, extent, f"math::silu({name_of(node.all_input_nodes[0])})", inputs)
        if operator == "div" and value_of(node.all_input_nodes[0]).dtype == torch.bool:  # C++ would divide integers
            raise Unsupported
        arguments = [text(given) for given in node.args]
        keywords = {key: text(given) for key, given in node.kwargs.items()}
        expression = operators.expression(operator, arguments, keywords)
        if expression is None:
            raise Unsupported
        return self._add(operator, node, extent, expression, inputs)

    def _recomputed(self, node: Node, extent: Extent, depth: int) -> str:
        """Computes an operand in the epilogue, and returns its name or its literal.

        That saves a kernel. It is done only where the epilogue then reads no more memory.
        """
        number = constants.number_of(node)
        if number is not None:
            return operators.literal(number)
        first = node.args[0] if node.args else None
        if depth > DEEPEST_OPERAND or not isinstance(first, Node) or not is_tensor(first):
            raise Unsupported
        if not (self.scopes.are_shared(node, self.product) and self.ties.may_recompute(node)):
            raise Unsupported
        if nodes.is_reshape(node):
            return self._operand(first, extent, depth + 1)
        if operator_of(node) == "expand" and extent == "matrix":
            return self._operand(first, self._extent(value_of(first), value_of(node).shape), depth + 1)
        if extent == "matrix" and nodes.is_stored_anyway(node):
            raise Unsupported
        name = self._translated(node, extent, depth + 1)
        needed = Program(tuple(self.values)).needed_for({name})
        if sum(value.extent == "matrix" and not value.expression for value in needed) > 1:
            raise Unsupported
        # An operand may be exact, or be compared with a copy from another graph, so no jump may follow our rounding.
        earlier = [self.recomputed[value.name] for value in needed if value.name in self.recomputed]
        if _jumps(node) and any(map(nodes.rounds, earlier)):
            raise Unsupported
        self.recomputed[name] = node
        return name

    def _operand(self, node: Node, extent: Extent, depth: int) -> str:
        """Returns the name or the literal of an operand. It is computed again if it can be, and otherwise read."""
        if (node, extent) not in self._known:
            try:
                name = self._recomputed(node, extent, depth)
            except Unsupported:
                if value_of(node).device != value_of(self.product).device or len(self.tensors) >= MOST_OPERANDS:
                    raise
                name = self._add(extent, node, extent)
                self.tensors[name] = node
            self._known[node, extent] = name
        return self._known[node, extent]


class GatedRegion(Region):
    """The region that follows the two sides of a gate. It is half as wide as the product."""

    def __init__(self, sides: Sides, scopes: Scopes, ties: Ties) -> None:
        super().__init__(sides.z, scopes, ties)
        self.sides = sides
        self.gate = sides.gate
        self.out //= 2
        self.names = {node: SIDES[side] for node, side in sides.side_of.items()}
        self.sizes = {node: sides.sizes_of(node) for node in sides.side_of}

    def _next_users(self) -> list[Node]:
        users = [user for user in super()._next_users() if user not in self.sides.views]
        return users + [user for user in self.sides.readers_of_the_whole() if user not in self.names]

    def _operand(self, node: Node, extent: Extent, depth: int) -> str:
        if node is self.product or node in self.sides.views:
            raise Unsupported
        return super()._operand(node, extent, depth)

    def members(self) -> list[Node]:
        return [node for node in self.names if node not in self.sides.side_of]

    def joins_the_sides(self) -> bool:
        """True if what it stores is computed from both sides. Otherwise the product is only cut in two."""
        return bool(self.members()) and self.program().arguments_read() == set(SIDES)

    def views_of_z(self) -> list[Node]:
        return self.sides.views

    def must_store_z(self) -> bool:
        readers = (user for node in (self.product, *self.sides.views) for user in node.users)
        return any(user not in self.names and user not in self.sides.views for user in readers)
