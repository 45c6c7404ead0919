"""A kernel library's test of an RMSNorm with a backward pass by hand. Run it with `pytest examples/testing`.

The kernels are written in plain PyTorch, so that this runs anywhere. Yours would launch Triton or CUDA.
"""

import pytest
import torch

from fuselab.testing import assert_correct

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPS = 1e-6


def reference(x, gain):
    return torch.nn.functional.rms_norm(x, gain.shape, gain, EPS)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        scale = (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale * gain).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        x, gain, scale = ctx.saved_tensors
        unit = x * scale
        scaled = upstream.float() * gain
        to_x = scale * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return to_x, (upstream * unit).sum(0)


class ForgetsTheScale(RmsNorm):
    """Its backward pass takes the scale for a constant."""

    @staticmethod
    def backward(ctx, upstream):
        x, gain, scale = ctx.saved_tensors
        return scale * upstream * gain, (upstream * x * scale).sum(0)


def inputs(dtype):
    torch.manual_seed(0)
    x = torch.randn(32, 128, dtype=dtype, device=DEVICE, requires_grad=True)
    gain = torch.randn(128, dtype=dtype, device=DEVICE, requires_grad=True)
    return x, gain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm(dtype):
    assert_correct(RmsNorm.apply, reference, inputs(dtype))


def test_what_a_failure_looks_like():
    with pytest.raises(AssertionError, match="gradient of x") as failure:
        assert_correct(ForgetsTheScale.apply, reference, inputs(torch.bfloat16))
    print(failure.value)
