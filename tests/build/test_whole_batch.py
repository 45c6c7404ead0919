"""The tuned CUDA kernel's BatchNorm in training mode, where tiles wait for each other's statistics."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from fuselab.build import libraries
from fuselab.testing import assert_correct

pytestmark = pytest.mark.gpu

# On a Hopper GPU of 132 multiprocessors. The value is the height of the tiles, or None for a second pass.
SHAPES = {
    (30, 4160, 300): 32,  # one tile down, with split-K
    (100, 70, 20000): 128,  # one tile down, in two waves
    (792, 1100, 701): 128,  # the last split to arrive does the waiting
    (142, 70, 2164): 32,
    (1000, 70, 1001): 64,
    (2000, 70, 1001): 128,
    (300, 70, 17000): 128,  # four waves
    (8100, 70, 1030): 256,
    (16300, 40, 300): 256,  # the most tiles down
    (2200, 9, 21): None,
    (20000, 40, 130): None,
}


@pytest.fixture(autouse=True)
def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    with torch.device("cuda:0"):
        yield


def operands(batch, width, out):
    """x, the weight, the bias, the scale, gamma and beta."""
    return [torch.randn(batch, width), torch.randn(out, width) / width**0.5, *torch.randn(4, out)]


def ours(x, weight, bias, *rest):
    y, out = torch.full((len(x), len(weight)), math.nan), len(weight)
    buffers = torch.zeros(out), torch.ones(out), torch.zeros((), dtype=torch.int64)
    libraries.operators("tuned", x.device).scale_batchnorm(
        "tuned", x, weight, bias, y, *rest, *buffers, 0.1, 1e-5, True
    )
    return y, *buffers


def plain(x, weight, bias, scale, gamma, beta):
    buffers = torch.zeros_like(bias), torch.ones_like(bias)
    return F.batch_norm(F.linear(x, weight, bias) * scale, *buffers, gamma, beta, training=True), *buffers


@pytest.mark.parametrize("data", ["randn", "large mean", "a step along the batch"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_output_and_the_buffers_are_correct(shape, data):
    x, _, bias, *_ = given = operands(*shape)
    bias *= 1000 if data == "large mean" else 1
    x[: len(x) // 3] += 100 * (data == "a step along the batch")
    assert_correct(lambda *given: ours(*given)[:-1], plain, given, probes=())
    assert ours(*given)[-1] == 1


def test_the_shapes_reach_every_kernel():
    if torch.cuda.get_device_properties(0).multi_processor_count != 132:
        pytest.skip("the choice of kernel depends on the GPU")
    with torch.profiler.profile() as profiler:
        for shape in SHAPES:
            ours(*operands(*shape))
        torch.cuda.synchronize()
    names = " ".join(event.name for event in sorted(profiler.events(), key=lambda event: event.time_range.start))
    found = re.findall(r"split_gemm<(\d+), [\w:]+::(WholeBatch|BatchNormInTraining)", names)
    assert [int(rows) if kind == "WholeBatch" else None for rows, kind in found] == list(SHAPES.values())
    assert names.count("normalise_kernel") == list(SHAPES.values()).count(None)


def test_statistics_that_are_zero_or_nan_count_as_written():
    """A tile that took either for a slot not yet written would wait for ever."""
    _, weight, bias, _, _, beta = given = operands(2000, 70, 1001)
    weight[4:6], bias[4:6], weight[8, 0], weight[11, 0] = 0, 0, math.nan, math.inf
    y = ours(*given)[0]
    assert torch.equal(y[:, 4:6], beta[4:6].expand(2000, 2))
    assert y[:, [8, 11]].isnan().all() and y.isnan().sum() == 2 * 2000


def test_calls_that_overlap_on_several_streams_end_with_the_same_bits():
    """Each needs nearly every multiprocessor at once, so two that had half each would wait for ever."""
    given, busy = operands(16300, 40, 300), torch.randn(2048, 2048)
    alone, results = ours(*given), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(priority=priority) for priority in (0, 0, -1)] * 30:
        with torch.cuda.stream(stream):
            busy @ busy
            results.append(ours(*given))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, result, alone)) for result in results)


def test_a_cuda_graph_replays_it_on_new_data():
    given, graph = operands(2000, 70, 1001), torch.cuda.CUDAGraph()
    ours(*given)
    with torch.cuda.graph(graph):
        results = ours(*given)
    for _ in range(3):
        given[0].normal_()
        graph.replay()
        assert all(map(torch.equal, results, ours(*given)))


def test_a_refused_cooperative_launch_takes_two_passes():
    """A green context of 16 multiprocessors cannot hold the blocks that the whole GPU could."""
    given = operands(2000, 70, 1001)
    expected, context = plain(*given), torch.cuda.green_contexts.GreenContext.create(num_sms=16)
    torch.cuda.synchronize()
    with torch.profiler.profile() as profiler:
        context.set_context()
        try:
            *results, count = ours(*given)
            torch.cuda.synchronize()
        finally:
            context.pop_context()
    torch.testing.assert_close(results, list(expected), rtol=1e-4, atol=1e-4)
    assert count == 1 and any("normalise_kernel" in event.name for event in profiler.events())
