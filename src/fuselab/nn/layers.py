"""Defines the drop-in layers. Each offers its call to our kernels, and otherwise does what the plain layer does.

The tests of `is_scripting()` keep TorchScript from compiling the offer.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import is_scripting
from torch.nn import functional
from torch.nn.utils import parametrize

from fuselab import models
from fuselab.nn import dispatch, rule, traced
from fuselab.pytorch import private

M = TypeVar("M", bound=nn.Module)
# Some libraries replace these, and our kernels must then stand aside.
_LINEAR_FORWARD = nn.Linear.forward
_BATCHNORM_FORWARD = nn.BatchNorm1d.forward


class Linear(nn.Linear):
    """Computes what torch.nn.Linear does, on the tuned GEMM in both directions."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return functional.linear(input, self.weight, self.bias)
        else:
            if nn.Linear.forward is not _LINEAR_FORWARD:
                return nn.Linear.forward(self, input)
            # Module.__getattr__ is slow. Skipping it, where it would find these, pays for the offer in a small layer.
            own = private.parameter_table(self)
            shadowed = "weight" in self.__dict__ or "bias" in self.__dict__
            if type(self) is Linear and "weight" in own and "bias" in own and not shadowed:
                weight: Any = own["weight"]
                bias = own["bias"]
            else:
                weight, bias = self.weight, self.bias  # once each: a parametrization computes them
            kernels = traced if is_compiling() else dispatch.native
            y = kernels.linear(input, weight, bias)
            return functional.linear(input, weight, bias) if y is None else y


def _can_be_skipped(layer: nn.Module | None, kind: type[nn.Module]) -> bool:
    """True if a fused kernel may stand in for a call of this inner layer: nothing wraps, changes or watches it."""
    return (
        type(layer) is kind
        and not private.has_forward_hooks(layer)
        and "forward" not in layer.__dict__
        and nn.Linear.forward is _LINEAR_FORWARD
        and nn.BatchNorm1d.forward is _BATCHNORM_FORWARD
    )


def _tiny_product(x: Tensor, gemm: nn.Module) -> Tensor | None:
    """Computes an inner Linear layer on PyTorch's kernel if it is too small for ours, and nothing would see its call.

    Otherwise it returns None. Skipping `Module.__call__` wins back most of the time that these checks take.
    """
    if type(gemm) is not Linear or is_compiling() or not rule.is_too_small(x, gemm.out_features):
        return None
    if not _can_be_skipped(gemm, Linear) or private.has_backward_hooks(gemm):
        return None
    own = private.parameter_table(gemm)
    if "weight" in gemm.__dict__ or "bias" in gemm.__dict__ or "weight" not in own or "bias" not in own:
        return None
    return functional.linear(x, own["weight"], own["bias"])


class LinearSigmoidResidual(models.SigmoidResidual):
    """Computes `sigmoid(z) * scaling_factor + z`, where `z = Linear(x)`. Its state is `gemm.*`."""

    def __init__(self, in_features: int, out_features: int, scaling_factor: float = 2.0) -> None:
        super().__init__(in_features, out_features, scaling_factor)
        accelerate(self)

    def forward(self, x: Tensor) -> Tensor:
        gemm = self.gemm
        if not is_scripting():
            tiny = _tiny_product(x, gemm)
            if tiny is not None:
                return torch.sigmoid(tiny) * self.scaling_factor + tiny
            if _can_be_skipped(gemm, Linear):
                kernels = traced if is_compiling() else dispatch.native
                y = kernels.sigmoid_residual(x, gemm.weight, gemm.bias, self.scaling_factor)
                if y is not None:
                    return y
        z = gemm(x)  # TorchScript has no super()
        return torch.sigmoid(z) * self.scaling_factor + z


class LinearScaleBatchNorm(models.ScaleBatchNorm):
    """Computes `BatchNorm1d(Linear(x) * scale)`. Its state is `gemm.*`, `scale` and `bn.*`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        accelerate(self)

    def forward(self, x: Tensor) -> Tensor:
        gemm = self.gemm
        bn = self.bn
        if not is_scripting():
            tiny = _tiny_product(x, gemm)
            if tiny is not None:
                return bn(tiny * self.scale)
            fits = _can_be_skipped(gemm, Linear) and _can_be_skipped(bn, nn.BatchNorm1d) and bn.track_running_stats
            if fits and "parametrizations" not in private.child_table(self):  # or `scale` might be computed twice
                kernels = traced if is_compiling() else dispatch.native
                y = kernels.scale_batchnorm(
                    x, gemm.weight, gemm.bias, self.scale, bn.weight, bn.bias, bn.running_mean, bn.running_var,
                    bn.num_batches_tracked, bn.momentum, bn.eps, bn.training,
                )  # fmt: skip
                if y is not None:
                    return y
        return bn(gemm(x) * self.scale)


def _change_class(model: M, old: type[nn.Linear], new: type[nn.Linear]) -> M:
    """Makes each layer of exactly the class `old` one of `new`, keeping any parametrizations."""
    for module in model.modules():
        kind = type(module)
        if kind is old:
            module.__class__ = new
        elif kind.__bases__ == (old,) and kind.__module__ == parametrize.__name__:  # it makes a subclass on the fly
            module.__class__ = type(kind.__name__, (new,), dict(vars(kind)))
    return model


def accelerate(model: M) -> M:
    """Turns every torch.nn.Linear in the model into ours, in place, and returns the model.

    The layers stay the same objects, so parameters, ties, hooks and optimisers are untouched. Subclasses of
    torch.nn.Linear are left alone: they may compute something else.
    """
    return _change_class(model, nn.Linear, Linear)


def restore(model: M) -> M:
    """Undoes `accelerate`, in place, for tools that look for the exact type torch.nn.Linear. Returns the model."""
    return _change_class(model, Linear, nn.Linear)
