"""Every plan of the tuned CUDA GEMM gives the right answer, and not only the one that the cost model chooses."""

import re

import pytest
import torch
import torch.nn.functional as F
from test_batched import assert_accurate
from test_tuned import assert_fp32_accurate, linear, spread
from test_whole_batch import on_hopper, operands, ours, plain  # noqa: F401

from fuselab.build import libraries, plans
from fuselab.build.plans import Config, EpilogueKind, Method

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")

# No side is a whole number of tiles or steps. test_plans.py checks that together they have every kind of plan.
SHAPES = [(3, 1, 1), (33, 1027, 129), (127, 65, 260), (257, 333, 131), (516, 190, 132), (1004, 70, 508)]


@pytest.fixture
def library():
    return libraries.operators("tuned", GPU)


def configs_for(*shape, **more):
    sm_count = torch.cuda.get_device_properties(GPU).multi_processor_count
    return [plan.config for plan in plans.candidates(plans.describe(*shape, sm_count=sm_count, **more))]


@pytest.mark.parametrize("decades", [0, 12], ids=["randn", "through the fallback"])
@pytest.mark.parametrize("transposed", ["neither", "x", "weight", "x and weight"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_linear_layer(library, shape, transposed, decades):
    x, weight, bias, *_ = operands(*shape)
    columns = spread(x.shape[1], decades)
    x, weight = x * columns, weight / columns
    if "x" in transposed:
        x = x.T.contiguous().T
    if "weight" in transposed and len(weight) % 4 == 0:
        weight = weight.T.contiguous().T
    with_ones, with_bias = F.pad(x, (0, 1), value=1), torch.cat([weight, bias[:, None]], 1)
    for config in configs_for(*shape, x_transposed=not x.is_contiguous(), weight_transposed=not weight.is_contiguous()):
        print(config)  # pytest shows the last if it fails
        with plans.forced(config, GPU):
            assert_fp32_accurate(linear(library, x, weight, bias), with_ones, with_bias)


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_a_batched_product(library, shape):
    rows, width, out = shape
    x, weight = torch.randn(3, rows, width), torch.randn(3, out, width)
    for config in configs_for(*shape, matrices=3):
        print(config)
        with plans.forced(config, GPU):
            assert_accurate(library, x, weight)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_batchnorm_in_training_mode(shape):
    given = operands(*shape)
    expected = [result.float() for result in plain(*(one.double() for one in given))]
    for config in configs_for(*shape, epilogue=EpilogueKind.BATCHNORM_IN_TRAINING):
        print(config)
        with plans.forced(config, GPU):
            *results, count = ours(*given)
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
        assert count == 1


def test_the_forced_kernel_runs_and_afterwards_the_chosen_one(library):
    x, weight, *_ = operands(33, 101, 53)
    with torch.profiler.profile() as profiler:
        for tile_rows in (256, 64):
            with plans.forced(Config(Method.TILES, tile_rows, 1), GPU):
                linear(library, x, weight)
        linear(library, x, weight)
        torch.cuda.synchronize()
    names = " ".join(event.name for event in sorted(profiler.events(), key=lambda event: event.time_range.start))
    assert re.findall(r"split_gemm<\d+|small_gemm", names) == ["split_gemm<256", "split_gemm<64", "small_gemm"]


def test_a_config_that_is_no_candidate_is_refused(library):
    x, weight, *_ = operands(300, 101, 53)
    with plans.forced(Config(Method.SMALL), GPU), pytest.raises(ValueError, match="no candidate"):
        linear(library, x, weight)
