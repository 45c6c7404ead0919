"""Which products in bf16 and fp16 the back end takes."""

import copy
import ctypes

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from epilogues import Many, assert_no_tie_is_lost, swiglu
from fuselab.compiler.export import export
from fuselab.nn import compiler, fused_gemm, passes, rule
from profiled import operators_used


def objection_on_hopper(batch, depth, out, dtype=torch.bfloat16, **more):
    x, weight = (torch.empty(rows, depth, dtype=dtype, device="meta") for rows in (batch, out))
    product = rule.Product.of(x, weight, **{"has_epilogue": True} | more)
    return rule.library().objection_to_product(ctypes.byref(product), rule.Kernels.HOPPER.value, 1, False)


def test_the_heuristic_takes_a_large_and_shallow_product_that_has_an_epilogue():
    assert objection_on_hopper(8192, 1024, 5632) is None
    assert b"epilogue to fuse" in objection_on_hopper(8192, 1024, 5632, has_epilogue=False)
    assert b"too small" in objection_on_hopper(512, 1024, 5632)
    assert b"so deep" in objection_on_hopper(8192, 8192, 5632)
    assert b"layout" in objection_on_hopper(8192, 1000, 5632)
    assert objection_on_hopper(8192, 8192, 5632, torch.float32) is None
    assert "Hopper" in rule.objection(rule.Product(8192, 1024, 5632, 1, is_half=True), torch.device("cpu"))


def test_an_epilogue_that_is_long_or_keeps_z_is_left_to_inductor(no_grad):
    functions = {
        lambda z, _: F.gelu(z): True,
        lambda z, _: F.gelu(z, approximate="tanh"): True,
        lambda z, _: swiglu(*z.chunk(2, -1)): True,
        lambda z, _: (z.relu(), z): False,
        lambda z, _: F.gelu(z).exp(): False,
        lambda z, _: z.lgamma(): False,
    }
    fusions = export(Many(functions, 4, 8).bfloat16(), (torch.ones(2, 4).bfloat16(),)).stages.fusions
    assert [passes.suits_a_half_type(fusion.program) for fusion in fusions] == list(functions.values())


class Block(nn.Module):
    """Only its first product's epilogue spares Inductor a pass."""

    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return F.layer_norm(x + self.down(swiglu(*self.up(x).chunk(2, -1))), x.shape[-1:])


def compiled_calls(model, x):
    """Checks the compiled model's result, and counts its products of ours and of PyTorch's."""
    torch.compiler.reset()
    ours = torch.compile(model, backend=compiler.backend)
    assert_no_tie_is_lost([copy.deepcopy(model).double()(x.double())], [model(x)], [ours(x)], floor=0)
    used = operators_used(lambda: ours(x))
    return used.count("fuselab_traced::gemm"), sum(name in ("aten::mm", "aten::addmm") for name in used)


@pytest.mark.slow
def test_under_autocast_only_a_product_whose_epilogue_spares_a_pass_is_rewritten(no_grad, monkeypatch):
    """On a CPU, where the call then falls back to PyTorch's GEMM and a pass of ours."""
    monkeypatch.setattr(rule, "objection", lambda work, _: None if work.is_half and work.has_epilogue else "no")
    monkeypatch.setattr(fused_gemm, "kernel_for", lambda _: None)
    with torch.autocast("cpu", torch.bfloat16), torch._inductor.config.patch(fx_graph_cache=False):
        assert compiled_calls(Block(32, 48), torch.randn(2, 20, 32)) == (1, 2)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "setting", "ours"), [(8192, "auto", 1), (200, "auto", 0), (200, "always", 2)])
def test_on_hopper(no_grad, monkeypatch, tokens, setting, ours):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("FUSELAB_KERNELS", setting)
    with torch.device("cuda:0"):
        model, x = Block(1024, 2816).bfloat16(), torch.randn(tokens, 1024).bfloat16()
    assert compiled_calls(model, x)[0] == ours
