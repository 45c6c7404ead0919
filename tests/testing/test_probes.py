"""Each probe finds its kind of fault in a kernel that is right on the given input."""

import math
import subprocess
import sys

import pytest
import torch
from right_kernels import function_of
from torch.nn import functional as F

from fuselab.judge.policy import Trial
from fuselab.judge.probes import Repeated, offsets
from fuselab.testing import WrongKernel, assert_correct


def rows(*shape, dtype=torch.float32):
    return torch.randn(shape or (16, 64), generator=torch.Generator().manual_seed(0)).to(dtype)


def dense(x):
    """Reads a matrix as a kernel does that takes its rows to lie end to end."""
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())[x.storage_offset() :]
    return F.pad(memory, (0, x.numel()))[: x.numel()].view(x.shape)


def softmax(x):
    return x.softmax(-1)


def masked_mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1).clamp_min(1)


def running_softmax(x):
    """Rescales by exp(old maximum - new maximum), which is NaN while both are -inf."""
    top, total = torch.full((len(x), 1), -math.inf), 0
    for tile in x.split(16, 1):
        new = top.maximum(tile.amax(1, keepdim=True))
        top, total = new, total * (top - new).exp() + (tile - new).exp().sum(1, keepdim=True)
    return (x - top).exp() / total


FAULTS = {
    "an input's strides": ("strides", lambda x: softmax(dense(x)), softmax, (rows(),)),
    "the upstream gradient's strides": (
        "strides",
        function_of(lambda x: (x.sin(), (x,)), lambda dy, x: dense(dy) * x.cos()),
        torch.sin,
        (rows().requires_grad_(),),
    ),
    "whole tiles only": ("sizes", lambda x: x[:, : x.shape[1] // 32 * 32].sum(1), lambda x: x.sum(1), (rows(),)),
    "a squeezed batch": ("sizes", lambda x: x.sum(1, keepdim=True).squeeze(), lambda x: x.sum(1), (rows(),)),
    "no maximum": ("large_values", lambda x: x.exp() / x.exp().sum(-1, keepdim=True), softmax, (rows(),)),
    "a square in fp16": (
        "large_values",
        lambda x: (x * x).float().sum(1).sqrt().half(),
        lambda x: x.float().norm(dim=1).half(),
        (rows(dtype=torch.float16),),
    ),
    "an empty row": (
        "masks",
        lambda x, mask: (x * mask).sum(1) / mask.sum(1),
        masked_mean,
        (rows(), rows().T.reshape(16, 64) > 0),
    ),
    "ignored labels": (
        "masks",
        lambda x, labels: F.cross_entropy(x, labels, reduction="none").mean(),
        F.cross_entropy,
        (rows(), torch.arange(16)),
    ),
    "scores that start with -inf": ("masks", running_softmax, softmax, (rows(),)),
    "a gradient for each of equal maxima": (
        "masks",
        function_of(lambda x: (x.amax(1), (x == x.amax(1, True),)), lambda dy, picked: dy[:, None] * picked),
        lambda x: x.amax(1),
        (rows().requires_grad_(),),
    ),
    "a dropped NaN": ("non_finite", lambda x: x.fmax(torch.zeros(())), torch.relu, (rows(),)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_probe_finds_a_fault_that_the_given_input_hides(fault):
    probe, *arguments = FAULTS[fault]
    assert_correct(*arguments, probes=())
    with pytest.raises(WrongKernel, match=f"fails the probe {probe}") as caught:
        assert_correct(*arguments, probes=probe, cause=False)
    assert caught.value.verdict.failed_probes == [probe]


def test_a_kernel_may_refuse_a_probe_but_not_the_given_input():
    def kernel(x):
        if not x.is_contiguous():
            raise ValueError("x must be contiguous")
        return softmax(dense(x))

    assert assert_correct(kernel, softmax, (rows(),)).refused == ("strides",)
    with pytest.raises(ValueError, match="must be contiguous"):
        assert_correct(kernel, softmax, (rows().T,))


def test_a_probe_that_the_reference_refuses_is_dropped():
    result = assert_correct(lambda x: x.view(4, 4, 64).sum(1), lambda x: x.reshape(4, 4, 64).sum(1), (rows(),))
    assert "sizes" in result.dropped and "sizes" not in result.passed


def test_sizes_that_must_agree_change_together():
    seen = set()

    def kernel(a, b):
        seen.add((*a.shape, *b.shape))
        return a @ b

    assert_correct(kernel, torch.matmul, (rows(16, 64), rows(64, 48)), probes="sizes")
    assert {(16, 65, 65, 48), (16, 1, 1, 48), (33, 64, 64, 48), (16, 64, 64, 63)} <= seen


def test_an_index_that_wraps_around_is_found(monkeypatch):
    """The limit of a 16-bit index stands in for that of a 32-bit one."""
    monkeypatch.setattr(offsets, "TRIAL", Trial("over 2^15 elements", probe="offsets", variation=Repeated(2**15)))

    def kernel(index_type):
        return lambda x: x.flatten()[torch.arange(x.numel()).to(index_type).long().clamp_min(0)].view(x.shape).sin()

    assert assert_correct(kernel(torch.int32), torch.sin, (rows(),), probes="offsets").passed == ("offsets",)
    with pytest.raises(WrongKernel, match="fails the probe offsets"):
        assert_correct(kernel(torch.int16), torch.sin, (rows(),), probes="offsets")


FAULTING = """
import torch
from fuselab.testing import assert_correct

def kernel(x):
    return x[torch.arange(max(16, len(x)), device=x.device)].sin()

try:
    assert_correct(kernel, lambda x: x.sin(), (torch.randn(16, 64, device="cuda"),), probes="sizes", cause=False)
except AssertionError as error:
    print(error)
"""


@pytest.mark.gpu
def test_a_fault_of_the_gpu_is_a_failure_and_no_refusal():
    done = subprocess.run([sys.executable, "-c", FAULTING], capture_output=True, text=True)
    assert "fails the probe sizes (x.shape[0] = 1)" in done.stdout, done.stderr
