"""Traces a model with torch.export and Inductor's decompositions, and cuts its graph at our GEMMs."""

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
from fuselab.compiler.rewrite import Fusion, rewrite
from fuselab.pytorch import private


@dataclass(frozen=True, eq=False)
class Stretch:
    """The nodes between two of our GEMMs, as a graph of their own."""

    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    work: list[Node]  # those that are more than a view

    @classmethod
    def of(cls, root: GraphModule, own: Sequence[Node]) -> "Stretch":
        graph, members = Graph(), set(own)
        inputs = list(dict.fromkeys(given for node in own for given in node.all_input_nodes if given not in members))
        outputs = [node for node in own if not members.issuperset(node.users)]
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in own:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.pop("unbacked_bindings", None)  # the symbols of this trace mean nothing in the next
        graph.output(tuple(copies[node] for node in outputs))
        calls = (node for node in own if node.op == "call_function" and node.target is not operator.getitem)
        return cls(
            GraphModule(root, graph), inputs, outputs, [n for n in calls if nodes.operator_of(n) not in nodes.VIEWS]
        )


@dataclass(frozen=True)
class Exported:
    """Its stages, in order, take the placeholders' values to the results'."""

    program: torch.export.ExportedProgram
    placeholders: list[Node]
    stages: list[Fusion | Stretch]
    results: list[Any]
    structure: private.TreeSpec  # of the model's output

    @property
    def fusions(self) -> list[Fusion]:
        return [stage for stage in self.stages if isinstance(stage, Fusion)]

    def state_getters(self, model: nn.Module) -> list[Callable[[], Any]]:
        """For the placeholders before the inputs'. Any model that is built like the traced one will do."""

        def getter(kind: InputKind, name: str) -> Callable[[], Any]:
            if kind is InputKind.CONSTANT_TENSOR and not isinstance(_held(model, name), torch.Tensor):
                return functools.partial(self.program.constants.get, name)
            path, _, attribute = name.rpartition(".")
            return functools.partial(getattr, model.get_submodule(path), attribute)

        specs = self.program.graph_signature.input_specs
        return [getter(spec.kind, spec.target or "") for spec in specs if spec.kind is not InputKind.USER_INPUT]

    def output_of(self, flat: Sequence[Any]) -> Any:
        return private.tree_unflatten(flat, self.structure)


def _held(model: nn.Module, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(name)(model)


def _write_back(program: torch.export.ExportedProgram) -> None:
    """Export returns a changed buffer or input beside the outputs. This copies it into place instead."""
    graph, signature = program.graph, program.graph_signature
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
    """torch.tensor(3.0) in `forward` lies on the CPU, where a GPU's epilogue could not read it."""
    for placeholder, name in program.graph_signature.inputs_to_lifted_tensor_constants.items():
        value = program.constants[name]
        if isinstance(value, torch.Tensor) and value.is_cpu and not value.dim() and _held(model, name) is None:
            for user in program.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
                if user.all_input_nodes[0].name == placeholder:
                    user.target, user.args = torch.ops.aten.full.default, ([], value.item())
                    user.kwargs = {"dtype": value.dtype, "device": value.device}


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Those that torch.compile applies, so that one matcher serves both: composite operators', and Inductor's."""
    composite = {op: rule for op, rule in torch.export.default_decompositions().items() if private.is_composite(op)}
    inductors = {op: rule for op, rule in private.inductor_decompositions().items() if "max_pool" not in str(op)}
    return composite | inductors  # pooling's rule works only inside Inductor, and `reductions` knows it as it is


def export(model: nn.Module, inputs: tuple[Any, ...]) -> Exported:
    program = torch.export.export(model, inputs, strict=False).run_decompositions(_decompositions())
    root, graph = program.graph_module, program.graph
    for check in graph.find_nodes(op="call_function", target=private.aten_assert_metadata):
        graph.erase_node(check)
    _write_back(program)
    _inline_numbers(program, model)
    # A size that depends on the data cannot pass from one stretch to the next, so all that follows one is Inductor's.
    static = set(itertools.takewhile(lambda node: not free_symbols(node.meta.get("val")), graph.nodes))
    ours = {fusion.call: fusion for fusion in rewrite(graph, static.__contains__)}
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output") and not _picks_from(node, ours)]
    stages: list[Fusion | Stretch] = []
    for is_ours, group in itertools.groupby(body, key=ours.__contains__):
        run = list(group)
        stages += [ours[node] for node in run] if is_ours else [Stretch.of(root, run)]
    placeholders, results = graph.find_nodes(op="placeholder"), list(graph.output_node().args[0])
    return Exported(program, placeholders, stages, results, program.call_spec.out_spec)


def _picks_from(node: Node, calls: dict[Node, Fusion]) -> bool:
    return node.target is operator.getitem and node.args[0] in calls
