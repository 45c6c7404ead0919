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
    rows, width = matrix.shape
    pitch, block = cdiv(width, 16) * 16, min(4096, max(128, next_power_of_2(width)))
    hi, lo = (matrix.new_empty(rows, pitch, dtype=torch.float16) for _ in range(2))
    facts = matrix.new_empty(rows, dtype=torch.int32), matrix.new_empty(rows), matrix.new_empty(rows)
    split_gemm.split_rows[(rows,)](matrix, hi, lo, *facts, width, pitch, block, num_warps=max(1, block // 512))
    return matrix, *(TensorDescriptor(half, [rows, width], [pitch, 1], [TILE, depth]) for half in (hi, lo)), *facts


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
    (batch, width), out = x.shape, len(weight)
    # Three stages of 64 columns take 192 KiB of shared memory, which most GPUs do not have.
    capability, tiles = capability_of(x.device), cdiv(batch, TILE) * cdiv(out, TILE)
    depth = 64 if capability == 90 else 32
    operands = *_split(x.contiguous(), depth), *_split(weight.contiguous(), depth), bias, y, batch, width, out
    rest = factor, scale, *statistics, x.new_empty(tiles, dtype=torch.int32), epilogue, TILE, depth
    for redo_in in (None, tl.float64 if capability in (80, 90) else tl.float32):  # only those have fast fp64
        split_gemm.gemm[(tiles,)](*operands, *rest, redo_in, num_warps=8, num_stages=3)


def linear(kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    with torch.cuda.device_of(x):
        _gemm(split_gemm.LINEAR, x, weight, bias, y)


def sigmoid_residual(kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, factor: float) -> None:
    with torch.cuda.device_of(x):
        _gemm(split_gemm.SIGMOID_RESIDUAL, x, weight, bias, y, factor=factor)


def scale_batchnorm(
    kernel: str, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, scale: Tensor, gamma: Tensor, beta: Tensor,
    running_mean: Tensor, running_var: Tensor, batches_tracked: Tensor, momentum: float, eps: float, training: bool,
) -> None:  # fmt: skip
    batch, out = y.shape
    with torch.cuda.device_of(x):
        if training:
            partials = tuple(x.new_empty(cdiv(batch, TILE), out) for _ in range(2))
            mean, variance = x.new_empty(out), x.new_empty(out)
            _gemm(split_gemm.SCALE, x, weight, bias, y, scale=scale, statistics=partials)
            buffers = running_mean, running_var, batches_tracked
            batchnorm.merge[(cdiv(out, 32),)](*partials, mean, variance, *buffers, batch, out, momentum, TILE, 32)
        else:
            mean, variance = running_mean, running_var
            _gemm(split_gemm.SCALE, x, weight, bias, y, scale=scale)
        batchnorm.normalise[(cdiv(batch, 16) * cdiv(out, 256),)](
            y, mean, variance, gamma, beta, batch, out, eps, 16, 256
        )
