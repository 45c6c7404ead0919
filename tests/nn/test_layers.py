"""The layers give the plain layers' results and gradients, on our kernels."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import fuselab.nn
from fuselab.nn import ops
from profiled import LIBRARY_GEMMS, assert_same, launches, operators_used

pytestmark = pytest.mark.usefixtures("our_kernels")
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.mark.parametrize("training", [True, False])
def test_output_and_state_match_the_plain_layer(pair, x, training, no_grad):
    plain, ours = (layer.train(training) for layer in pair)
    for _ in range(2):
        assert_close(ours(x), plain(x), **CLOSE)
    assert_close(ours.state_dict(), plain.state_dict(), **CLOSE)
    used = operators_used(lambda: ours(x))
    assert sum(name.startswith("fuselab::") for name in used) == 1
    assert not {"aten::addmm", "aten::sigmoid", "aten::batch_norm"} & set(used)


def test_gradients_match_and_no_library_gemm_computes_them(pair, x):
    seed = torch.randn(150, 40, device=x.device)
    plain, ours = (torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], seed) for layer in pair)
    assert_close(ours, plain, rtol=1e-4, atol=1e-3)
    used = operators_used(lambda: pair[1](x).backward(seed))
    assert used.count("fuselab::linear") >= 3 and not {"aten::mm", "aten::addmm"} & set(used)


@pytest.mark.parametrize("shape", [(150, 72), (3, 50, 72), (72,)], ids=str)
@pytest.mark.parametrize("frozen", ["x", "weight", "bias", "no bias"])
def test_the_backward_pass_copies_nothing_and_computes_only_what_is_wanted(device, shape, frozen):
    plain = nn.Linear(72, 40, frozen != "no bias", device)
    ours = fuselab.nn.accelerate(copy.deepcopy(plain))
    x, seed = torch.randn(shape, device=device), torch.randn(*shape[:-1], 40, device=device)

    def gradients(layer):
        tensors = {"x": x, **dict(layer.named_parameters())}
        wanted = [t for name, t in tensors.items() if t.requires_grad_(name != frozen).requires_grad]
        return torch.autograd.grad(layer(x), wanted, seed)

    assert_same(gradients(ours), gradients(plain))
    assert all(gradient.is_contiguous() for gradient in gradients(ours))
    assert not {"aten::copy_", *LIBRARY_GEMMS} & set(operators_used(lambda: gradients(ours)))
    assert launches(lambda: gradients(ours)) == 3 - (frozen in ("x", "weight"))


def test_gradients_of_odd_sizes_and_expanded_seeds(device):
    plain = nn.Sequential(nn.Linear(37, 53), nn.Linear(53, 3)).to(device)
    x = torch.randn(101, 74, device=device, requires_grad=True)
    pair = fuselab.nn.accelerate(copy.deepcopy(plain)), plain
    assert_same(*(torch.autograd.grad(model(x[:, ::2]).sum(), [x, *model.parameters()]) for model in pair))


@pytest.mark.parametrize("shape", [(72,), (3, 40, 72), (2, 3, 5, 72), (0, 72), (1, 72), (4, 71)], ids=str)
def test_takes_and_refuses_the_same_shapes_as_the_plain_layer(pair, device, shape, no_grad):
    plain, ours = pair
    x = torch.randn(shape, device=device)
    try:
        expected = plain(x)
    except (RuntimeError, ValueError) as error:
        with pytest.raises(type(error)):
            ours(x)
    else:
        assert_close(ours(x), expected, **CLOSE)


def test_strided_and_expanded_inputs(pair, device, no_grad):
    plain, ours = (layer.eval() for layer in pair)
    big = torch.randn(300, 300, device=device)
    for x in (big[:72].T, big[1::2, 3:75], big[0, :72].expand(9, 72)):
        assert_close(ours(x), plain(x), **CLOSE)


def test_other_types_and_devices_go_to_pytorch(pair, x, no_grad):
    plain, ours = pair
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(ours(x), plain(x))
    assert torch.equal(ours.double()(x.double()), plain.double()(x.double()))
    assert ours.to("meta")(x.double().to("meta")).shape == (150, 40)


def test_operators_pass_opcheck(device, x):
    weight, vectors = torch.randn(40, 72, device=device), [torch.rand(40, device=device) for _ in range(6)]
    torch.library.opcheck(ops.linear, [t.clone().requires_grad_() for t in (x, weight, vectors[0])])
    torch.library.opcheck(ops.linear, (x, weight.T.contiguous().T, None))
    torch.library.opcheck(ops.linear_sigmoid_residual, (x, weight, vectors[0], 2.0))
    for training in (True, False):
        count = torch.tensor(0, device=device)
        torch.library.opcheck(ops.linear_scale_batchnorm, (x, weight, *vectors, count, 0.1, 1e-5, training))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Linear", "LinearSigmoidResidual", "LinearScaleBatchNorm"])
def test_in_a_cuda_graph_which_also_proves_the_stream(name, no_grad):
    ours = getattr(fuselab.nn, name)(4096, 300).cuda()
    plain = fuselab.nn.restore(copy.deepcopy(ours))
    x, graph = torch.randn(200, 4096, device="cuda"), torch.cuda.CUDAGraph()
    ours(x)
    ours.load_state_dict(plain.state_dict())
    with torch.cuda.graph(graph):
        y = ours(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(y, plain(x), **CLOSE)
    assert_close(ours.state_dict(), plain.state_dict(), **CLOSE)


def test_accelerate_keeps_parameters_ties_and_hooks_and_leaves_subclasses():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    tied, calls = nn.Linear(8, 8), []
    model = nn.Sequential(tied, nn.ReLU(inplace=True), nn.Sequential(tied, Doubled(8, 4)))
    x, parameters = torch.randn(5, 8), list(model.parameters())
    expected = model(x)
    tied.register_forward_hook(lambda *_: calls.append(1))
    assert fuselab.nn.accelerate(model) is model
    assert type(model[0]) is fuselab.nn.Linear and model[2][0] is model[0] and type(model[2][1]) is Doubled
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_close(y := model(x), expected)
    y.sum().backward()
    assert len(calls) == 2 and tied.weight.grad.any()


def test_restore_gives_plain_layers_back_and_accelerate_undoes_that():
    model = nn.Sequential(nn.Linear(8, 8), weight_norm(nn.Linear(8, 8)), fuselab.nn.LinearSigmoidResidual(8, 4))
    x = torch.randn(5, 8)
    expected = model(x)
    for change, count in ((fuselab.nn.accelerate, 3), (fuselab.nn.restore, 0), (fuselab.nn.accelerate, 3)):
        assert change(model) is model and launches(lambda: model(x)) == count
        assert (type(model[0]) is type(model[2].gemm) is nn.Linear) == (count == 0)
        assert_same(model(x), expected)


def test_importing_it_loads_none_of_hydra_mlflow_and_pandas():
    code = "import sys, fuselab.nn; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "fuselab.nn.ops" in loaded and not {"hydra", "mlflow", "pandas"} & set(loaded)
