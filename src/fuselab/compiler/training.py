"""Traces a model's training step into a forward and a backward graph, as torch.compile does, and cuts each up."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fuselab.compiler.stages import Stages, cut, decompositions, type_of_products
from fuselab.pytorch import private

Run = Callable[..., Any]  # from a graph's placeholders to its results
Step = Callable[[nn.Module, tuple[Any, ...]], Any]


def _named_state(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _cut_a_copy(module: GraphModule, dtype: torch.dtype) -> Stages:
    """Leaves the graph as it is, since the tracer reads it again."""
    return cut(GraphModule(module, copy.deepcopy(module.graph)), dtype)


def _traced(template: nn.Module, compile_graph: Callable[..., Run], partition: Callable[..., Any]) -> Step:
    def call(state: dict[str, Tensor], inputs: tuple[Any, ...]) -> Any:
        return torch.func.functional_call(template, state, inputs)

    traced = private.with_compiled_derivative(call, compile_graph, partition, decompositions())
    return lambda model, inputs: traced(_named_state(model), inputs)


def differentiable(template: nn.Module, inputs: tuple[Any, ...], assemble: Callable[[Stages], Run]) -> Step:
    """Makes a function that calls any model like `template`, and runs both passes on what `assemble` makes of them.

    Each pass is traced when it first runs, for those shapes.
    """
    dtype = type_of_products(template, inputs)
    return _traced(template, lambda module, _: assemble(_cut_a_copy(module, dtype)), private.partition_as_inductor_does)


class _Partitioned(Exception):
    """Ends the tracing as soon as both graphs are known. They are its arguments."""


def both_passes(model: nn.Module, inputs: tuple[Any, ...]) -> list[Stages]:
    """Returns the stages of the forward and of the backward pass, and runs neither."""

    def partition(*args: Any, **kwargs: Any) -> NoReturn:
        raise _Partitioned(*private.partition_as_inductor_does(*args, **kwargs))

    try:
        with torch.enable_grad():
            _traced(model, lambda module, _: module.forward, partition)(model, inputs)
    except _Partitioned as graphs:
        return [_cut_a_copy(graph, type_of_products(model, inputs)) for graph in graphs.args]
    raise ValueError("no output has a gradient")
