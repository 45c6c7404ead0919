"""Random models through the back end against float64: outputs and gradients, with some rows and with none."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from epilogues import Many, assert_no_tie_is_lost, random_epilogue, spread
from fuselab.nn import compiler
from profiled import launches

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("our_kernels")]
WIDTH = 48  # whole vectors: in the scalar tail of a loop, Inductor itself may round a second copy otherwise


def results_of(model, call, inputs):
    """Returns the outputs, and the gradient of each input and parameter that has one."""
    outputs = tree_leaves(call(*inputs))
    ends = [output for output in outputs if output.requires_grad]
    seeds = [torch.arange(end.numel(), device=end.device).view(end.shape).cos().to(end.dtype) for end in ends]
    starts = [*inputs, *model.parameters()]
    gradients = torch.autograd.grad(ends, starts, seeds, allow_unused=True, materialize_grads=True)
    return [*outputs, *gradients]


def assert_agrees_with_eager(model, compiled, inputs):
    """The floor allows for a gradient whose terms cancel."""
    exact = copy.deepcopy(model).double()
    truths = results_of(exact, exact, [given.detach().double().requires_grad_() for given in inputs])
    assert_no_tie_is_lost(truths, results_of(model, model, inputs), results_of(model, compiled, inputs), floor=1e-5)


def random_inputs(batch, device):
    made = torch.randn(batch, 9, 24), spread(batch, 9, WIDTH), torch.randn(batch, 9, 1)
    return [given.to(device).requires_grad_() for given in made]


@pytest.mark.parametrize(
    ("seeds", "batches"), [(range(12, 18), [2]), (range(18, 22), [3, 0])], ids=["fixed", "varying"]
)
def test_random_epilogues_and_their_gradients(device, seeds, batches):
    torch.compiler.reset()
    model = Many(map(random_epilogue, seeds), 24, WIDTH).to(device)
    compiled = torch.compile(model, backend=compiler.backend, fullgraph=True)
    for batch in batches:
        inputs = random_inputs(batch, device)
        if len(batches) > 1:  # one graph then serves every batch, even an empty one
            for given in inputs:
                torch._dynamo.decorators.mark_unbacked(given, 0, shape_id="batch")
        assert_agrees_with_eager(model, compiled, inputs)
        assert launches(lambda: compiled(*inputs)) >= (len(seeds) if batch else 0)  # noqa: B023


class Maxima(nn.Module):
    """The derivative of each maximum compares it with a value that the backward graph computes again."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(40, 40) for _ in range(3))

    def forward(self, x):
        stored = F.gelu(self.first(x))
        beside = self.second(F.gelu(x).amax(-1, keepdim=True) + F.gelu(x))
        repeated = checkpoint(lambda x: self.third(x).tanh(), x, use_reentrant=False)
        return stored, stored.amax(-1), beside, repeated.amax(-1)


def test_a_value_equals_itself_at_its_argmax(device, no_grad):
    def model(x):
        shared = F.gelu(x)
        return layer(x) * (shared == shared.gather(1, shared.argmax(1, keepdim=True)))

    torch.compiler.reset()
    layer, x = nn.Linear(WIDTH, WIDTH, device=device), spread(200, WIDTH).to(device) * torch.rand(200, 1, device=device)
    torch.testing.assert_close(torch.compile(model, backend=compiler.backend)(x), model(x))


def test_the_gradient_of_a_maximum_finds_it_again(device):
    """On a GPU this product is tall enough to swap its operands, unless it gathers statistics."""
    torch.compiler.reset()
    model, x = Maxima().to(device), torch.randn(200 if device == "cpu" else 20000, 40, device=device)
    compiled = torch.compile(model, backend=compiler.backend, fullgraph=True)
    inputs = [x.requires_grad_()]
    found, expected = results_of(model, compiled, inputs), results_of(model, model, inputs)
    assert all(result.isfinite().all() for result in found)  # a maximum that is not found divides by a count of 0
    rows_off = ~torch.isclose(found[4], expected[4], rtol=1e-3, atol=1e-4).all(1)
    assert rows_off.sum() <= len(x) // 5000  # two different values may lie within an ulp
