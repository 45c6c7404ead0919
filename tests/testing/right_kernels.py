"""Kernels that are right, written as a GPU's would be: in tiles, in another order, with a backward pass by hand.

Run it to count false alarms: `python tests/testing/right_kernels.py SEEDS [NAME...]`.
"""

import math
import sys

import torch
from torch import nn
from torch.nn import functional as F

from fuselab.testing import assert_correct

TYPES = (torch.float32, torch.bfloat16, torch.float16)


def function_of(forward, backward):
    """`forward` returns its output and what to save. Both compute in fp32, and round once, as most kernels do."""

    def wide(values):
        return [x.float() if x.is_floating_point() else x for x in values]

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output, ctx.saved = forward(*wide(inputs))
            return output.to(inputs[0].dtype)

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream.float(), *ctx.saved)

    return Kernel.apply


def serial_sum(x, dim):
    """Adds 8 lanes term by term, and then the lanes."""
    lanes = F.pad(x.movedim(dim, -1), (0, -x.shape[dim] % 8)).unflatten(-1, (-1, 8))
    return sum(lanes.unbind(-2)).sum(-1)


def tiled_product(a, b):
    return sum(one @ other for one, other in zip(a.split(16, -1), b.split(16, -2), strict=True))


def layer_norm_forward(x, gain, bias):
    centred = x - (serial_sum(x, -1) / x.shape[-1])[:, None]
    scale = (serial_sum(centred * centred, -1) / x.shape[-1] + 1e-5).rsqrt()[:, None]
    return centred * scale * gain + bias, (centred * scale, scale, gain)


def layer_norm_backward(dy, unit, scale, gain):
    g = dy * gain
    means = [(serial_sum(terms, -1) / unit.shape[-1])[:, None] for terms in (g, g * unit)]
    return scale * (g - means[0] - unit * means[1]), serial_sum(dy * unit, 0), serial_sum(dy, 0)


def softmax_forward(x):
    powers = ((x - x.amax(-1, keepdim=True)) * math.log2(math.e)).exp2()
    y = powers * (1 / serial_sum(powers, -1))[:, None]
    return y, (y,)


def swiglu_backward(dy, a, b):
    gate = 1 / (1 + (-a).exp())
    return dy * b * (gate + a * gate * (1 - gate)), dy * a * gate


def cross_entropy_forward(logits, labels):
    live = labels != -100
    total = logits.logsumexp(1)
    losses = (total - logits.gather(1, labels.clamp_min(0)[:, None])[:, 0]).where(live, 0)
    return serial_sum(losses, 0) / live.sum(), (softmax_forward(logits)[0], labels, live)


def cross_entropy_backward(dy, chances, labels, live):
    picked = F.one_hot(labels.clamp_min(0), chances.shape[1])
    return (chances - picked) * live[:, None] * dy / live.sum(), None


def attention_forward(q, k, v, mask):
    scores = (tiled_product(q, k.mT) * q.shape[-1] ** -0.5).masked_fill(~mask, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    chances = (scores - total).exp().where(mask, 0)
    output = tiled_product(chances, v)
    return output, (q, k, v, chances, output)


def attention_backward(dy, q, k, v, chances, output):
    scores = chances * (dy @ v.mT - (dy * output).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    return tiled_product(scores, k), tiled_product(scores.mT, q), tiled_product(chances.mT, dy), None


def linear_relu_forward(x, weight, bias):
    z = tiled_product(x, weight.T) + bias
    return z.clamp_min(0), (x, weight, z > 0)


def linear_relu_backward(dy, x, weight, live):
    return tiled_product(dy * live, weight), tiled_product((dy * live).T, x), serial_sum(dy * live, 0)


def row_max_forward(x):
    last = x.shape[-1] - 1 - x.flip(-1).argmax(-1)  # of equal values it takes the last, where amax splits the gradient
    return x.amax(-1), (F.one_hot(last, x.shape[-1]),)


def divergence_forward(log_chances, target):
    return serial_sum((torch.xlogy(target, target) - target * log_chances).flatten(), 0) / len(target), (target,)


def soft_labels_forward(logits, target):
    """Relies on the target's rows adding up to 1."""
    return logits.logsumexp(-1) - serial_sum(logits * target, -1), (softmax_forward(logits)[0] - target,)


class FusedBlock(nn.Module):
    """A Linear layer and a BatchNorm, under other names, with the weight transposed."""

    def __init__(self):
        super().__init__()
        self.w, self.b, self.bn = nn.Parameter(torch.empty(24, 40)), nn.Parameter(torch.empty(40)), nn.BatchNorm1d(40)

    def forward(self, x):
        return self.bn((tiled_product(x.float(), self.w.float()) + self.b).to(x.dtype)).tanh()


def cases(dtype):
    """By name: a kernel, its reference and their inputs."""

    def randn(*shape):
        return torch.randn(shape).to(dtype).requires_grad_()

    def chances(*shape):
        return torch.randn(shape).softmax(-1).to(dtype)

    block = nn.Sequential(nn.Linear(24, 40), nn.BatchNorm1d(40), nn.Tanh())
    return {
        "layer_norm": (
            function_of(layer_norm_forward, layer_norm_backward),
            lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
            (randn(20, 96), randn(96), randn(96)),
        ),
        "softmax": (
            function_of(softmax_forward, lambda dy, y: y * (dy - serial_sum(dy * y, -1)[:, None])),
            lambda x: x.softmax(-1),
            (randn(12, 80),),
        ),
        "swiglu": (
            function_of(lambda a, b: (a / (1 + (-a).exp()) * b, (a, b)), swiglu_backward),
            lambda a, b: F.silu(a) * b,
            (randn(10, 48), randn(10, 48)),
        ),
        "cross_entropy": (
            function_of(cross_entropy_forward, cross_entropy_backward),
            F.cross_entropy,
            (randn(24, 50), torch.randint(50, (24,))),
        ),
        "attention": (
            function_of(attention_forward, attention_backward),
            lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
            (randn(2, 20, 16), randn(2, 24, 16), randn(2, 24, 16), torch.rand(20, 24) > 0.3),
        ),
        "linear_relu": (
            function_of(linear_relu_forward, linear_relu_backward),
            lambda x, weight, bias: F.relu(F.linear(x, weight, bias)),
            (randn(40, 64), randn(56, 64), randn(56)),
        ),
        "row_max": (
            function_of(row_max_forward, lambda dy, picked: dy[:, None] * picked),
            lambda x: x.amax(-1),
            (randn(18, 70),),
        ),
        "divergence": (
            function_of(divergence_forward, lambda dy, target: (-target * dy / len(target), None)),
            lambda log_chances, target: F.kl_div(log_chances, target, reduction="batchmean"),
            (chances(12, 40).log().requires_grad_(), chances(12, 40)),
        ),
        "soft_labels": (
            function_of(soft_labels_forward, lambda dy, slope: (dy[:, None] * slope, None)),
            lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
            (randn(20, 30), chances(20, 30)),
        ),
        "module": (FusedBlock().to(dtype), block.to(dtype), (randn(32, 24),)),
    }


def alarms(seeds, names=()):
    """Yields each false alarm. The seeds take the types in turn."""
    for seed in seeds:
        torch.manual_seed(seed)
        dtype = TYPES[seed % len(TYPES)]
        for name, case in cases(dtype).items():
            try:
                if name in names or not names:
                    assert_correct(*case, seed=seed, cause=False)
            except AssertionError as alarm:
                yield f"{name}, {dtype}, seed {seed}: {str(alarm).splitlines()[0]}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    count = 0
    for count, alarm in enumerate(alarms(range(int(sys.argv[1])), sys.argv[2:]), 1):
        print(count, alarm, flush=True)
    print(f"{count} false alarms over {sys.argv[1]} seeds")
