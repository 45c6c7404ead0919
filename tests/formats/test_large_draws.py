"""KernelBench's test gives two models the same weights by one seed. Drawing in pieces must keep to that."""

import pytest
import torch
from torch import nn

from fuselab.formats.kernelbench import large_draws


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(large_draws, "LARGE", 1000)


def drawn(make, seed=42):
    """What `make` returns, and the next number that the generator then gives."""
    torch.manual_seed(seed)
    with large_draws.InPieces():
        return make().detach(), torch.rand(1)


def linears_weight():
    return nn.Linear(256, 100).weight


@pytest.mark.parametrize(
    "make",
    [
        linears_weight,
        lambda: nn.init.kaiming_uniform_(nn.Parameter(torch.Tensor(100, 256)), a=5**0.5),
        lambda: (2 * torch.rand(100, 256) - 1) / 16,
    ],
)
def test_weights_that_one_seed_makes_equal_stay_equal(make):
    torch.testing.assert_close(drawn(make)[0], drawn(linears_weight)[0])


def test_they_differ_with_the_seed_and_after_another_draw():
    usual, following = drawn(linears_weight)
    assert not drawn(linears_weight, seed=1)[0].equal(usual)
    later, after_it = drawn(lambda: [torch.randn(100, 256), linears_weight()][1])
    assert not later.equal(usual) and after_it != following


def test_the_pieces_have_the_distribution_and_do_not_repeat_each_other():
    values, _ = drawn(lambda: torch.empty(2**16).normal_(3, 2))
    assert (values.mean(), values.std()) == pytest.approx((3, 2), abs=0.05)
    assert len(values.view(large_draws.PIECES, -1).unique(dim=0)) == large_draws.PIECES


def test_a_small_tensor_gets_the_values_that_it_would_anyway():
    torch.manual_seed(42)
    assert torch.randn(1000).equal(drawn(lambda: torch.randn(1000))[0])
