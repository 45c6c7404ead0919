"""A training step under torch.compile: the back end "fuselab" against Inductor, and the error of each gradient."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from fuselab.nn import compiler
from fuselab.report.notation import duration
from subjects import Subject
from wall_clock import median_seconds

COLUMNS = ["over Inductor", "error against float64", "eager's error"]


def _step(model: nn.Module, x: Tensor, gradient: Tensor) -> list[Tensor]:
    y = model(x)
    found = torch.autograd.grad(y, list(model.parameters()), gradient.to(y.dtype), allow_unused=True)
    return [y.detach(), *(one for one in found if one is not None)]


def _error(results: list[Tensor], truths: list[Tensor]) -> str:
    """Of the output, and of all the gradients together."""
    errors = torch.stack([(result - truth).norm() for result, truth in zip(results, truths, strict=True)])
    sizes = torch.stack([truth.norm() for truth in truths])
    return f"{errors[0] / sizes[0]:.1e}, {errors[1:].norm() / sizes[1:].norm():.1e}"


def row(subject: Subject) -> list[str]:
    """The errors are taken in eval mode, where no dropout draws, and the times in training mode."""
    torch.compiler.reset()
    model, x = subject.model.eval(), subject.x
    gradient = torch.randn_like(model(x))
    compiled = [torch.compile(model, backend=backend) for backend in ("inductor", compiler.backend)]
    truths = _step(copy.deepcopy(model).double(), x, gradient)
    errors = [_error(_step(one, x, gradient), truths) for one in (compiled[1], model)]  # type: ignore[arg-type]
    model.train()
    theirs, ours = median_seconds([partial(_step, one, x, gradient) for one in compiled], x.device.type, 0.03)  # type: ignore[arg-type]
    return [subject.name, f"{theirs / ours:.2f}x ({duration(1e3 * ours)})", *errors]
