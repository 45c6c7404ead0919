"""torch.compile(model, backend="fuselab")."""

import collections
import copy
import os
import subprocess
import sys
from importlib.metadata import distributions

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fuselab.backends import build
from fuselab.nn import compiler, dispatch

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Block(nn.Module):
    """Its second weight lies [in, out], as GPT-2's do."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(48, 80), nn.Parameter(torch.randn(80, 48) / 9)

    def forward(self, x):
        return x + F.gelu(self.up(x), approximate="tanh") @ self.down


def calls_in(step):
    """Of our GEMM with an epilogue, of our plain one, and of PyTorch's."""
    with torch.profiler.profile() as profile:
        step()
    names = collections.Counter(event.name.partition("::")[2] for event in profile.events())
    return names["traced_gemm"], names["linear"] > 0, names["mm"] + names["addmm"]


def results_of(model, call, x):
    x = x.detach().requires_grad_()
    y = call(x)
    return [y, *torch.autograd.grad(y, (x, *model.parameters()), y.detach().cos())]


def test_a_training_step_runs_every_product_on_ours_and_is_as_accurate_as_eager(device, our_kernels):
    model, x = Block().to(device), torch.randn(3, 50, 48, device=device)
    options = {"force_shape_pad": True}  # on a GPU, Inductor would otherwise pad the 150 rows or not by timing both
    ours = torch.compile(model, backend=compiler.backend, fullgraph=True, options=options)
    exact = copy.deepcopy(model).double()
    all_three = results_of(exact, exact, x.double()), results_of(model, model, x), results_of(model, ours, x)
    for truth, eager, got in zip(*all_three, strict=True):
        assert (got - truth).norm() <= 2 * (eager - truth).norm() + 1e-7 * truth.norm()
    # GELU, the residual, and the derivative of each. The two products for the weights' gradients are plain.
    assert calls_in(lambda: results_of(model, ours, x)) == (4, True, 0)


def test_dynamic_shapes_graph_breaks_and_inductor_beside_it(device, our_kernels, no_grad):
    first, second = nn.Linear(48, 80, device=device), nn.Linear(80, 16, device=device)

    def model(x):
        hidden = first(x).relu()
        torch._dynamo.graph_break()
        return second(hidden).tanh()

    ours = torch.compile(model, backend=compiler.backend, dynamic=True, mode="reduce-overhead")
    for shape in ((3, 50), (7, 9), (2, 301)):
        x = torch.randn(*shape, 48, device=device)
        torch.testing.assert_close(ours(x).clone(), model(x))
    if device == "cpu":  # a CUDA graph's replay calls no operator
        assert calls_in(lambda: ours(x)) == (2, False, 0)
    theirs = torch.compile(model, dynamic=True)
    torch.testing.assert_close(theirs(x), model(x))
    assert calls_in(lambda: theirs(x)) == (0, False, 2)


def test_the_rule_is_asked_when_compiling_and_again_for_each_call(device, no_grad):
    """So code that was cached under one answer is not served under the other."""
    model, x = nn.Sequential(nn.Linear(48, 80), nn.Tanh()).to(device), torch.randn(20, 48, device=device)
    ours = torch.compile(model, backend=compiler.backend)
    with dispatch.ignoring_the_rule():
        ours(x)
        assert calls_in(lambda: ours(x)) == (1, False, 0)
    torch.testing.assert_close(ours(x), model(x))
    assert calls_in(lambda: ours(x))[::2] == (0, 1)
    torch.compiler.reset()
    ours(x)
    assert calls_in(lambda: ours(x)) == (0, False, 1)


def test_an_epilogue_that_does_not_build_is_left_to_inductor(device, our_kernels, no_grad, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(build, "generated", refuse)
    model, x = nn.Sequential(nn.Linear(48, 80), nn.LeakyReLU(0.37)).to(device), torch.randn(20, 48, device=device)
    ours = torch.compile(model, backend=compiler.backend, options={"fx_graph_cache": False})
    with pytest.warns(UserWarning, match="Inductor's epilogues, because .* Set XDG_CACHE_HOME"):
        torch.testing.assert_close(ours(x), model(x))
    assert calls_in(lambda: ours(x)) == (0, True, 0)


def test_it_is_found_by_its_name_with_no_import(tmp_path):
    if not any(found.entry_points.select(group="torch_dynamo_backends") for found in distributions(name="fuselab")):
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs fuselab to be installed")
    code = """
import sys, torch
layer = torch.nn.Linear(4, 3, dtype=torch.float64).requires_grad_(False)
x = torch.ones(2, 4, dtype=torch.float64)
assert torch.equal(torch.compile(layer, backend="fuselab")(x), layer(x))
assert "fuselab.nn.compiler" in sys.modules and not {"hydra", "mlflow"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
