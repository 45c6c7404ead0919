"""Finds the two sides of a gate among the views of a product, as in `a, b = linear(x).chunk(2, -1)`.

A side is known by where its values lie in z. So `chunk`, `split`, slices and `unbind` need no case each.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from fuselab.compiler import nodes
from fuselab.compiler.nodes import equal, operator_of, value_of
from fuselab.compiler.program import Gate

_PARTS = ("split", "split_with_sizes", "unbind", "slice", "select")


@dataclass(frozen=True)
class Sides:
    """The views of z, and which of them hold side 0 or side 1 of a gate."""

    gate: Gate
    z: Node
    views: list[Node]  # in the graph's order
    side_of: dict[Node, int]

    def readers_of_the_whole(self) -> list[Node]:
        """Lists the nodes that read z other than through its sides."""
        wholes = [node for node in (self.z, *self.views) if node not in self.side_of]
        return [user for node in wholes for user in node.users if user not in self.views]

    def sizes_of(self, side: Node) -> Any:
        """Returns the sizes that reshape a matrix into a side's shape, or None if the graph does not have them."""
        if (sizes := nodes.sizes_for_reshape(value_of(side))) is not None:
            return sizes
        *rows, features = value_of(side).shape
        for view in self.views:
            if operator_of(view) in nodes.WITH_SIZES and nodes.same_shape(value_of(view).shape[:-1], rows):
                return [*view.args[1][:-1], features]  # type: ignore[index,misc]
        return None


def _views_of(z: Node) -> list[Node]:
    """Lists the reshapes and parts of z, and theirs."""
    found = [z]
    for node in found:
        for user in node.users:
            is_view = nodes.is_reshape(user) or operator_of(user) in _PARTS or user.target is operator.getitem
            if is_view and user.args[0] is node:
                found.append(user)
    return sorted(found[1:])


def _side(view: Tensor, gate: Gate, rows: nodes.Size, features: int) -> int | None:
    """Returns which side of that gate a view of z is, or None. A side has that many rows and features."""
    first_of_features = nodes.split_of(view.shape, features)
    if first_of_features is None or not equal(view.numel(), rows * features):
        return None
    for dim, size in enumerate(view.shape):
        dense = math.prod(view.shape[dim + 1 :])
        skips_the_other = gate == "kInterleaved" or dim < first_of_features
        if not (equal(size, 1) or equal(view.stride(dim), 2 * dense if skips_the_other else dense)):
            return None
    starts = (0, 1 if gate == "kInterleaved" else features)
    return next((side for side, start in enumerate(starts) if equal(view.storage_offset(), start)), None)


def sides_of(z: Node, product: Node) -> Sides | None:
    """Finds both sides of a gate among the views of `z`, which is the product, or that with a bias added."""
    rows, columns = value_of(product).shape
    if not isinstance(columns, int) or columns % 2 or columns < 4 or not nodes.is_contiguous(value_of(z)):
        return None
    views = _views_of(z)
    gate: Gate
    for gate in ("kHalves", "kInterleaved"):
        found = {view: _side(value_of(view), gate, rows, columns // 2) for view in views if nodes.is_tensor(view)}
        sides = Sides(gate, z, views, {view: side for view, side in found.items() if side is not None})
        if len(set(sides.side_of.values())) == 2 and all(sides.sizes_of(side) is not None for side in sides.side_of):
            return sides
    return None
