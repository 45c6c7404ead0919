"""Launches the Triton kernels. The three operators take what those of kernels/binding.cpp take."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton import language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fuselab.kernels.triton import batchnorm, split_gemm
from fuselab.pytorch.gpu import capability_of

TILE = 128


def _split(matrix: Tensor, depth: int) -> tuple[Any, ...]:
    """Splits a matrix into fp16 halves, and returns the six arguments that `split_gemm.gemm` takes for an operand."""
    rows, width = matrix.shape
    pitch = cdiv(width, 16) * 16
    block = min(4096, max(128, next_power_of_2(width)))
    hi, lo = (matrix.new_empty(rows, pitch, dtype=torch.float16) for _ in range(2))
    exponents = matrix.new_empty(rows, dtype=torch.int32)
    norms = matrix.new_empty(rows)
    underflows = matrix.new_empty(rows)
    warps = max(1, block // 512)
    split_gemm.split_rows[(rows,)](matrix, hi, lo, exponents, norms, underflows, width, pitch, block, num_warps=warps)
    halves = [TensorDescriptor(half, [rows, width], [pitch, 1], [TILE, depth]) for half in (hi, lo)]
    return matrix, *halves, exponents, norms, underflows


def _gemm(
    epilogue: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    factor: float = 0.0,
    scale: Tensor | None = None,
    statistics: tuple[Tensor, ...] | tuple[None, None] = (None, None),
) -> None:
    """Launches the GEMM twice: for all tiles, and then for those whose error bound the first launch found too large."""
    batch, width = x.shape
    out = len(weight)
    tiles = cdiv(batch, TILE) * cdiv(out, TILE)
    capability = capability_of(x.device)
    # Three stages of 64 columns take 192 KiB of shared memory, which most GPUs do not have.
    depth = 64 if capability == 90 else 32
    operands = *_split(x.contiguous(), depth), *_split(weight.contiguous(), depth), bias, y, batch, width, out
    left_over = x.new_empty(tiles, dtype=torch.int32)
    rest = factor, scale, *statistics, left_over, epilogue, TILE, depth
    fallback_type = tl.float64 if capability in (80, 90) else tl.float32  # only those have fast fp64
    for redo_in in (None, fallback_type):
        split_gemm.gemm[(tiles,)](*operands, *rest, redo_in, num_warps=8, num_stages=3)


def linear(kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Writes a Linear layer's output into y."""
    with torch.cuda.device_of(x):
        _gemm(split_gemm.LINEAR, x, weight, bias, y)


def sigmoid_residual(kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, factor: float) -> None:
    """Writes `sigmoid(z) * factor + z` into y, where z is the Linear layer's output."""
    with torch.cuda.device_of(x):
        _gemm(split_gemm.SIGMOID_RESIDUAL, x, weight, bias, y, factor=factor)


def scale_batchnorm(
    kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, scale: Tensor, gamma: Tensor, beta: Tensor,
    running_mean: Tensor, running_var: Tensor, batches_tracked: Tensor, momentum: float, eps: float, training: bool,
) -> None:  # fmt: skip
    """Writes `BatchNorm(z * scale)` into y. In training mode it also updates the buffers."""
    batch, out = y.shape
    with torch.cuda.device_of(x):
        if training:
            partials = tuple(x.new_empty(cdiv(batch, TILE), out) for _ in range(2))
            mean = x.new_empty(out)
            variance = x.new_empty(out)
            _gemm(split_gemm.SCALE, x, weight, bias, y, scale=scale, statistics=partials)
            buffers = running_mean, running_var, batches_tracked
            batchnorm.merge[(cdiv(out, 32),)](*partials, mean, variance, *buffers, batch, out, momentum, TILE, 32)
        else:
            mean, variance = running_mean, running_var
            _gemm(split_gemm.SCALE, x, weight, bias, y, scale=scale)
        batchnorm.normalise[(cdiv(batch, 16) * cdiv(out, 256),)](
            y, mean, variance, gamma, beta, batch, out, eps, 16, 256
        )
