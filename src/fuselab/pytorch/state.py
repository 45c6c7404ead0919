"""Finds and copies the tensors of any model."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fuselab.pytorch import closures
from fuselab.pytorch.tensors import cast


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """A model's tensors by name, each once: parameters, buffers, and those in plain attributes and closures."""
    others = ((name, value) for name, value in closures.reachable(model) if isinstance(value, Tensor))
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *others):
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def copy_of(model: nn.Module, dtype: torch.dtype | None = None, *, share: bool = False) -> nn.Module:
    """Copies a model, with its real numbers in `dtype` if one is given.

    With `share`, parameters that keep their type keep their memory. Buffers are always copied.
    """
    # A layer may hold the extension that has its kernel, which cannot be copied.
    held = (value for layer in model.modules() for value in vars(layer).values())
    copies: dict[int, Any] = {id(value): value for value in held if isinstance(value, ModuleType)}
    for tensor in state_of(model).values():
        if isinstance(tensor, nn.Parameter):
            copies[id(tensor)] = nn.Parameter(cast(tensor.data, dtype, share=share), tensor.requires_grad)
        else:
            copies[id(tensor)] = cast(tensor.detach(), dtype)
    return closures.deep_copy(model, copies)
