"""Says which nodes of a graph may become one call, which then runs on one stream and at one place in the order."""

from bisect import bisect_left
from typing import Any

from torch.fx import Graph, Node

from fuselab.compiler.nodes import operator_of


def asks_for_pytorch(node: Node) -> bool:
    """True if the user has marked the node to run on PyTorch's own kernel."""
    return "should_fallback" in node.meta or bool(node.meta.get("custom", {}).get("fallback_to_eager"))


def _is_barrier(node: Node) -> bool:
    """True if the node has an effect that no step may move past, such as a write in place or a wait for a stream."""
    is_check = "assert" in operator_of(node) or "constrain" in operator_of(node)
    return node.op == "call_function" and node.is_impure(impure_random=False) and not is_check


class Scopes:
    """Divides a graph into scopes, within which steps may move."""

    def __init__(self, graph: Graph) -> None:
        self._barriers = [node for node in graph.nodes if _is_barrier(node)]

    def _scope_of(self, node: Node) -> tuple[Any, ...]:
        custom = node.meta.get("custom", {})
        annotations = {key: custom[key] for key in custom if not str(key).startswith("_")}  # those are a tracer's notes
        return bisect_left(self._barriers, node), annotations, asks_for_pytorch(node)

    def are_shared(self, one: Node, other: Node) -> bool:
        """True if no barrier lies between the two nodes, and they have the same annotations, such as a stream."""
        return self._scope_of(one) == self._scope_of(other)
