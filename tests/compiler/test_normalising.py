"""The second half of an epilogue: what follows its statistics over the batch, as BatchNorm does in training mode."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from epilogues import Norms
from fuselab.compiler.export import export
from fuselab.compiler.program import decoded
from fuselab.models import ScaleBatchNorm, SigmoidResidual
from fuselab.variants import traced
from fuselab.variants.registry import VARIANTS, for_users_models
from profiled import assert_same, launches

pytestmark = pytest.mark.usefixtures("no_grad")


class One(nn.Module):
    """A square product, so that a value for each row has the shape of one for each feature."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.norm = function, nn.Linear(5, 12), nn.BatchNorm1d(12)

    def forward(self, x):
        return self.function(self.linear(x), self.norm)


def programs_of(model, *inputs):
    return [fusion.program for fusion in export(model, inputs).stages.fusions]


def assert_two_calls_agree(model, way, *inputs):
    """Compares the outputs and the buffers with those of a copy in float64."""
    exact = copy.deepcopy(model).double()
    forward = traced.compose(model, *way)
    for _ in range(2):
        expected = [result.float() for result in exact(*(given.double() for given in inputs))]
        assert_same(forward(*inputs), expected)
    torch.testing.assert_close(list(model.buffers()), list(exact.float().buffers()), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", [ScaleBatchNorm, SigmoidResidual])
@pytest.mark.parametrize("batch", [2, 300])
def test_a_built_in_model_is_one_call_of_an_epilogue_that_serves_every_size(kind, batch, device):
    model, x = kind(7, 30).to(device), torch.randn(batch, 7, device=device)
    outline = traced.outline(model, (x,))
    assert outline.left == ()
    assert outline.source == traced.outline(kind(5, 12), (torch.randn(6, 5),)).source
    assert VARIANTS["tuned"].make.keywords == for_users_models(VARIANTS["tuned"]).make.keywords
    if x.is_cpu or torch.cuda.get_device_capability() == (9, 0):
        forward = VARIANTS["tuned"].make(model)
        forward(x)
        assert launches(lambda: forward(x)) == 1


def test_a_product_that_inductor_would_write_as_a_sum_is_still_the_variants():
    assert traced.outline(SigmoidResidual(8, 8), (torch.randn(1, 8),)).gemms == ((1, 8, 8),)


def test_each_layer_updates_its_own_buffers():
    model, inputs = Norms(5, 12), (torch.randn(6, 5), torch.randn(6, 12))
    programs, outline = programs_of(model, *inputs), traced.outline(model, inputs)
    assert [program.buffers for program in programs] == [3, 3, 0, 0] and outline.left == ()
    assert [decoded(program.encoded()) for program in programs] == programs


def test_the_second_pass_is_counted():
    moved = dict(traced.outline(ScaleBatchNorm(5, 12), (torch.randn(6, 5),)).moved)
    assert moved == {"inside": 3 * 72, "fused": 5 * 72, "separate": 6 * 72}


FOR_INDUCTOR = {
    "z is read too": lambda z, norm: [norm(z), z],
    "the mean is read too": lambda z, norm: [norm(z), z.mean(0)],
    "the mean is each row's operand": lambda z, _: [z - z.mean(0)[:, None]],
    "the mean goes through another operator": lambda z, _: [z - z.mean(0).cumsum(0)],
    "the old buffer is read": lambda z, norm: [(lambda old: norm(z) + old)(2 * norm.running_mean)],
    "the new buffer is read": lambda z, norm: [norm(z) + norm.running_var],
    "the layer is called twice": lambda z, norm: [norm(z), norm(torch.ones_like(z).cumsum(0))],
    "a long step follows": lambda z, norm: [F.gelu(norm(z))],
    "a second matrix follows": lambda z, norm: [norm(z) + torch.eye(12).cumsum(0)],
    "Inductor reads y anyway": lambda z, norm: [norm(z).softmax(-1)],
}


@pytest.mark.parametrize("function", FOR_INDUCTOR.values(), ids=FOR_INDUCTOR)
def test_it_is_left_to_inductor_unless_it_is_short_and_all_that_needs_the_statistics_and_the_buffers(function):
    model, x = One(function), torch.randn(12, 5)
    (program,) = programs_of(model, x)
    assert program.statistics == ("kBatchMoments",) and not program.normalisation
    assert_two_calls_agree(model, ("standard", None, "fused"), x)


def test_a_counter_that_is_read_stays_with_inductor():
    model, x = One(lambda z, norm: [F.relu(norm(z)), norm.num_batches_tracked.float()]), torch.randn(12, 5)
    assert [program.buffers for program in programs_of(model, x)] == [2]
    assert_two_calls_agree(model, ("standard", None, "fused"), x)


def assert_norms_are_right(way, sizes, device):
    for rows, depth, width in sizes:
        torch.manual_seed(0)
        inputs = [torch.randn(rows, size).to(device) for size in (depth, width)]
        assert_two_calls_agree(Norms(depth, width).to(device), way, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [("standard", None, "separate"), ("standard", "registers", "inside"), ("tuned", "tuned", "inside")], ids=str
)
def test_at_sizes_that_end_in_short_tiles(device, way):
    if way[0] == "tuned" and device != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    # On a CPU: a skinny product, and threads that divide the features or the rows.
    # On Hopper: the small kernel, the whole batch, and the narrow second pass.
    assert_norms_are_right(way, [(3, 70, 37), (142, 70, 2164), (2000, 70, 21)], device)


@pytest.mark.slow
def test_each_second_pass_in_cuda(cuda):
    """They are the narrow one with many groups and with few, and the wide one without and with a kernel that merges."""
    assert_norms_are_right(("standard", None, "fused"), [(300, 9, 37), (70, 9, 33), (30, 9, 132), (2100, 9, 5)], cuda)
