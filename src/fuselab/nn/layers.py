"""Drop-in layers. Whatever the kernels do not cover takes the plain layer's path, errors included.

Where a gradient is wanted, only the GEMM is ours: the backward pass needs values that a fused epilogue never stores.
"""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from fuselab import models
from fuselab.nn import ops

M = TypeVar("M", bound=nn.Module)


def _covered(x: Tensor, weight: Tensor, *others: Tensor | None) -> bool:
    tensors = [tensor for tensor in (x, weight, *others) if tensor is not None]
    return (
        x.device.type in ("cpu", "cuda")
        and not torch.is_autocast_enabled(x.device.type)
        and all(t.dtype == torch.float32 and t.device == x.device for t in tensors)
        and all(t.layout == torch.strided and not t.is_nested for t in tensors)
        and x.dim() >= 1
        and x.shape[-1] == weight.shape[1]
    )


def _wants_gradient(x: Tensor, layer: nn.Module) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in layer.parameters()))


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Linear(nn.Linear):
    """torch.nn.Linear, on the tuned GEMM in both directions."""

    def forward(self, input: Tensor) -> Tensor:
        if not _covered(input, self.weight, self.bias):
            return super().forward(input)
        return ops.linear(_as_matrix(input), self.weight, self.bias).view(*input.shape[:-1], self.weight.shape[0])


class LinearSigmoidResidual(models.SigmoidResidual):
    """z = Linear(x); sigmoid(z) * scaling_factor + z. Its state is `gemm.*`."""

    def __init__(self, in_features: int, out_features: int, scaling_factor: float = 2.0) -> None:
        super().__init__(in_features, out_features, scaling_factor)
        accelerate(self)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.gemm.weight, self.gemm.bias
        if _wants_gradient(x, self) or not _covered(x, weight, bias):
            return super().forward(x)
        y = ops.linear_sigmoid_residual(_as_matrix(x), weight, bias, self.scaling_factor)
        return y.view(*x.shape[:-1], weight.shape[0])


class LinearScaleBatchNorm(models.ScaleBatchNorm):
    """BatchNorm1d(Linear(x) * scale). Its state is `gemm.*`, `scale` and `bn.*`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        accelerate(self)

    def forward(self, x: Tensor) -> Tensor:
        bn = self.bn
        if type(bn) is not nn.BatchNorm1d or not (bn.affine and bn.track_running_stats) or bn.momentum is None:
            return super().forward(x)  # it was replaced, by SyncBatchNorm for one, or set up another way
        tensors = (x, self.gemm.weight, self.gemm.bias, self.scale, bn.weight, bn.bias, bn.running_mean, bn.running_var)
        if _wants_gradient(x, self) or not _covered(*tensors) or x.dim() != 2 or (bn.training and x.shape[0] < 2):
            return super().forward(x)
        return ops.linear_scale_batchnorm(*tensors, bn.num_batches_tracked, bn.momentum, bn.eps, bn.training)


def accelerate(model: M) -> M:
    """Turns every torch.nn.Linear in the model into ours, in place, and returns the model.

    The layers stay the same objects, so parameters, ties, hooks and optimisers are untouched. Subclasses of
    torch.nn.Linear are left alone: they may compute something else.
    """
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return model
