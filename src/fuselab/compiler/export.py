"""Exports a model with torch.export and Inductor's decompositions, and cuts its graph at our GEMMs."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuselab.compiler import nodes
from fuselab.compiler.rewrite import Batched, Fusion, rewrite, rewrite_batched
from fuselab.pytorch import private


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
class Exported:
    """A model, cut into our GEMMs and the subgraphs between them. The stages run in order."""

    program: torch.export.ExportedProgram
    placeholders: list[Node]
    stages: list[Fusion | Batched | Subgraph]
    results: list[Any]
    structure: private.TreeSpec  # of the model's output

    @property
    def fusions(self) -> list[Fusion]:
        """The stages that are our GEMMs."""
        return [stage for stage in self.stages if isinstance(stage, Fusion)]

    @property
    def batched(self) -> list[Batched]:
        """The stages that are batched products."""
        return [stage for stage in self.stages if isinstance(stage, Batched)]

    def state_getters(self, model: nn.Module) -> list[Callable[[], Any]]:
        """Makes a function that reads the model's tensor for each placeholder that is not an input.

        Any model that is built like the exported one will do.
        """

        def getter(kind: InputKind, name: str) -> Callable[[], Any]:
            if kind is InputKind.CONSTANT_TENSOR and not isinstance(_held(model, name), torch.Tensor):
                return functools.partial(self.program.constants.get, name)
            path, _, attribute = name.rpartition(".")
            return functools.partial(getattr, model.get_submodule(path), attribute)

        specs = self.program.graph_signature.input_specs
        return [getter(spec.kind, spec.target or "") for spec in specs if spec.kind is not InputKind.USER_INPUT]

    def output_of(self, flat: Sequence[Any]) -> Any:
        """Puts the results' values into the structure that the model returns."""
        return private.tree_unflatten(flat, self.structure)


def _held(model: nn.Module, name: str) -> Any:
    """Returns the model's attribute of that dotted name, or None."""
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(name)(model)
    return None


def _write_back(program: torch.export.ExportedProgram) -> None:
    """Copies each changed buffer or input into place. Export would return it beside the outputs."""
    graph = program.graph
    signature = program.graph_signature
    by_name = {
        spec.target or spec.arg.name: node
        for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    }
    end = graph.output_node()
    returned = list(zip(signature.output_specs, end.args[0], strict=True))
    for spec, value in returned:
        if spec.kind is not OutputKind.USER_OUTPUT:
            nodes.insert(end, torch.ops.aten.copy_.default, by_name[spec.target], value, like=value)
    end.args = (tuple(value for spec, value in returned if spec.kind is OutputKind.USER_OUTPUT),)


def _inline_numbers(program: torch.export.ExportedProgram, model: nn.Module) -> None:
    """Makes a literal of each torch.tensor(3.0) in `forward`. It lies on the CPU, where a GPU could not read it."""
    for placeholder, name in program.graph_signature.inputs_to_lifted_tensor_constants.items():
        value = program.constants[name]
        if not isinstance(value, torch.Tensor) or not value.is_cpu or value.dim() or _held(model, name) is not None:
            continue
        for user in program.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
            if user.all_input_nodes[0].name == placeholder:
                user.target = torch.ops.aten.full.default
                user.args = ([], value.item())
                user.kwargs = {"dtype": value.dtype, "device": value.device}


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Returns the decompositions that torch.compile applies, so that one matcher serves its graphs and export's."""
    composite = {op: steps for op, steps in torch.export.default_decompositions().items() if private.is_composite(op)}
    # Pooling's decomposition works only inside Inductor, and `reductions` knows the operator as it is.
    inductors = {op: steps for op, steps in private.inductor_decompositions().items() if "max_pool" not in str(op)}
    return composite | inductors


def export(model: nn.Module, inputs: tuple[Any, ...]) -> Exported:
    """Exports a model for those inputs, and replaces each matrix product and its epilogue with one call."""
    program = torch.export.export(model, inputs, strict=False).run_decompositions(_decompositions())
    graph = program.graph
    for check in graph.find_nodes(op="call_function", target=private.aten_assert_metadata):
        graph.erase_node(check)
    _write_back(program)
    _inline_numbers(program, model)
    # A size that depends on the data cannot pass from one subgraph to the next, so all that follows is Inductor's.
    static = set(itertools.takewhile(lambda node: not free_symbols(node.meta.get("val")), graph.nodes))
    products: list[Fusion | Batched] = [*rewrite_batched(graph, static.__contains__)]
    products += rewrite(graph, static.__contains__)
    ours = {product.call: product for product in products}
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output") and not _picks_from(node, ours)]
    stages: list[Fusion | Batched | Subgraph] = []
    for is_ours, group in itertools.groupby(body, key=ours.__contains__):
        if is_ours:
            stages += [ours[node] for node in group]
        else:
            stages.append(Subgraph.of(program.graph_module, list(group)))
    placeholders = graph.find_nodes(op="placeholder")
    results = list(graph.output_node().args[0])
    return Exported(program, placeholders, stages, results, program.call_spec.out_spec)


def _picks_from(node: Node, calls: dict[Node, Fusion | Batched]) -> bool:
    """True if the node takes one result of one of those calls."""
    return node.target is operator.getitem and node.args[0] in calls
