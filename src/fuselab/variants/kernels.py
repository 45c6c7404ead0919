"""Puts a GEMM and an epilogue from a kernel library together."""

from collections.abc import Callable

from torch import Tensor, nn

from fuselab.build import libraries
from fuselab.models import ScaleBatchNorm, SigmoidResidual


def compose(
    model: SigmoidResidual | ScaleBatchNorm, library: str, gemm: str | None, epilogue: str | None
) -> Callable[[Tensor], Tensor]:
    """Makes the forward of a built-in model from the kernels of those names.

    Without a `gemm` it uses the library's. Without an `epilogue` that runs inside the GEMM.
    """
    weight, bias = model.gemm.weight, model.gemm.bias
    operators = libraries.operators(library, weight.device)
    if isinstance(model, SigmoidResidual):
        operator = operators.sigmoid_residual
        rest = (model.scaling_factor,)
    else:
        bn = model.bn
        buffers = (bn.running_mean, bn.running_var, bn.num_batches_tracked)
        operator = operators.scale_batchnorm
        rest = (model.scale, bn.weight, bn.bias, *buffers, bn.momentum, bn.eps, bn.training)  # type: ignore[assignment]

    def forward(x: Tensor) -> Tensor:
        y = x.new_empty(len(x), len(weight)) if gemm else nn.functional.linear(x, weight, bias)
        if gemm and epilogue:
            operators.linear(gemm, x, weight, bias, y)
        operator(epilogue or gemm, x, weight, bias, y, *rest)
        return y

    return forward
