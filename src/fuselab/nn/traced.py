"""Stands in for the C++ dispatcher while torch.compile or torch.export follows a layer's code.

Like the dispatcher's functions, these return None where PyTorch is to compute the result.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fuselab.nn import ops, rule
from fuselab.pytorch import private


@private.runs_while_tracing
def guarded_setting() -> str:
    """Returns the value of FUSELAB_KERNELS, and has Dynamo compile the current frame again when that changes."""
    if private.TracingContext.try_get() and not torch.compiler.is_exporting():
        private.guard_on_result_of("fuselab.nn.rule.setting")
    return rule.setting()


@private.runs_while_tracing
def _is_exporting() -> bool:
    """True under torch.export. If Dynamo followed torch 2.11's own function, it would say so when compiling too."""
    return torch.compiler.is_exporting()


@private.runs_while_tracing
def _is_faster(device: torch.device, sizes: list[int], has_epilogue: bool) -> bool:
    """True if the dispatch heuristic gives our kernels a product with that batch, in and out."""
    product = rule.Product(*sizes, matrices=1, indirect=True, has_epilogue=has_epilogue)
    return not torch.onnx.is_in_onnx_export() and not rule.objection(product, device)


def _is_ours(x: Any, weight: Any, *per_feature: Any, has_epilogue: bool = False) -> bool:
    """True if our kernels are faster for these operands, and nothing could tell them from PyTorch's."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it imports sympy

    if guarded_setting() == "never":
        return False
    tensors = [x, weight, *per_feature]
    if not all(type(t) in (Tensor, nn.Parameter, private.FakeTensor) for t in tensors):
        return False
    if not all(t.dtype == torch.float32 and t.device == x.device and t.layout == torch.strided for t in tensors):
        return False
    if x.is_nested or x.dim() < 1 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        return False
    if any(t.shape != weight.shape[:1] for t in per_feature) or nn.functional.linear is not private.original_linear:
        return False
    modes = private.function_modes() if torch.compiler.is_dynamo_compiling() else []
    if x.device.type not in ("cpu", "cuda") or any(type(mode) is not private.DeviceContext for mode in modes):
        return False
    sizes = [int(n) if has_static_value(n) else rule.ANY_SIZE for n in (math.prod(x.shape[:-1]), *weight.shape[::-1])]
    return not torch.is_autocast_enabled(x.device.type) and _is_faster(x.device, sizes, has_epilogue)


def _can_fuse(x: Any, weight: Any, bias: Any, *per_feature: Any) -> bool:
    """True if the product is ours and no gradient is wanted. A fused epilogue does not store what that needs."""
    tensors = [x, weight, *per_feature] if bias is None else [x, weight, bias, *per_feature]
    is_ours = _is_ours(*tensors, has_epilogue=True)
    return is_ours and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def _on_rows(operator: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """Calls an operator, which takes a matrix, on an x of any rank."""
    if x.dim() == 2:
        return operator(x, weight, *rest)
    return operator(x.reshape(-1, x.shape[-1]), weight, *rest).view(*x.shape[:-1], weight.shape[0])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Records a Linear layer as our operator."""
    ours = _is_ours(x, weight) if bias is None else _is_ours(x, weight, bias)
    operator = ops.linear if _is_exporting() else ops.linear_fp32
    return _on_rows(operator, x, weight, bias) if ours else None


def sigmoid_residual(x: Tensor, weight: Tensor, bias: Tensor | None, factor: Any) -> Tensor | None:
    """Records `LinearSigmoidResidual` as one operator."""
    ours = isinstance(factor, (int, float)) and _can_fuse(x, weight, bias)
    operator = ops.linear_sigmoid_residual if _is_exporting() else ops.linear_sigmoid_residual_fp32
    return _on_rows(operator, x, weight, bias, factor) if ours else None


def scale_batchnorm(x: Tensor, *args: Any) -> Tensor | None:
    """Records `LinearScaleBatchNorm` as one operator. The arguments are that operator's."""
    *tensors, batches, momentum, _, training = args
    ours = batches is not None and isinstance(momentum, (int, float)) and _can_fuse(x, *tensors) and x.dim() == 2
    operator = ops.linear_scale_batchnorm if _is_exporting() else ops.linear_scale_batchnorm_fp32
    return operator(x, *args) if ours and (not training or x.shape[0] > 1) else None
