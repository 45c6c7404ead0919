"""The tuned GEMM for bf16 and fp16."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from epilogues import Gates, Many, Staged, assert_no_tie_is_lost, swiglu
from fuselab.build import plans
from fuselab.compiler import launch, nodes
from fuselab.compiler.program import Program
from fuselab.variants import traced

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GPU = torch.device("cuda:0")
CONFIGS = [plans.Config(plans.Method.TILES, rows, 1) for rows in (256, 192, 128, 64)]
# Batch, in and out. Lines that are copied for TMA, an empty tile in a cluster, no cluster, several waves, and over 32.
SHAPES = [
    (1, 1, 1),
    (37, 101, 53),
    (264, 72, 304),
    (520, 128, 368),
    (300, 1030, 258),
    (4104, 200, 2320),
    (17000, 8, 8448),
]


@pytest.fixture(autouse=True)
def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


def shifted(tensor):
    """A copy that starts one value after a 16-byte boundary."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(matrix):
    return matrix.T.contiguous().T


def assert_every_plan_is_as_accurate_as_eager(model, inputs, call=lambda forward, inputs: forward(*inputs)):
    exact = copy.deepcopy(model).double()
    truths = tree_leaves(call(exact, [given.double() for given in inputs]))
    eagers = tree_leaves(call(model, inputs))
    ours = traced.compose(model, "tuned", "tuned", "inside")
    for config in CONFIGS:
        print(config)  # pytest shows the last if it fails
        with plans.forced(config, GPU), torch.autograd.set_multithreading_enabled(False):
            assert_no_tie_is_lost(truths, eagers, tree_leaves(call(ours, inputs)), floor=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("gemm", launch.TUNED_GEMMS)
def test_sums_of_whole_numbers_are_exact_and_rounded_once_in_every_layout_and_plan(gemm, dtype):
    (product,) = launch.inside([Program(element=nodes.TYPES[dtype])], gemm, "tuned", GPU)
    for batch, depth, out in SHAPES:
        shapes = (batch, depth), (out, depth), (out,)
        x, weight, bias = (torch.randint(-20, 21, shape, device=GPU).to(dtype) for shape in shapes)
        expected = F.linear(x.double(), weight.double(), bias.double()).to(dtype)
        weights = [weight, shifted(weight)] if gemm == "tuned" else [transposed(weight)]
        for own_x, own_weight, config in itertools.product([x, shifted(x), transposed(x)], weights, CONFIGS):
            with plans.forced(config, GPU):
                assert torch.equal(product(own_x, own_weight, bias)[0], expected), (batch, depth, out, config)


def test_a_nan_or_an_infinity_reaches_only_its_own_row_or_feature():
    (product,) = launch.inside([Program(element="Bf16")], "tuned", "tuned", GPU)
    x, weight = (torch.rand(rows, 101, device=GPU).add(1).bfloat16() for rows in (70, 90))
    x[3, -1], weight[-1, 0] = torch.nan, torch.inf
    torch.testing.assert_close(product(x, weight, None)[0], (x.double() @ weight.double().T).bfloat16(), equal_nan=True)


@pytest.mark.parametrize(("kind", "dtype"), [(Gates, torch.bfloat16), (Staged, torch.float16)])
def test_gates_further_matrices_and_rows_statistics(no_grad, kind, dtype):
    for batch, depth, width in [(141, 70, 150), (264, 72, 304), (2100, 128, 1136)]:
        model = kind(depth, width).to(GPU, dtype)
        x, matrix = (torch.randn(batch, size, device=GPU).to(dtype) for size in (depth, width))
        for own_matrix in (matrix, shifted(matrix)):
            assert_every_plan_is_as_accurate_as_eager(model, (x, own_matrix))


def test_features_statistics_and_operands_of_other_types(no_grad):
    def of_other_types(z, model, matrix):
        wide = matrix.float().cumsum(0)
        return torch.where((matrix > 0).roll(1), z.float() * wide * model.vector, wide[:, :1]).to(z.dtype)

    for batch, depth, width in [(141, 70, 150), (300, 72, 304)]:
        model = Many([lambda z, model, _: model.norm(z), of_other_types], depth, width).to(GPU, torch.bfloat16)
        inputs = tuple(torch.randn(batch, size, device=GPU).bfloat16() for size in (depth, width))
        source = traced.outline(model, inputs).source
        assert all(part in source for part in ("kBatchMoments", "load<float>", "load<bool>"))
        assert_every_plan_is_as_accurate_as_eager(model, inputs)


def test_a_training_step():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(96, 416), nn.Linear(208, 96)

        def forward(self, x):
            return self.down(swiglu(*self.up(x).chunk(2, -1)))

    model = Block().to(GPU, torch.bfloat16)

    def step(forward, inputs):
        x = inputs[0].detach().requires_grad_()
        y = forward(x)
        parameters = (forward if isinstance(forward, nn.Module) else model).parameters()
        return y, torch.autograd.grad(y, [x, *parameters], x.detach())

    assert_every_plan_is_as_accurate_as_eager(model, (torch.randn(3, 100, 96, device=GPU).bfloat16(),), step)
