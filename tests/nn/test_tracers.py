"""torch.compile, torch.export, torch.fx, TorchScript and ONNX."""

import io

import pytest
import torch
from torch import nn

import fuselab.nn
from profiled import assert_same, launches

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("gradients", [False, True])
def test_under_torch_compile(pair, x, gradients):
    plain, ours = pair
    compiled = torch.compile(ours, fullgraph=True)
    with torch.set_grad_enabled(gradients):
        for rows in (150, 99):  # the second makes the batch dynamic
            y, expected = compiled(x[:rows]), plain(x[:rows])
            assert_same([y, ours.state_dict()], [expected, plain.state_dict()])
        assert launches(lambda: compiled(x)) == 1
    if gradients:
        assert_same(
            *(torch.autograd.grad(out.sin().sum(), list(m.parameters())) for out, m in ((y, ours), (expected, plain)))
        )


@pytest.mark.slow
@pytest.mark.parametrize("pair", ["linear", "sigmoid"], indirect=True)  # PyTorch cannot compile BatchNorm's jvp
def test_transforms_under_torch_compile(pair, x):
    def both(layer):
        return torch.func.jvp(layer, (x,), (x,))[1], torch.func.grad(lambda x: layer(x).sin().sum())(x)

    plain, ours = (layer.eval() for layer in pair)
    assert_same(torch.compile(both, backend="aot_eager")(ours), both(plain))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_exported_program_keeps_our_kernels_at_any_batch(pair, x, strict, no_grad):
    plain, ours = (layer.eval() for layer in pair)
    program = torch.export.export(ours, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}], strict=strict).module()
    assert_same(program(x[:7]), plain(x[:7]))
    assert launches(lambda: program(x)) == 1


def test_a_layer_that_pytorch_is_faster_at_is_left_to_the_compiler(device):
    program = torch.export.export(fuselab.nn.Linear(8, 8, device=device), (torch.ones(4, 8, device=device),))
    assert "fuselab." not in program.graph_module.code and "aten.linear" in program.graph_module.code


def saved_and_loaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "fx": lambda layer, _: torch.fx.symbolic_trace(nn.Sequential(layer)),
    "make_fx": lambda layer, x: torch.fx.experimental.proxy_tensor.make_fx(layer)(x),
    "script": lambda layer, _: saved_and_loaded(torch.jit.script(layer)),
    "trace": lambda layer, x: saved_and_loaded(torch.jit.trace(layer, x)),
}


@pytest.mark.parametrize("name", TRACERS)
def test_other_tracers_record_the_plain_layer(pair, x, name, no_grad):
    if name in ("script", "trace") and not hasattr(torch.jit, name):
        pytest.skip("this torch no longer has TorchScript")
    plain, ours = (layer.eval() for layer in pair)
    assert_same(TRACERS[name](ours, x)(x.cos()), plain(x.cos()))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(our_kernels, dynamo, tmp_path, no_grad):
    from onnxruntime import InferenceSession

    layers = nn.Linear(9, 8), fuselab.nn.LinearSigmoidResidual(8, 7), fuselab.nn.LinearScaleBatchNorm(7, 6)
    model, x = fuselab.nn.accelerate(nn.Sequential(*layers)).eval(), torch.randn(5, 9)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (y,) = InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.cos().numpy()})
    assert_same(torch.from_numpy(y), model(x.cos()))
