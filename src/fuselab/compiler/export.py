"""Exports a model with torch.export and Inductor's decompositions, and cuts its graph at our GEMMs."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind, OutputKind

from fuselab.compiler import nodes
from fuselab.compiler.stages import Stages, cut, decompositions, type_of_products
from fuselab.pytorch import private


@dataclass(frozen=True)
class Exported:
    """A model's forward pass, in stages."""

    program: torch.export.ExportedProgram
    stages: Stages
    structure: private.TreeSpec  # of the model's output

    def _state_of(self, model: nn.Module) -> list[Any]:
        """Returns the model's tensor for each placeholder that is not an input."""

        def tensor(kind: InputKind, name: str) -> Any:
            held = _held(model, name)
            is_lifted = kind is InputKind.CONSTANT_TENSOR and not isinstance(held, torch.Tensor)
            return self.program.constants.get(name) if is_lifted else held

        specs = self.program.graph_signature.input_specs
        return [tensor(spec.kind, spec.target or "") for spec in specs if spec.kind is not InputKind.USER_INPUT]

    def forward_of(
        self, model: nn.Module, inputs: tuple[Any, ...], run: Callable[..., Sequence[Any]]
    ) -> Callable[..., Any]:
        """Makes a model's forward from a function of the placeholders, with the tensors that the model holds now.

        Any model and inputs that are built like the exported ones will do.
        """
        with_state = functools.partial(run, *self._state_of(model))
        if self.structure.is_leaf() and all(isinstance(given, torch.Tensor) for given in inputs):
            return lambda *given: with_state(*given)[0]  # flattening would take as long as a small product does
        return lambda *given: private.tree_unflatten(with_state(*private.tree_leaves(given)), self.structure)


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


def export(model: nn.Module, inputs: tuple[Any, ...]) -> Exported:
    """Exports a model for those inputs, and replaces each matrix product and its epilogue with one call."""
    program = torch.export.export(model, inputs, strict=False).run_decompositions(decompositions())
    graph = program.graph
    for check in graph.find_nodes(op="call_function", target=private.aten_assert_metadata):
        graph.erase_node(check)
    _write_back(program)
    _inline_numbers(program, model)
    stages = cut(program.graph_module, type_of_products(model, inputs))
    return Exported(program, stages, program.call_spec.out_spec)
