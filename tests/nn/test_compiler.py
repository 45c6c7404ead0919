"""torch.compile(model, backend="fuselab")."""

import collections
import copy
import os
import re
import subprocess
import sys
from functools import partial
from importlib.metadata import distributions

import pytest
import torch
from torch import nn
from torch._inductor import custom_graph_pass
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F

import fuselab.nn
from fuselab.build import libraries
from fuselab.models import ScaleBatchNorm
from fuselab.nn import compiler, rule
from fuselab.testing import assert_correct
from profiled import assert_same, operators_used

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


def test_a_training_step_runs_every_product_on_ours_and_is_correct(device, our_kernels):
    model, x = Block().to(device), torch.randn(3, 50, 48, device=device)
    options = {"force_shape_pad": True}  # on a GPU, Inductor would otherwise pad the 150 rows or not by timing both
    ours = torch.compile(model, backend=compiler.backend, fullgraph=True, options=options)
    assert_correct(ours, model, (x.requires_grad_(),), probes=())
    results_of(model, ours, x)  # it may compile
    # GELU, the residual, and the derivative of each. The two products for the weights' gradients are plain.
    assert calls_in(lambda: results_of(model, ours, x)) == (4, True, 0)


def test_a_gate_runs_in_our_gemm_at_any_batch_and_length(device, our_kernels):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(48, 80)

        def forward(self, x):
            a, b = self.up(x).chunk(2, -1)
            return F.silu(a) * b

    model = Gated().to(device)
    ours = torch.compile(model, backend=compiler.backend, fullgraph=True, dynamic=True)
    for shape in ((3, 50), (7, 2)):
        x = torch.randn(*shape, 48, device=device)
        assert_same(results_of(model, ours, x), results_of(model, model, x))
    with torch.profiler.profile(record_shapes=True) as profile:
        ours(x.requires_grad_())
    (call,) = (event for event in profile.events() if event.name.endswith("::traced_gemm"))
    allocated = [event.concrete_inputs[0] for event in call.cpu_children if event.name == "aten::empty"]
    assert [14, 40] in allocated  # y is half as wide as the product


def test_batchnorm_in_training_mode_runs_whole_in_our_gemm_and_updates_its_buffers(device, our_kernels, no_grad):
    model, x = ScaleBatchNorm(48, 80).to(device), torch.randn(150, 48, device=device)
    plain = copy.deepcopy(model)
    ours = torch.compile(model, backend=compiler.backend, fullgraph=True)
    results, code = run_and_get_code(lambda: [ours(x), ours(2 * x)])
    assert_same([*results, *model.buffers()], [plain(x), plain(2 * x), *plain.buffers()])
    assert calls_in(lambda: ours(x)) == (1, False, 0)
    assert "gemm.updating" in code[0] and not re.search(r"(cpp|triton_\w+)_fused", code[0])  # no kernel of Inductor's


def test_batched_products_run_on_ours(device, our_kernels):
    class Pairs(nn.Module):
        def __init__(self):
            super().__init__()
            self.right = nn.Parameter(torch.randn(2, 20, 28, 3) / 16)  # the cosine of a large output is all noise

        def forward(self, x):
            pairs = torch.einsum("bikc,bjkc->bijc", x, self.right)[0]
            return torch.baddbmm(pairs[0, 0], pairs.mT, pairs, alpha=0.5)

    model, x = Pairs().to(device), torch.randn(2, 24, 28, 3, device=device)
    ours = torch.compile(model, backend=compiler.backend, fullgraph=True)
    assert_same(results_of(model, ours, x), results_of(model, model, x))
    used = [name.partition("::")[2] for name in operators_used(lambda: results_of(model, ours, x))]
    assert used.count("batched") == 6 and "baddbmm" not in used


def test_where_only_fusion_wins_a_bare_product_stays_pytorchs(our_kernels, no_grad, monkeypatch):
    """As on Intel's processors."""
    monkeypatch.setattr(rule, "objection", lambda product, _: None if product.has_epilogue else "it only ties")
    first, second, x = nn.Linear(48, 80), nn.Linear(80, 24), torch.randn(50, 48)
    ours = torch.compile(lambda x: second(first(x).relu()), backend=compiler.backend)
    assert_same(ours(x), second(first(x).relu()))
    assert calls_in(lambda: ours(x)) == (1, False, 1)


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


def test_no_cache_serves_code_that_was_compiled_under_another_setting(device, no_grad, monkeypatch):
    """Dynamo's cache is met in the first round, and Inductor's in the second. In auto this product is too small."""
    model, x = nn.Sequential(nn.Linear(48, 80), nn.Tanh()).to(device), torch.randn(20, 48, device=device)
    ours = torch.compile(model, backend=compiler.backend)
    accelerated = torch.compile(fuselab.nn.accelerate(copy.deepcopy(model)))
    for _ in range(2):
        for value in ("never", "always", "auto"):
            monkeypatch.setenv("FUSELAB_KERNELS", value)
            torch.testing.assert_close([ours(x), accelerated(x)], [model(x)] * 2)
            assert calls_in(lambda: ours(x)) == ((1, False, 0) if value == "always" else (0, False, 1))
            assert calls_in(lambda: accelerated(x)) == ((0, True, 0) if value == "always" else (0, False, 1))
        torch.compiler.reset()
    monkeypatch.setenv("FUSELAB_KERNELS", "off")
    with pytest.raises(RuntimeError, match="FUSELAB_KERNELS must be auto, always or never, not 'off'"):
        ours(x)


@pytest.mark.gpu
def test_inductor_is_told_the_stream_of_our_product(our_kernels, no_grad):
    layer, side, streams = nn.Linear(48, 80, device="cuda"), torch.cuda.Stream(), {}

    def model(x):
        with torch.cuda.stream(side):
            return layer(x).tanh()

    def note_streams(graph):
        streams.update({str(node.target): node.meta.get("custom", {}).get("stream") for node in graph.nodes})

    x = torch.randn(20, 48, device="cuda")
    torch.cuda.synchronize()
    y = torch.compile(model, backend=compiler.backend, options={"post_grad_custom_post_pass": note_streams})(x)
    torch.cuda.synchronize()
    assert_same(y, layer(x).tanh())
    assert streams["fuselab_traced.gemm.default"] is not None


def test_an_expert_that_is_sent_no_rows(device, our_kernels):
    """Its weights' gradients are then products of depth 0, with an epilogue for the one that is scaled."""
    first, second = nn.Linear(48, 80, device=device), nn.Linear(80, 16, device=device)

    def expert(x, chosen):
        hidden = F.linear(x[chosen], 2 * first.weight, first.bias).relu()
        return second(hidden).softmax(-1)

    ours, x = torch.compile(expert, backend=compiler.backend, fullgraph=True), torch.randn(20, 48, device=device)
    both = nn.ModuleList([first, second])
    for least in (0, 9):
        chosen = x[:, 0] > least
        found, expected = (results_of(both, partial(call, chosen=chosen), x) for call in (ours, expert))
        assert_same(found, expected)
        with_epilogue, _, pytorchs = calls_in(partial(ours, x.detach().requires_grad_(), chosen))
        assert (with_epilogue, pytorchs) == ((2, 0) if chosen.any() else (0, 2))


@pytest.mark.parametrize(
    ("options", "with_epilogue"),
    [({"cpp_wrapper": True, "implicit-fallbacks": False}, 2), ({"emulate_precision_casts": True}, 0)],
    ids=["C++ wrapper", "eager's rounding"],
)
def test_options_mean_what_they_do_for_inductor(device, our_kernels, no_grad, options, with_epilogue):
    layers, x = [nn.Linear(48, 48, device=device) for _ in range(3)], torch.randn(20, 48, device=device)

    def model(x):  # our operators then have one result, several, and no epilogue
        return layers[0](x).tanh() + x, layers[1](x).amax(1), layers[2](x)

    ours = torch.compile(model, backend=compiler.backend, options=options)
    for _ in range(2):
        assert_same(ours(x), model(x))
    assert calls_in(lambda: ours(x)) == (with_epilogue, True, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_only_a_graph_in_fp32_goes_without_inductors_padding(monkeypatch, dtype):
    given = {}
    monkeypatch.setattr(rule, "takes_large_products", lambda device: True)
    monkeypatch.setattr(
        compiler.private, "compile_dynamo_graph", lambda graph, _, settings, inner: given.update(settings) or graph
    )
    torch.compile(lambda x: x @ x, backend=compiler.backend)(torch.ones(3, 3, dtype=dtype))
    assert compiler.HOOK in given
    assert given.get("shape_padding", True) == (dtype != torch.float32)


def test_an_unknown_option_is_refused_as_inductor_refuses_it():
    with pytest.raises(RuntimeError, match="Unexpected optimization option no_such"):
        torch.compile(torch.sin, backend=compiler.backend, options={"no_such": 1})(torch.ones(2))


@pytest.mark.parametrize("form", [list, tuple])
def test_the_users_own_passes_run_first_in_every_form(our_kernels, no_grad, form):
    seen = []

    def tanh_to_sine(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sin.default

    class Keyed(custom_graph_pass.CustomGraphPass):
        __call__, uuid = lambda self, graph: seen.append("keyed"), lambda self: b"key"

    class Aware(getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", Keyed)):
        __call__, uuid = lambda self, graph, is_inference="not told": seen.append(is_inference), lambda self: 1

    layer, x = nn.Linear(48, 80), torch.randn(20, 48)
    options = {"post_grad_custom_pre_pass": form([Keyed(), tanh_to_sine, Aware()])}
    ours = torch.compile(lambda x: layer(x).tanh(), backend=compiler.backend, options=options)
    assert_same(ours(x), layer(x).sin())
    assert seen == ["keyed", "not told" if issubclass(Aware, Keyed) else True]
    assert calls_in(lambda: ours(x)) == (1, False, 0)


def test_an_epilogue_that_does_not_build_is_left_to_inductor(device, our_kernels, no_grad, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(libraries, "generated", refuse)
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
