import copy

import pytest
import torch
from torch import nn

import fuselab.nn
from fuselab.nn import explain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(40, 64), nn.BatchNorm1d(64), nn.Dropout()

    def forward(self, x, *, gain=1.0):
        heads = self.drop(self.norm(self.linear(x))).view(1, 3, 10, 64)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return {"scores": attended[0] @ attended[0].mT * gain, "wide": x.double() @ x.double().T}


@pytest.fixture
def model(device):
    return Model().to(device).eval()


@pytest.fixture
def rows(device):
    return torch.randn(30, 40, device=device)


def by_shape(found):
    return {entry.shape: entry for entry in found.entries}


def test_it_says_whose_kernel_runs_and_why(model, rows, our_kernels):
    before = by_shape(explain(model, rows, gain=2.0))
    assert set(before) == {"30 x 40 x 64", "1 x 3 x 10 x 64", "3 x 10 x 64 x 10", "30 x 40 x 30"}
    assert {entry.kernel for entry in before.values()} == {"PyTorch"}
    assert "enable() would take it" in before["30 x 40 x 64"].why
    assert before["30 x 40 x 30"].why == "its type is float64"
    with fuselab.nn.enable():
        after = by_shape(explain(model, rows))
    for shape, entry in before.items():
        assert (after[shape].kernel == "fuselab") == (entry.standing == "within reach")
    assert after["3 x 10 x 64 x 10"].operator == "batched product"


def test_a_product_in_a_half_type_is_referred_to_the_back_end(rows):
    (entry,) = explain(lambda x: x @ x.T, rows.bfloat16()).entries
    assert entry.why.startswith("its type is bfloat16") and "the back end" in entry.why


def test_it_sees_the_layers_of_accelerate(model, rows, our_kernels):
    assert by_shape(explain(fuselab.nn.accelerate(model), rows))["30 x 40 x 64"].kernel == "fuselab"


def test_a_small_model_has_nothing_to_gain(model, rows):
    found = explain(model, rows)
    assert found.most_to_gain == 1 and "at most 1.00x" in str(found)
    assert all(entry.why and 0 < entry.share < 1 for entry in found.entries)
    assert "nothing to gain" in str(explain(torch.relu, rows))


def test_the_bound_follows_from_the_shares(device, our_kernels):
    x = torch.randn(600, 600, device=device)
    found = explain(lambda: (x @ x @ x).sin())
    (entry,) = found.entries
    assert entry.calls == 2 and 0.2 < entry.share < 1
    assert found.most_to_gain == pytest.approx(1 / (1 - entry.share))


def test_a_training_step_is_explained_and_leaves_no_trace(model, rows):
    model.train()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = explain(model, rows)
    assert found.has_backward and "attention, backward" in {entry.operator for entry in found.entries}
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and all(p.grad is None for p in model.parameters())
