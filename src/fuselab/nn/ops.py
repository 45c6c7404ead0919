"""Defines the layers as operators, `torch.ops.fuselab.*`, on float32 matrices.

An exported program calls one that follows autocast, as the plain layer does. A compiled graph calls its twin, `*_fp32`,
which ignores autocast: the graph's types are fixed, and its backward pass may still be called inside autocast.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from fuselab.nn import dispatch
from fuselab.pytorch import private

_library = torch.library.Library("fuselab", "DEF")


def _sigmoid_residual(
    linear: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, factor: float
) -> Tensor:
    z = linear(x, weight, bias)
    return torch.add(z, torch.sigmoid(z), alpha=factor)


def _scale_batchnorm(
    linear: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor, gamma: Tensor,
    beta: Tensor, running_mean: Tensor, running_var: Tensor, batches: Tensor, momentum: float, eps: float,
    training: bool,
) -> Tensor:  # fmt: skip
    z = linear(x, weight, bias) * scale
    if training:
        batches.add_(1)
    return functional.batch_norm(z, running_mean, running_var, gamma, beta, training, momentum, eps)


class _Linear(torch.autograd.Function):
    """The derivative that a compiler traces. Outside a graph, kernels/nn/linear.h has its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        return linear_fp32(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        if grad is None:
            return None, None, None
        product = functional.linear if torch.is_autocast_enabled(grad.device.type) else linear_fp32
        return (
            product(grad, weight.T, None) if for_x else None,
            product(grad.T, x.T, None) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def _register(name: str, arguments: str, native: str, in_steps: Callable[..., Tensor]) -> Any:
    """Defines an operator that ignores autocast, and returns it.

    `in_steps(linear, *args)` computes it from a Linear layer and PyTorch's own operators.
    """
    _library.define(
        f"{name}(Tensor x, Tensor weight, Tensor? bias{arguments}) -> Tensor", tags=torch.Tag.pt2_compliant_tag
    )
    packet = getattr(torch.ops.fuselab, name)

    def plain(*args: Any) -> Tensor:
        with private.without_autocast():
            return in_steps(functional.linear, *args)

    def compute(*args: Any) -> Tensor:
        with private.without_autocast():
            y = getattr(dispatch.native, native)(*args)
        return plain(*args) if y is None else y

    def differentiate(*args: Any) -> Tensor:
        if private.is_transforming():
            return plain(*args)
        if torch.is_grad_enabled() and private.any_requires_grad(*args):
            return in_steps(_Linear.apply, *args)
        with private.below_autograd():
            return packet.default(*args)

    _library.impl(name, compute, "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd")
    _library.impl(name, plain, "FuncTorchBatchedDecomposition")
    torch.library.register_fake(packet.default, lambda x, w, *_: x.new_empty(x.shape[0], w.shape[0]), lib=_library)
    register_flop_formula(packet)(lambda x, weight, *_, **__: 2 * x[0] * x[1] * weight[0])
    return packet.default


def _define(name: str, arguments: str, native: str, in_steps: Callable[..., Tensor]) -> tuple[Any, Any]:
    """Defines and returns the operator that follows autocast, and its twin that does not."""
    follows = _register(name, arguments, native, in_steps)
    for key in ("AutocastCPU", "AutocastCUDA"):
        _library.impl(name, partial(in_steps, functional.linear), key)
    return follows, _register(f"{name}_fp32", arguments, native, in_steps)


linear, linear_fp32 = _define("linear", "", "linear", lambda linear, *args: linear(*args))
linear_sigmoid_residual, linear_sigmoid_residual_fp32 = _define(
    "linear_sigmoid_residual", ", float factor", "sigmoid_residual", _sigmoid_residual
)
linear_scale_batchnorm, linear_scale_batchnorm_fp32 = _define(
    "linear_scale_batchnorm",
    ", Tensor scale, Tensor gamma, Tensor beta, Tensor(a6!) running_mean, Tensor(a7!) running_var, Tensor(a8!) batches"
    ", float momentum, float eps, bool training",
    "scale_batchnorm",
    _scale_batchnorm,
)
