"""Finds and converts the tensors of any model, its inputs and its outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from fuselab.reference import closures
from fuselab.reference.layout import copy_with_layout
from fuselab.spec.terms import Precision
from fuselab.spec.workloads import Case

T = TypeVar("T")
DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}  # of the half classes


class Problem(NamedTuple):
    model: nn.Module
    inputs: tuple[Any, ...]
    arguments: tuple[Any, ...]  # that the model was built with
    case: Case
    without_dropout: bool = False  # the reference has dropout, and it is switched off


def leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def mapped(change: Callable[[Tensor], Tensor], tree: T) -> T:
    return _pytree.tree_map_only(Tensor, change, tree)


def share_memory(one: Tensor, other: Tensor) -> bool:
    return one.layout == other.layout == torch.strided and one.untyped_storage() is other.untyped_storage()


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """A model's tensors by name, each once: parameters, buffers, and those in plain attributes and closures."""
    others = ((name, value) for name, value in closures.reachable(model) if isinstance(value, Tensor))
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *others):
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def cast(tensor: Tensor, dtype: torch.dtype | None, *, share: bool = False) -> Tensor:
    """Only real numbers change their type."""
    return tensor.to(dtype if dtype and tensor.is_floating_point() else tensor.dtype, copy=not share)


def copy_inputs(inputs: T, dtype: torch.dtype | None = None) -> T:
    """Copies each tensor with its layout. Real numbers get `dtype`, if one is given."""
    return mapped(lambda x: copy_with_layout(x, dtype if x.is_floating_point() else None), inputs)


def copy_of(model: nn.Module, dtype: torch.dtype | None = None, *, share: bool = False) -> nn.Module:
    """With `share`, parameters that keep their type keep their memory. Buffers are always copied."""
    made: dict[int, Any] = {
        id(tensor): nn.Parameter(cast(tensor.data, dtype, share=share), tensor.requires_grad)
        if isinstance(tensor, nn.Parameter)
        else cast(tensor, dtype)
        for tensor in state_of(model).values()
    }
    return closures.deep_copy(model, made)


def outputs_of(output: Any) -> dict[str, Tensor]:
    found = leaves(output)
    return {"output" if len(found) == 1 else f"output {place}": tensor for place, tensor in enumerate(found)}


def results_of(model: nn.Module, output: Any) -> dict[str, Tensor]:
    """The outputs and the buffers: all that a call produces."""
    return outputs_of(output) | dict(model.named_buffers())


def is_output(name: str) -> bool:
    return name.partition(" ")[0] == "output"
