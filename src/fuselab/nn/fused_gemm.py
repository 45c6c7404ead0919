"""Computes the products that the back end puts in a compiled graph: one with its epilogue, and a batched one."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fuselab.compiler import launch, rewrite
from fuselab.compiler.program import Program, decoded
from fuselab.nn import dispatch
from fuselab.nn.failures import is_out_of_memory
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
    # A backward graph may be called inside autocast, and its types were fixed when it was compiled.
    with private.without_autocast():
        if dispatch.load().takes_fused(x, weight):
            try:
                return built(decoded(program), kernel_for(weight), x.device)(x, weight, bias, *operands)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        return built(decoded(program), None, x.device)(x, weight, bias, *operands)


def _batched(left: Tensor, right: Tensor) -> Tensor:
    y = dispatch.load().bmm(left, right)
    with private.without_autocast():
        return torch.bmm(left, right) if y is None else y


def _updating(
    program: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor], buffers: Sequence[Tensor]
) -> Tensor:
    return _all_results(program, x, weight, bias, [*operands, *buffers])[0]


rewrite.library.impl("gemm.updating", _updating, "CompositeExplicitAutograd")
rewrite.library.impl("bmm", _batched, "CompositeExplicitAutograd")
rewrite.library.impl("gemm.several", _all_results, "CompositeExplicitAutograd")
rewrite.library.impl("gemm", lambda *args: _all_results(*args)[0], "CompositeExplicitAutograd")
