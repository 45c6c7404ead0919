"""Computes the operator that the back end puts in a compiled graph: a product together with its epilogue."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fuselab.compiler import launch, rewrite
from fuselab.compiler.program import Program, decoded
from fuselab.nn import dispatch
from fuselab.pytorch import private


@functools.cache
def built(program: Program, kernel: str | None, device: torch.device) -> launch.Launch:
    """Builds the epilogue into that kernel of ours or, with no kernel, as a pass that follows PyTorch's GEMM.

    Each is a build of its own, so that a later process finds it whichever graphs it takes from Inductor's cache.
    """
    if kernel:
        return launch.inside([program], kernel, "tuned", device)[0]
    return launch.after([program], None, "tuned", device, fused=True)[0]


def kernel_for(weight: Tensor) -> str:
    """Names the form of the tuned GEMM that suits the weight's layout."""
    return "transposed" if launch.reads_transposed(weight) else "tuned"


def _all_results(
    program: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]
) -> list[Tensor]:
    """Runs our GEMM, or PyTorch's where a dynamic size turns out too small for ours or its workspace does not fit."""
    kernel = kernel_for(weight)
    x_transposed = not x.is_contiguous()
    weight_transposed = kernel == "transposed"
    # A backward graph may be called inside autocast, and its types were fixed when it was compiled.
    with private.without_autocast():
        if dispatch.load().is_faster(x.device, *x.shape, len(weight), x_transposed, weight_transposed):
            try:
                return built(decoded(program), kernel, x.device)(x, weight, bias, *operands)
            except RuntimeError as error:
                if not dispatch.is_out_of_memory(error):
                    raise
        return built(decoded(program), None, x.device)(x, weight, bias, *operands)


rewrite.library.impl("gemm.several", _all_results, "CompositeExplicitAutograd")
rewrite.library.impl("gemm", lambda *args: _all_results(*args)[0], "CompositeExplicitAutograd")
