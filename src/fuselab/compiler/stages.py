"""Cuts a graph of ATen operators into stages: our GEMMs, and the subgraphs between them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuselab.compiler import nodes
from fuselab.compiler.rewrite import Batched, Fusion, rewrite, rewrite_batched
from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The nodes between two of our GEMMs, as a graph of their own."""

    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    work: list[Node]  # those that are more than a view

    @classmethod
    def of(cls, root: GraphModule, own: Sequence[Node]) -> "Subgraph":
        """Copies some consecutive nodes of the root's graph."""
        members = set(own)
        inputs = list(dict.fromkeys(given for node in own for given in node.all_input_nodes if given not in members))
        outputs = [node for node in own if not members.issuperset(node.users)]
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in own:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.pop("unbacked_bindings", None)  # the symbols of this graph mean nothing in the next
        graph.output(tuple(copies[node] for node in outputs))
        calls = (node for node in own if node.op == "call_function" and node.target is not operator.getitem)
        work = [node for node in calls if nodes.operator_of(node) not in nodes.VIEWS]
        return cls(GraphModule(root, graph), inputs, outputs, work)


@dataclass(frozen=True)
class Stages:
    """A graph, cut into our GEMMs and the subgraphs between them."""

    placeholders: list[Node]
    in_order: list[Fusion | Batched | Subgraph]
    results: list[Any]

    @property
    def fusions(self) -> list[Fusion]:
        """The stages that are our GEMMs, with their epilogues."""
        return [stage for stage in self.in_order if isinstance(stage, Fusion)]

    @property
    def batched(self) -> list[Batched]:
        """The stages that are batched products."""
        return [stage for stage in self.in_order if isinstance(stage, Batched)]

    @property
    def subgraphs(self) -> list[Subgraph]:
        """The stages that are Inductor's."""
        return [stage for stage in self.in_order if isinstance(stage, Subgraph)]

    def joined(self, runs: Sequence[Callable[..., Sequence[Any]]]) -> Callable[..., list[Any]]:
        """Makes the function from the placeholders to the results, given one that runs each stage.

        It frees each value after its last use. It is written out as source, since a loop over the stages would take
        as long as a small product does.
        """
        known: dict[str, Any] = {}

        def named(value: Any) -> str:
            if isinstance(value, Node):
                return f"node_{value.name}"
            name = f"known_{len(known)}"
            known[name] = value
            return name

        def listed(values: Iterable[Any]) -> str:
            return ", ".join(map(named, values))

        last_reader = {node: stage for stage in self.in_order for node in stage.inputs if node not in self.results}
        lines = [f"def run_all({listed(self.placeholders)}):"]
        for run, stage in zip(runs, self.in_order, strict=True):
            lines.append(f"[{listed(stage.outputs)}] = {named(run)}({listed(stage.inputs)})")
            lines += [f"del {named(node)}" for node in set(stage.inputs) if node and last_reader.get(node) is stage]
        lines.append(f"return [{listed(self.results)}]")
        exec("\n    ".join(lines), known)
        return known["run_all"]


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Returns the decompositions that torch.compile applies, so that one matcher serves its graphs and export's."""
    composite = {op: steps for op, steps in torch.export.default_decompositions().items() if private.is_composite(op)}
    # Pooling's decomposition works only inside Inductor, and `reductions` knows the operator as it is.
    inductors = {op: steps for op, steps in private.inductor_decompositions().items() if "max_pool" not in str(op)}
    inductors.pop(torch.ops.aten.addmm.default, None)  # it would write a tiny Linear layer as a sum
    return composite | inductors


def type_of_products(model: nn.Module, inputs: tuple[Any, ...]) -> torch.dtype:
    """Returns the type whose products are ours: the half type of all the parameters and inputs, or else float32."""
    types = {tensor.dtype for tensor in (*model.parameters(), *leaves(inputs)) if tensor.is_floating_point()}
    return types.pop() if types in ({torch.bfloat16}, {torch.float16}) else torch.float32


def cut(module: GraphModule, dtype: torch.dtype) -> Stages:
    """Replaces each product in that type and its epilogue with one call, in place, and groups the nodes between."""
    graph = module.graph
    # A size that depends on the data cannot pass from one subgraph to the next, so all that follows is Inductor's.
    static = set(itertools.takewhile(lambda node: not free_symbols(node.meta.get("val")), graph.nodes))
    products: list[Fusion | Batched] = [*rewrite_batched(graph, static.__contains__, dtype)]
    products += rewrite(graph, static.__contains__, dtype)
    ours = {product.call: product for product in products}
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output") and not _picks_from(node, ours)]
    stages: list[Fusion | Batched | Subgraph] = []
    for is_ours, group in itertools.groupby(body, key=ours.__contains__):
        if is_ours:
            stages += [ours[node] for node in group]
        else:
            stages.append(Subgraph.of(module, list(group)))
    results: Any = graph.output_node().args[0]
    return Stages(graph.find_nodes(op="placeholder"), stages, list(results))


def _picks_from(node: Node, calls: dict[Node, Fusion | Batched]) -> bool:
    """True if the node takes one result of one of those calls."""
    return node.target is operator.getitem and node.args[0] in calls
