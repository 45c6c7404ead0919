"""Finds the steps whose last bits decide a result, so that an epilogue leaves them to Inductor.

An epilogue rounds otherwise than Inductor does. That is harmless until a value meets another copy of itself: in
`v >= v.amax()`, or in `sqrt(v.amax() - v)`, one ulp between the two copies loses the maximum or makes a NaN. Such a
meeting is called a tie here. A second copy of a step arises in three ways:

- an epilogue computes one of its operands again;
- the model has the same step twice;
- the backward graph computes a step of the forward graph again, and meets what the forward graph saved.

Wherever it is in doubt the search finds a tie, since that costs only a fusion.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuselab.compiler import gates, nodes, operators
from fuselab.compiler.nodes import operator_of
from fuselab.pytorch import private

# These add up many values, so no input's bits survive in the result. Any other operator might pick some of them.
_SUMS = ("sum", "mean", "var", "var_mean", "prod", "cumsum", "convolution", "avg_pool2d", "_adaptive_avg_pool2d")
# These pass a difference of an ulp on as it is, whatever their other arguments are.
_HARMLESS = ("mul", "where")
# Parts of the names of operators that pick by order. Their derivatives may compare the input with what was picked.
_ORDERINGS = ("max", "min", "median", "mode", "kthvalue", "topk", "sort", "reduce", "logcumsumexp")


def _is_product(node: Node) -> bool:
    return operator_of(node).endswith("mm")


def _is_sum(node: Node) -> bool:
    if operator_of(node) == "sum" and operator_of(node.all_input_nodes[0]) in ("mul", "where"):
        return False  # under a one-hot mask it picks
    return _is_product(node) or operator_of(node) in _SUMS or "attention" in operator_of(node)


def _keeps_every_value(node: Node) -> bool:
    return operator_of(node) in (*nodes.RESHAPES, *operators.COPIES, "expand")


def _is_elementwise(node: Node) -> bool:
    return operator_of(node) in operators.EXPRESSIONS or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _picks(node: Node) -> bool:
    """True if its result may hold some of its inputs' values, at other places: a maximum, a slice, a transpose."""
    return not (_is_sum(node) or _is_elementwise(node) or _keeps_every_value(node))


def _tensor_inputs(node: Node) -> list[Node]:
    return [given for given in node.all_input_nodes if not isinstance(given.meta.get("val"), torch.types.py_sym_types)]


@dataclass(frozen=True)
class _Lineage:
    """Where a node's values come from. A source is an input of the graph or a sum, and goes by its formula."""

    formula: int  # the same for two nodes that compute the same values, or that pick from the same values
    sources: frozenset[int] = frozenset()
    second_hand: frozenset[int] = frozenset()  # sources that arrive through a pick, or through a repeated step
    saved: frozenset[int] = frozenset()  # sources that the forward graph computed for this backward graph
    is_gradient: bool = False  # then the forward graph has no copy of it


@dataclass
class _Search:
    """Follows the values through a graph. AOTAutograd calls the inputs of a training step primals and tangents."""

    trains: bool
    lineages: dict[Node, _Lineage] = field(default_factory=dict)
    formulas: dict[Hashable, int] = field(default_factory=dict)
    copies: Counter[int] = field(default_factory=Counter)  # how many steps compute each formula

    def _number(self, formula: Hashable) -> int:
        return self.formulas.setdefault(formula, len(self.formulas))

    def _of_an_input(self, node: Node) -> _Lineage:
        formula = self._number(node.name)
        is_float = nodes.is_tensor(node) and nodes.value_of(node).is_floating_point()
        sources = frozenset([formula] if is_float else [])
        is_saved = self.trains and not node.name.startswith(("primals", "tangents"))
        saved = sources if is_saved else frozenset()
        return _Lineage(formula, sources, saved=saved, is_gradient=node.name.startswith("tangents"))

    def _of_a_call(self, node: Node) -> _Lineage:
        inputs = [self.lineages[given] for given in _tensor_inputs(node)]
        is_gradient = any(given.is_gradient for given in inputs)
        if inputs and (_picks(node) or _keeps_every_value(node)):
            formula = inputs[0].formula
            is_repeated = False
        else:
            arguments = map_arg((*node.args, *node.kwargs.values()), lambda given: [self.lineages[given].formula])
            formula = self._number((operator_of(node), *sorted(map(repr, arguments))))
            self.copies[formula] += 1
            is_repeated = self.copies[formula] > 1

        if _is_sum(node):
            itself = frozenset([formula])
            return _Lineage(formula, itself, itself if is_repeated else frozenset(), is_gradient=is_gradient)
        sources = frozenset().union(*(given.sources for given in inputs))
        saved = frozenset().union(*(given.saved for given in inputs))
        second_hand = frozenset().union(*(given.second_hand for given in inputs))
        if is_repeated or _picks(node):
            second_hand = sources
        return _Lineage(formula, sources, second_hand, saved, is_gradient=is_gradient)

    def _tell_sides_apart(self, product: Node) -> None:
        """Gives each side of a gate its lineage. If nothing else reads z, they share no value, and so are no picks."""
        sides = gates.sides_of(product, product)
        if not sides or any(reader.op != "output" for reader in sides.readers_of_the_whole()):
            return
        whole = self.lineages[product]
        for node, side in sides.side_of.items():
            self.lineages[node] = replace(whole, formula=self._number((whole.formula, side)))

    def visit(self, node: Node) -> None:
        """Records the node's lineage. Its inputs must have been visited."""
        if node not in self.lineages:
            self.lineages[node] = self._of_a_call(node) if node.op == "call_function" else self._of_an_input(node)
        if operator_of(node) in ("mm", "addmm") and nodes.is_tensor(node):
            self._tell_sides_apart(node)

    def is_tie(self, node: Node) -> bool:
        """True if two copies of one value may meet at this node."""
        if node.op != "call_function" or _is_sum(node) or operator_of(node) in _HARMLESS:
            return False
        if self.trains and _picks(node) and any(word in operator_of(node) for word in _ORDERINGS):
            return True
        inputs = [self.lineages[given] for given in _tensor_inputs(node)]
        pairs = [(one, other) for one in inputs for other in inputs if one is not other]
        if any(one.second_hand & other.sources for one, other in pairs):
            return True
        # What the forward graph saved may have been picked from anything.
        return not self.lineages[node].is_gradient and any(one.saved - other.sources for one, other in pairs)

    def inputs_that_matter(self, node: Node) -> list[Node]:
        """Returns the inputs that a tie at this node reaches. One between gradients reaches only gradients."""
        if self.lineages[node].is_gradient:
            return [given for given in node.all_input_nodes if self.lineages[given].is_gradient]
        return node.all_input_nodes

    def has_another_copy(self, node: Node) -> bool:
        """True if the node's values may also be computed elsewhere: in this graph, or in its backward graph."""
        lineage = self.lineages[node]
        if self.copies[lineage.formula] > 1:
            return True
        if not self.trains or lineage.is_gradient:
            return False
        # The backward graph repeats a product only to save memory: in a checkpoint, or under a budget.
        return not _is_product(node) or "recompute" in node.meta or private.has_activation_budget()


class Ties:
    """Says which of a graph's steps an epilogue may compute. Make it before the graph is rewritten."""

    def __init__(self, graph: Graph) -> None:
        names = [node.name for node in graph.find_nodes(op="placeholder")]
        search = _Search(trains=any(name.startswith(("primals", "tangents")) for name in names))
        for node in graph.nodes:
            search.visit(node)

        tied: set[Node] = set()
        for node in reversed(graph.nodes):
            if search.is_tie(node) or (node in tied and not _is_sum(node)):
                tied.update(search.inputs_that_matter(node))
        self.exist = bool(tied)
        self._untied = set(graph.nodes) - tied
        self._copied = {node for node in tied if search.has_another_copy(node)}
        self._indexed = [node.all_input_nodes[0] for node in tied if operator_of(node) in ("gather", "index")]

    def store_what_is_indexed(self) -> None:
        """Has Inductor store each tied value that is read at an index, which it would compute again in scalar code."""
        for node in self._indexed:
            node.meta["inductor_realize_to_strides"] = True

    def may_move(self, node: Node) -> bool:
        """True if an epilogue may compute the node in Inductor's place. For a product: if it may have an epilogue."""
        return node not in self._copied or not nodes.rounds(node)

    def may_recompute(self, operand: Node) -> bool:
        """True if an epilogue may compute the operand from its inputs. Inductor does too, if it has another user."""
        return operand in self._untied or (len(operand.users) == 1 and self.may_move(operand))
