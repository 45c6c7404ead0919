"""Times a training step under the back end "fuselab" against Inductor, and measures the errors of both passes."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.nn import compiler
from fuselab.report.notation import duration
from subjects import Subject
from wall_clock import median_seconds

COLUMNS = ["over Inductor", "error against float64", "eager's error"]


def _step(model: Any, x: Tensor, gradient: Tensor) -> list[Tensor]:
    """Runs the forward and the backward pass, and returns the output and then the gradients."""
    y = model(x)
    found = torch.autograd.grad(y, list(model.parameters()), gradient.to(y.dtype), allow_unused=True)
    return [y.detach(), *(one for one in found if one is not None)]


def _error(results: list[Tensor], truths: list[Tensor]) -> str:
    """Formats the relative error of the output, and that of all the gradients together."""
    errors = torch.stack([(result - truth).norm() for result, truth in zip(results, truths, strict=True)])
    sizes = torch.stack([truth.norm() for truth in truths])
    return f"{errors[0] / sizes[0]:.1e}, {errors[1:].norm() / sizes[1:].norm():.1e}"


def row(subject: Subject) -> list[str]:
    """Measures one model. The errors are taken in eval mode, where no dropout draws, and the times in training mode."""
    torch.compiler.reset()
    model = subject.model.eval()
    x = subject.x
    gradient = torch.randn_like(model(x))
    with_inductor = torch.compile(model, backend="inductor")
    with_ours = torch.compile(model, backend=compiler.backend)
    truths = _step(copy.deepcopy(model).double(), x, gradient)
    errors = [_error(_step(one, x, gradient), truths) for one in (with_ours, model)]
    model.train()
    calls = [partial(_step, one, x, gradient) for one in (with_inductor, with_ours)]
    theirs, ours = median_seconds(calls, x.device.type, burst_s=0.03)
    return [subject.name, f"{theirs / ours:.2f}x ({duration(1e3 * ours)})", *errors]
