"""A traced variant's training step."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fuselab.models import ScaleBatchNorm
from fuselab.variants import traced
from fuselab.variants.registry import VARIANTS, for_users_models
from profiled import assert_same, operators_used


@pytest.fixture(autouse=True)
def traced_anew(monkeypatch, device):
    monkeypatch.setattr(traced, "_kept", {})
    if device != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.unused = nn.Linear(24, 40), nn.Linear(40, 24), nn.Linear(3, 3)

    def forward(self, x, gain):
        return {"y": x + self.down(F.gelu(self.up(x))) * gain}


def step(model, call, x, *rest):
    y = torch.utils._pytree.tree_leaves(call(x, *rest))[0]
    gradients = torch.autograd.grad(y, [x, *model.parameters()], x.new_ones(y.shape).cumsum(0), allow_unused=True)
    return [y, *(gradient for gradient in gradients if gradient is not None), *model.buffers()]


@pytest.mark.parametrize("name", ["separate", "fused", "tuned"])
def test_both_passes_run_on_the_variants_kernels_and_give_eagers_gradients(device, name):
    x = torch.randn(3, 10, 24, device=device, requires_grad=True)
    for _ in range(2):  # the second model gets the first one's trace, and must get its own weights
        model = Block().to(device)
        forward = for_users_models(VARIANTS[name]).make(model)
        assert_same(step(model, forward, x, 0.5), step(model, model, x, 0.5))
    used = [operator.partition("::")[2] for operator in operators_used(lambda: step(model, forward, x, 0.5))]
    assert (used.count("traced_gemm"), "mm" in used) == ((6, False) if name == "tuned" else (0, True))
    assert "gelu_backward" not in used and "erf" not in used
    with torch.no_grad():
        assert_same(forward(x, 0.5), model(x, 0.5))


def test_batchnorm_updates_its_buffers_once_a_step_with_or_without_determinism(device):
    plain = ScaleBatchNorm(24, 32).to(device)
    model, x = copy.deepcopy(plain), torch.randn(20, 24, device=device, requires_grad=True)
    forward = for_users_models(VARIANTS["fused"]).make(model)
    try:
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic, warn_only=True)
            found, expected = step(model, forward, x), step(plain, plain, x)
            del found[2:5], expected[2:5]  # the scale and the bias have no effect, so their gradients are all rounding
            assert_same(found, expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_steps_are_the_models_own_and_not_the_operators_that_they_decompose_into(device):
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU()).to(device)
    x = torch.randn(4, 8, device=device)
    outline = traced.outline_of_training(model, (x,))
    assert outline.inside == ("silu",) and "silu_backward" in outline.left
    moved = dict(outline.moved)
    assert moved["separate"] <= moved["fused"] + 4 * 16  # one pass, which only `fused` may make in place


def test_the_outline_has_the_products_of_both_passes(device):
    model, x = Block().to(device), torch.randn(30, 24, device=device)
    for wants_gradient, products in ((True, 6), (False, 5)):
        outline = traced.outline_of_training(model, (x.requires_grad_(wants_gradient), 0.5))
        assert [gemm.flops for gemm in outline.gemms] == [2 * 30 * 24 * 40] * products
    moved = dict(outline.moved)
    assert moved["inside"] < moved["fused"] < moved["separate"]
