"""Measures the errors of a training step against float64."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subjects import Subject


def step(model: Any, x: Tensor, gradient: Tensor) -> list[Tensor]:
    """Runs the forward and the backward pass, and returns the output and then the gradients."""
    y = model(x)
    sources = [one for one in (x, *model.parameters()) if one.requires_grad]
    found = torch.autograd.grad(y, sources, gradient.to(y.dtype), allow_unused=True)
    return [y.detach(), *(one for one in found if one is not None)]


def truths_of(subject: Subject, gradient: Tensor) -> list[Tensor]:
    """Runs a step in float64."""
    x = subject.x.double() if subject.x.is_floating_point() else subject.x
    return step(copy.deepcopy(subject.model).double(), x, gradient)


def relative_errors(results: Sequence[Tensor], truths: Sequence[Tensor]) -> str:
    """Formats the error of the output, and that of all the gradients together, in norm."""
    errors = torch.stack([(result - truth).norm() for result, truth in zip(results, truths, strict=True)])
    sizes = torch.stack([truth.norm() for truth in truths])
    return f"{errors[0] / sizes[0]:.1e}, {errors[1:].norm() / sizes[1:].norm():.1e}"
