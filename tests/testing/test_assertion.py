"""`assert_correct` as the author of a kernel library calls it: arguments, gradients, modules and messages."""

import contextlib
import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from right_kernels import FusedBlock, alarms, function_of
from torch import nn
from torch.nn import functional as F

from fuselab.testing import WrongKernel, assert_correct

TYPES = [torch.float32, torch.bfloat16]


def gated(x, gate):
    return (x.float() * gate.float().sigmoid()).to(x.dtype)


def gate_kernel(backward=lambda dy, x, s: (dy * s, dy * x * s * (1 - s))):
    return function_of(lambda x, gate: (x * gate.sigmoid(), (x, gate.sigmoid())), backward)


def gate_inputs(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return tuple(torch.randn(24, 40, dtype=dtype, device=device, requires_grad=True) for _ in range(2))


def failure(*arguments, **options):
    with pytest.raises(WrongKernel) as caught:
        assert_correct(*arguments, **options)
    return caught.value


@pytest.mark.slow
def test_right_kernels_raise_no_alarm():
    assert list(alarms(range(3))) == []


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])
def test_the_result_lists_each_error_beside_its_limit(dtype, precision, device):
    result = assert_correct(gate_kernel(), gated, gate_inputs(dtype, device))
    assert result.precision == precision
    assert {check.tensor for check in result.checks} == {"output", "gradient of x", "gradient of gate"}
    assert all(0 < check.error.norm < check.limit.norm for check in result.checks)
    assert set(result.passed) == {"strides", "sizes", "large_values"}
    assert "gradient of gate" in str(result)


def test_the_truth_is_float64_where_the_reference_casts_to_float32():
    """Against a truth in float32, the reference itself would have no error."""
    x, gate = (given.detach() for given in gate_inputs())
    (check, *_) = assert_correct(gated, gated, (x, gate), probes=()).checks
    assert check.error.norm > 1e-8


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("backward", "said"),
    [
        (lambda dy, x, s: (dy * s, dy * x * s), "the gradient of gate is off"),
        (lambda dy, x, s: (s, x * s * (1 - s)), "upstream gradient.*the gradient of x is off"),
        (lambda dy, x, s: (dy * s, None), "the gradient of gate is missing"),
    ],
    ids=["wrong slope", "upstream taken for ones", "missing"],
)
def test_a_wrong_gradient_is_named(backward, said, dtype):
    with pytest.raises(AssertionError, match=said):
        assert_correct(gate_kernel(backward), gated, gate_inputs(dtype))
    assert_correct(gate_kernel(backward), gated, gate_inputs(dtype), backward=False, probes=())


def test_a_backward_pass_may_not_overwrite_its_upstream_gradient():
    kernel = gate_kernel(lambda dy, x, s: (dy * s, dy.mul_(x * s * (1 - s))))
    assert "overwrote the upstream gradient" in str(failure(kernel, gated, gate_inputs()))


def test_backward_true_judges_inputs_that_are_not_marked():
    kernel, inputs = gate_kernel(lambda dy, x, s: (dy, dy)), tuple(x.detach() for x in gate_inputs())
    assert_correct(kernel, gated, inputs, probes=())
    assert "gradient of x" in str(failure(kernel, gated, inputs, backward=True))


def test_an_unmarked_target_wants_no_gradient():
    def reference(x, target):
        return (x - target).square().sum(1)

    kernel = function_of(lambda x, t: (reference(x, t), (x - t,)), lambda dy, gap: (2 * dy[:, None] * gap, None))
    result = assert_correct(kernel, reference, torch.randn(2, 9, 20).unbind(), backward=True, probes=())
    assert {check.tensor for check in result.checks} == {"output", "gradient of x"}


def test_the_exception_holds_an_input_that_shows_the_fault():
    kernel = gate_kernel(lambda dy, x, s: (dy * s, dy * x * s))
    error = failure(kernel, gated, gate_inputs(), seed=3)
    x, gate = (given.requires_grad_() for given in error.inputs)
    mine, theirs = (torch.autograd.grad(call(x, gate), gate, error.upstream)[0] for call in (kernel, gated))
    assert not torch.allclose(mine, theirs, atol=0.01)
    assert "seed=3" in str(error) and len(str(error).splitlines()) < 8


def test_keywords_and_several_outputs():
    def reference(x, *, power):
        return x.abs() ** power, x.sum(1)

    inputs = {"x": torch.randn(9, 20), "power": 2}
    assert_correct(lambda power, x: (x * x, x.sum(1)), reference, inputs)
    assert "output 1 is off" in str(failure(lambda power, x: (x * x, x[:, 1:].sum(1)), reference, inputs))


def test_a_module_gets_the_references_weights_and_its_buffers_are_judged():
    reference, kernel = nn.Sequential(nn.Linear(24, 40), nn.BatchNorm1d(40), nn.Tanh()), FusedBlock()
    before = copy.deepcopy(reference.state_dict())
    result = assert_correct(kernel, reference, (torch.randn(32, 24),), probes=())
    assert {"gradient of 0.weight", "1.running_var"} <= {check.tensor for check in result.checks}
    kernel.bn.momentum = 0.9
    assert "running_mean" in str(failure(kernel, reference, (torch.randn(32, 24),), cause=False))
    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)


def test_bf16_that_is_cut_off_is_within_its_limit_and_wrong():
    def cut_off(x, gate):
        return ((x.float() * gate.float().sigmoid()).view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()

    error = failure(cut_off, gated, gate_inputs(torch.bfloat16), backward=False)
    assert error.verdict.cause_kind == "bias" and "cut off" in str(error)
    assert all(check.passed for check in error.verdict.checks)


def test_a_lower_class_can_be_stated():
    inputs = torch.randn(30, 64), torch.randn(64, 20)

    def short(a, b):
        return a.half().float() @ b.half().float()

    assert "meets the lower precision tf32" in str(failure(short, torch.matmul, inputs))
    assert_correct(short, torch.matmul, inputs, precision="tf32", probes="strides")


@pytest.mark.parametrize("kernel", [gate_kernel(), gate_kernel(lambda dy, x, s: (dy, dy))], ids=["right", "wrong"])
def test_it_leaves_the_inputs_the_generator_and_the_flags_alone(kernel, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    inputs = gate_inputs()
    values, state = copy.deepcopy(inputs), torch.get_rng_state()
    with contextlib.suppress(WrongKernel):
        assert_correct(kernel, gated, inputs)
    assert all(x.equal(before) and x.grad is None for x, before in zip(inputs, values, strict=True))
    assert torch.get_rng_state().equal(state)
    assert torch.is_grad_enabled() and torch.get_float32_matmul_precision() == "high"
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"inputs": 3}, "tuple of arguments"),
        ({"inputs": (1, 2)}, "no tensor among"),
        ({"kernel": "relu"}, "kernel must be a function"),
        ({"probes": ["stride"]}, "there is no probe 'stride'"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"backward": "yes"}, "backward must be"),
        ({"reference": lambda x: F.dropout(x, 0.5)}, "reference is random"),
    ],
)
def test_bad_arguments_are_named(changed, said):
    with pytest.raises((TypeError, ValueError), match=said):
        assert_correct(**{"kernel": torch.relu, "reference": torch.relu, "inputs": (torch.randn(9, 20),)} | changed)


@pytest.mark.slow
def test_the_example_passes():
    example = Path(__file__).parents[2] / "examples" / "testing"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", example], capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()


def test_a_reference_may_read_a_number_out_of_a_tensor():
    assert_correct(lambda x: x / x.max(), lambda x: x / float(x.max()), (torch.rand(9, 20),), probes=())
