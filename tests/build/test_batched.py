"""Batched products on the tuned GEMM, with the strides and the broadcasting that einsum makes."""

import math

import pytest
import torch
from test_tuned import assert_fp32_accurate, sparse, spread

from fuselab.build import libraries

# Matrices, rows, in and out. On a Hopper GPU they take split-K, odd sizes, clusters, swapped operands and many waves.
SHAPES = [(2, 40, 2100, 132), (3, 75, 131, 67), (16, 500, 128, 512), (20, 1028, 72, 124), (700, 20, 12, 8)]
LAYOUTS = {
    "row-major": lambda stack: stack,
    "transposed": lambda stack: stack.mT.contiguous().mT,
    "batch innermost": lambda stack: stack.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "heads within rows": lambda stack: stack.transpose(0, 1).contiguous().transpose(0, 1),
    "one for all": lambda stack: stack[:1].expand_as(stack),
    "one for all, sliced": lambda stack: stack[:1].repeat_interleave(2, 2)[..., ::2].expand_as(stack),
    "overlapping": lambda stack: stack.as_strided(stack.shape, (4, stack.shape[2], 1)),
    "misaligned": lambda stack: torch.cat([stack.new_zeros(1), stack.flatten()])[1:].view_as(stack),
}


@pytest.fixture
def library(device):
    if device != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    with torch.device(device):
        yield libraries.operators("tuned", torch.device(device))


def operands(shape):
    matrices, rows, width, out = shape
    return torch.randn(matrices, rows, width), torch.randn(matrices, out, width)


def batched(library, x, weight):
    y = torch.full((*x.shape[:2], weight.shape[1]), math.nan)
    library.batched(x, weight, y)
    return y


def assert_accurate(library, x, weight):
    y = batched(library, x, weight)
    for index in {0, 1, len(x) // 2, len(x) - 1}:
        assert_fp32_accurate(y[index], x[index], weight[index])
    assert y.isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_layout_of_either_operand(library, shape, layout):
    x, weight = operands(shape)
    lay = LAYOUTS[layout]
    for pair in ((lay(x), weight), (x, lay(weight)), (lay(x), lay(weight))):
        assert_accurate(library, *pair)


@pytest.mark.parametrize("layout", ["row-major", "transposed"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_fallback_reads_each_matrixs_own_values(library, shape, layout):
    x, weight = operands(shape)
    sizes = spread(shape[2], 20)
    x[1], weight[1] = x[1] * sizes, weight[1] / sizes
    x[-1], weight[-1] = sparse(x[-1], 0.05), sparse(weight[-1], 0.05)
    x[-1, :3, :2] = weight[-1, :3, 4:6] = 1e-12
    assert_accurate(library, LAYOUTS[layout](x), LAYOUTS[layout](weight))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_nan_or_an_inf_stays_in_its_matrix(library, shape):
    x, weight = operands(shape)
    x[1, 0, 0], weight[1, 0, 1] = math.inf, math.nan
    torch.testing.assert_close(batched(library, x, weight), x @ weight.mT, rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.gpu
def test_more_matrices_than_a_grid_has_blocks():
    with torch.device("cuda:0"):
        assert_accurate(libraries.operators("tuned", torch.device("cuda:0")), *operands((65536 + 3, 4, 8, 4)))
