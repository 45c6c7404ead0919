"""Undefined and sparse gradients, inference mode and autocast: through the layers, and through the operators."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fuselab.nn import compiler
from profiled import LIBRARY_GEMMS, assert_same, launches, operators_used


class Stop(torch.autograd.Function):
    """Sends back no gradient, as DDP does for an output that the loss did not use."""

    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, dy: None)


@pytest.fixture(params=["layer", "exported"])
def runnable_pair(request, pair, x):
    """The plain layer and ours, as they are or as exported programs, which call the operators."""
    if request.param == "layer":
        return pair
    with torch.no_grad():
        return [torch.export.export(layer.eval(), (x,)).module() for layer in pair]


def test_an_undefined_gradient_stays_undefined(runnable_pair, x):
    def defined(layer):
        starts = [x.requires_grad_(), *layer.parameters()]
        first = torch.autograd.grad(Stop.apply(layer(x)).sum(), starts, allow_unused=True)
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        second = torch.autograd.grad(Stop.apply(slope).sum(), starts, allow_unused=True)
        return [gradient is not None for gradient in (*first, *second)]

    plain, ours = map(defined, runnable_pair)
    assert ours == plain and not all(plain)


@pytest.mark.parametrize("pair", ["linear"], indirect=True)
def test_a_sparse_gradient(pair, x):
    def gradients(layer):
        picked = layer(x).gather(0, torch.tensor([[3, 9]], device=x.device), sparse_grad=True)
        return torch.autograd.grad(picked.sum(), [x, layer.weight])

    x.requires_grad_()
    assert_same(*map(gradients, reversed(pair)))


def test_enable_grad_records_nothing_in_inference_mode(runnable_pair, x):
    plain, ours = runnable_pair
    with torch.inference_mode(), torch.enable_grad():
        for given in (x, x + 0):  # the second is an inference tensor
            y = ours(given)
            assert_same(y, plain(given))
            assert not y.requires_grad
        assert launches(lambda: ours(x)) == 1


@pytest.mark.parametrize("forward_too", [False, True])
def test_autocast_does_what_it_does_to_the_plain_layer(runnable_pair, x, forward_too):
    def results(layer):
        with torch.autocast(x.device.type, torch.bfloat16):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=forward_too):
                y = layer(x.requires_grad_())
            return y, torch.autograd.grad(y, [x, *layer.parameters()], torch.ones_like(y).cumsum(0).cos())

    plain, ours = map(results, runnable_pair)
    assert_close(ours, plain, rtol=0.02, atol=0.2)  # the types are equal, and the values to bf16's accuracy


@pytest.mark.parametrize("suffix", ["", "_fp32"])
@pytest.mark.parametrize("name", ["linear", "linear_sigmoid_residual", "linear_scale_batchnorm"])
def test_in_autocast_an_operator_has_the_type_that_it_promises_a_compiler(x, name, suffix):
    vectors, count = torch.rand(6, 72, device=x.device), torch.tensor(0, device=x.device)
    further = {"linear": [], "linear_sigmoid_residual": [2.0]}.get(name, [*vectors[1:], count, 0.1, 1e-5, False])
    operator = getattr(torch.ops.fuselab, name + suffix)
    arguments = (x, x[:72].clone(), vectors[0], *further)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")
        y = operator(*arguments)
    assert not suffix or torch.equal(y, operator(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("pair", ["sigmoid"], indirect=True)
@pytest.mark.parametrize("backend", ["inductor", compiler.backend], ids=["accelerate", "back end"])
def test_a_compiled_fp32_part_whose_backward_pass_is_called_inside_autocast(pair, x, backend):
    """The checkpoint puts an operator of the forward pass into the backward graph, which is compiled in autocast."""
    torch.compiler.reset()
    plain, ours = pair
    layer = ours if backend == "inductor" else plain
    compiled = torch.compile(lambda x: checkpoint(layer, x.sin(), use_reentrant=False).sin(), backend=backend)
    x.requires_grad_()
    loss = compiled(x).sum()
    with torch.autocast(x.device.type, torch.bfloat16):
        found = torch.autograd.grad(loss, [x, *layer.parameters()])
        with torch.autocast(x.device.type, enabled=False):
            loss = compiled(x).sum()
        assert not LIBRARY_GEMMS & set(operators_used(loss.backward))
    assert_same(found, torch.autograd.grad(plain(x.sin()).sin().sum(), [x, *plain.parameters()]))
