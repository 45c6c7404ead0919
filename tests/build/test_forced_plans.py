"""Every plan of the tuned CUDA GEMM gives the right answer, and not only the one that the cost model chooses."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from test_batched import assert_accurate
from test_tuned import assert_fp32_accurate, linear, spread
from test_whole_batch import on_hopper, operands, ours, plain  # noqa: F401

from epilogues import Gates, Norms
from fuselab.build import libraries, plans
from fuselab.build.plans import Config, EpilogueKind, Method
from fuselab.variants import traced
from profiled import assert_same

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")

# No side is a whole number of tiles or steps. test_plans.py checks that together they have every kind of plan.
SHAPES = [(3, 1, 1), (33, 1027, 129), (127, 65, 260), (257, 333, 131), (516, 190, 132), (1004, 70, 508)]
# The last is the gate's width. An odd one has no transposed weight, and so allows the small kernel.
GATE_SHAPES = [(33, 1028, 129), (37, 101, 53), (257, 332, 131), (516, 192, 126)]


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
    for config in configs_for(*shape, epilogue=EpilogueKind.NORMALISING):
        print(config)
        with plans.forced(config, GPU):
            *results, count = ours(*given)
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
        assert count == 1


def assert_every_plan_is_right(model, inputs, configs):
    """Compares a traced model's outputs and buffers with those in float64, starting from the same buffers each time."""
    exact = copy.deepcopy(model).double()
    expected = [result.float() for result in (*exact(*(given.double() for given in inputs)), *exact.buffers())]
    for config in configs:
        print(config)
        own = copy.deepcopy(model)
        with plans.forced(config, GPU):
            results = traced.compose(own, "tuned", "tuned", "inside")(*inputs)
        assert_same([*results, *(buffer.float() for buffer in own.buffers())], expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_traced_epilogues_that_normalise(shape, no_grad):
    rows, depth, width = shape
    configs = configs_for(*shape, epilogue=EpilogueKind.NORMALISING, weight_transposed=width % 4 == 0)
    assert_every_plan_is_right(Norms(depth, width), (torch.randn(rows, depth), torch.randn(rows, width)), configs)


@pytest.mark.slow
@pytest.mark.parametrize("decades", [0, 12], ids=["randn", "through the fallback"])
@pytest.mark.parametrize("shape", GATE_SHAPES, ids=str)
def test_gates(shape, decades, no_grad):
    rows, depth, width = shape
    model, columns = Gates(depth, width), spread(depth, decades)
    for weight in (*(layer.weight for layer in model.layers), model.weights.mT):
        weight /= columns
    configs = configs_for(rows, depth, 2 * width, epilogue=EpilogueKind.GATE, weight_transposed=width % 2 == 0)
    assert_every_plan_is_right(model, (torch.randn(rows, depth) * columns, torch.randn(rows, width)), configs)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "passes"), [((300, 72, 262), 1), ((300, 73, 262), 2), ((16, 73, 31), 0)], ids=str)
def test_a_gate_follows_as_a_pass_only_if_its_halves_are_no_aligned_rows(shape, passes, no_grad):
    rows, depth, width = shape
    forward = traced.compose(Gates(depth, width), "tuned", "tuned", "inside")
    inputs = torch.randn(rows, depth), torch.randn(rows, width)
    forward(*inputs)
    with torch.profiler.profile() as profiler:
        forward(*inputs)
        torch.cuda.synchronize()
    assert sum("gate_pass" in event.name for event in profiler.events()) == passes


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
