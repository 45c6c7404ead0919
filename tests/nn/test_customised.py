"""Whatever a user does to a layer, or around it, has the effect that it has on the plain one."""

import copy
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fuselab.nn
from profiled import assert_same, launches


class Doubling(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return 2 * weight


class Wrapped(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base(x).relu()


class Rectifying(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.relu() if func is functional.linear else result


class OwnLinear(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result.relu() if func is functional.linear else result


def inner(layer):
    return getattr(layer, "gemm", layer)


def rectified(function):
    return lambda *args: function(*args).relu()


def prune_then_update(layer):
    prune.l1_unstructured(inner(layer), "weight", 0.5).weight_orig.data.mul_(2)


def subclass_weight(layer):
    inner(layer)._parameters["weight"] = inner(layer).weight.detach().as_subclass(OwnLinear)


def only_linear(hook):
    return lambda module, *args: hook(*args) if isinstance(module, nn.Linear) else None


# Each changes the output. One that must be undone returns a context manager.
CHANGES = {
    "hook": lambda layer: inner(layer).register_forward_hook(lambda _, args, y: y.relu()),
    "pre-hook": lambda layer: inner(layer).register_forward_pre_hook(lambda _, args: args[0].relu()),
    "last hook": lambda layer: list(layer.modules())[-1].register_forward_hook(lambda _, args, y: y.relu()),
    "global hook": lambda _: register_module_forward_hook(only_linear(lambda args, y: y.relu())),
    "global pre-hook": lambda _: register_module_forward_pre_hook(only_linear(lambda args: args[0].relu())),
    "own forward": lambda layer: setattr(inner(layer), "forward", rectified(inner(layer).forward)),
    "shadowed weight": lambda layer: vars(inner(layer)).update(weight=inner(layer).weight.detach().relu()),
    "pruning": prune_then_update,
    "parametrization": lambda layer: parametrize.register_parametrization(inner(layer), "weight", nn.ReLU()) and None,
    "subclass": subclass_weight,
    "function mode": lambda _: Rectifying(),
    "patched class": lambda _: mock.patch.object(nn.Linear, "forward", rectified(nn.Linear.forward)),
    "patched function": lambda _: mock.patch.object(functional, "linear", rectified(functional.linear)),
}


@pytest.mark.parametrize("how", ["inference", "training", "tiny", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(pair, x, change, how, monkeypatch):
    if how == "tiny":
        monkeypatch.delenv("FUSELAB_KERNELS")
    before, results = copy.deepcopy(pair[0])(x), []
    for layer in pair:
        torch.compiler.reset()
        with ExitStack() as undo, torch.set_grad_enabled(how == "training"):
            undo.enter_context(CHANGES[change](layer) or nullcontext())
            results.append((torch.compile(layer, backend="eager") if how == "compiled" else layer)(x))
    assert_same(*results)
    assert not torch.allclose(results[0], before, atol=1e-2)


@pytest.mark.parametrize("kind", [fuselab.nn.LinearSigmoidResidual, fuselab.nn.LinearScaleBatchNorm])
def test_a_tiny_inner_layers_backward_hook_runs(kind):
    layer, seen = kind(6, 4), []
    layer.gemm.register_full_backward_hook(lambda *_: seen.append("called"))
    layer(torch.randn(3, 6, requires_grad=True)).sum().backward()
    assert seen == ["called"]


@pytest.mark.parametrize("kind", [fuselab.nn.LinearSigmoidResidual, fuselab.nn.LinearScaleBatchNorm])
def test_an_adapter_around_the_inner_layer_takes_effect(kind, x, no_grad):
    layer = kind(72, 40).to(x.device)
    layer.gemm = Wrapped(layer.gemm)
    assert_same(layer(x), kind.__base__.forward(layer, x))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.bn, "momentum", None),
        lambda layer: setattr(layer.bn, "track_running_stats", False),
        lambda layer: setattr(layer.bn, "bias", None),
        lambda layer: layer.bn.eval(),
        lambda layer: setattr(layer, "scale", nn.Parameter(layer.scale[:1])),
        lambda layer: setattr(layer.gemm, "bias", nn.Parameter(layer.gemm.bias[:1])),
    ],
    ids=["cumulative", "untracked", "no beta", "frozen", "one scale", "one bias"],
)
def test_batchnorm_that_is_set_up_another_way(x, change, no_grad):
    ours = fuselab.nn.LinearScaleBatchNorm(72, 40).to(x.device)
    change(ours)
    plain = fuselab.nn.restore(copy.deepcopy(ours))
    assert_same(*([layer(x), layer(x), layer.state_dict()] for layer in (ours, plain)))


def test_a_learned_scaling_factor(x):
    layer = fuselab.nn.LinearSigmoidResidual(72, 40).to(x.device).requires_grad_(False)
    layer.scaling_factor = nn.Parameter(torch.tensor(3.0, device=x.device))
    assert_same(torch.autograd.grad(layer(x).sum(), layer.scaling_factor), layer.gemm(x).sigmoid().sum())


@pytest.mark.parametrize("gradients", [False, True])
def test_a_parametrization_is_evaluated_once(pair, x, gradients):
    parametrize.register_parametrization(inner(pair[1]), "weight", counted := Doubling())
    counted.calls = 0
    with torch.set_grad_enabled(gradients):
        assert launches(lambda: pair[1](x)) == counted.calls == 1


@pytest.mark.parametrize("shape", [(150, 72), (3, 50, 72)], ids=str)
def test_the_output_is_a_tensor_of_its_own_and_keeps_its_hook_through_an_in_place_step(x, shape):
    y, seen = fuselab.nn.Linear(72, 40, device=x.device)(x.view(shape)), []
    assert not y._is_view()
    y.register_hook(seen.append)
    y.relu_().sum().backward()
    assert torch.equal(seen[0], (y > 0).float())


def test_changing_a_saved_input_is_an_error_only_where_the_backward_pass_needs_it(x):
    layer = fuselab.nn.Linear(72, 40, device=x.device)
    y = layer(changed := x.requires_grad_() + 0)
    changed.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = layer.requires_grad_(False)(changed := x + 0)
    changed.relu_()
    assert_same(torch.autograd.grad(y.sum(), x), layer.weight.sum(0).expand_as(x))


def test_flops_are_counted(pair, x):
    with FlopCounterMode(display=False) as counter:
        pair[1](x.requires_grad_()).sum().backward()
        torch.ops.fuselab.linear(x, inner(pair[1]).weight, None)
    assert counter.get_total_flops() == 4 * 2 * 150 * 72 * 40


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(72, 72), (2, 36, 72)], ids=str)
def test_a_checkpoint_may_be_computed_by_one_kernel_and_recomputed_by_the_other(x, bias, shape):
    layer, x = fuselab.nn.Linear(72, 72, bias, x.device), x[:72].view(shape).requires_grad_()
    with FlopCounterMode(display=False):
        y = checkpoint(layer, x, use_reentrant=False)
    assert_same(*(torch.autograd.grad(out.square().sum(), [x, layer.weight]) for out in (y, layer(x))))


def test_it_follows_the_setting_for_tf32(pair, x, no_grad):
    torch.set_float32_matmul_precision("high")
    try:
        assert launches(lambda: pair[1](x)) == 0
    finally:
        torch.set_float32_matmul_precision("highest")
    assert launches(lambda: pair[1](x)) == 1


def test_a_default_device_and_inference_mode_do_not_turn_it_off(pair, x):
    with torch.device(x.device), torch.inference_mode():
        assert launches(lambda: pair[1](x.clone())) == 1
