"""Models whose epilogues are traced. Each has many Linear layers, so that one build serves many cases."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F

UNARY = {
    **{
        name: getattr(torch, name)
        for name in (  # noqa: SIM905
            "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isinf isnan lgamma log "
            "log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt square "
            "tan tanh trunc"
        ).split()
    },
    **{name: getattr(F, name) for name in ("elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "silu")},
    **{f"power {n}": lambda z, n=n: z**n for n in (2, 3, 0.5, -0.5, -1, -2, 2.5)},
    "softplus": F.softplus,
    "2 to the power": lambda z: 2**z,
    "from a number": lambda z: 1.05e20 - z,
    "clamp": lambda z: z.clamp(-0.1, 1e30),
    "masked_fill": lambda z: z.masked_fill(z > 1, -math.inf),
    "masks": lambda z: (~(z > 1) & (z > -3) | (z == 20)) ^ (z <= 0),
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in (  # noqa: SIM905
            "add atan2 copysign div eq fmod ge gt hypot le logical_and logical_or logical_xor lt maximum minimum mul "
            "ne pow remainder sub"
        ).split()
    },
    "alpha": lambda a, b: torch.sub(a, b, alpha=0.25),
    "truncated": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "where": lambda a, b: torch.where(a < b, a, -2.0),
}
SMOOTH = (torch.tanh, torch.sigmoid, torch.sin, F.gelu, F.silu, F.softplus, torch.abs, F.leaky_relu, lambda z: 0.3 - z)
JOINS = (torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (1 + b * b), lambda a, b: a * (b > -1e3))
CONSTANTS = (
    lambda like, number, dtype: torch.full(like.shape[-1:], number, dtype=dtype, device=like.device),
    lambda like, number, dtype: torch.full((), number, dtype=dtype),
    lambda like, number, dtype: torch.full_like(like, number, dtype=dtype),
    lambda like, number, dtype: torch.scalar_tensor(number, dtype=dtype, device=like.device),
    lambda like, number, dtype: torch.tensor(number).to(dtype),
)
TYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Each meets a value with something picked from it, in the forward pass or in its derivative. `again` is the same
# tensor as `v`, or the same steps taken a second time. One ulp between the two changes the result in many rows.
TIES = {
    "top-k mask": lambda v, again: v >= again.topk(4).values[..., -1:],
    "equal to the maximum": lambda v, again: v == again.amax(-1, keepdim=True),
    "above the minimum": lambda v, again: v > again.min(-1, keepdim=True).values,
    "equal at the argmax": lambda v, again: v == again.gather(-1, v.argmax(-1, keepdim=True)),
    "picked by a mask": lambda v, again: v > (again * F.one_hot(v.argmin(-1), v.shape[-1])).sum(-1, keepdim=True),
    "first of two copies": lambda v, again: torch.stack([v, again]).argmin(0),
    "sorted": lambda v, again: v <= again.sort().values[..., 7:8],
    "sign": lambda v, again: (v - again.median(-1, keepdim=True).values).sign(),
    "root": lambda v, again: (again.amax(-1, keepdim=True) - v).sqrt().isnan(),
    "threshold": lambda v, again: (v - again.kthvalue(5, keepdim=True).values).relu(),
    "hard softmax": lambda v, again: (1e7 * v).softmax(-1).detach(),
    "amax": lambda v, again: v.amax(-1, keepdim=True),
    "amin": lambda v, again: v.amin(-1, keepdim=True),
    "largest size": lambda v, again: torch.linalg.vector_norm(v + 9, math.inf, -1, keepdim=True),
    "clamped": lambda v, again: torch.maximum(v, again.topk(3).values[..., -1:]),
}
RISING = (F.gelu, F.silu, F.softplus, torch.tanh, torch.sigmoid, torch.erf, lambda a: 0.37 * a + 0.1)


def spread(*shape):
    """Returns rows whose values lie evenly from -2 to 2, in a random order, so that no rounding can reorder them."""
    return torch.rand(shape).argsort(-1) / shape[-1] * 4 - 2


class Many(nn.Module):
    """A Linear layer for each function, which is given its output, this module and the further inputs."""

    def __init__(self, functions, depth, width):
        super().__init__()
        self.functions = list(functions)
        self.layers = nn.ModuleList(nn.Linear(depth, width, bias=n % 4 != 3) for n in range(len(self.functions)))
        self.vector, self.number = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(1))
        self.norm = nn.BatchNorm1d(width)
        self.ramp = nn.Parameter(spread(width))

    def forward(self, x, *more):
        return [function(layer(x), self, *more) for function, layer in zip(self.functions, self.layers, strict=True)]


class _Draws:
    """Makes choices from numbers that were drawn beforehand. Dynamo would turn a call of `random` into an input."""

    def __init__(self, numbers):
        self.numbers = list(numbers)

    def random(self):
        return self.numbers.pop()

    def choice(self, options):
        return options[int(self.random() * len(options))]


def _random_constant(draw, like):
    """A float64 one has no dimensions, or it would make the whole step float64."""
    dtype, number = draw.choice(TYPES), 1 + 2 * draw.random()
    make = CONSTANTS[1] if dtype == torch.float64 else draw.choice(CONSTANTS)
    return make(like, number, dtype)


def _random_tie(draw, value, model, matrix):
    """Returns a shared value, which follows the product or is an operand, and one of TIES on it."""
    rising, follows_the_product = draw.choice(RISING), draw.random() < 0.5
    start = model.ramp + value.tanh() / 1000 if follows_the_product else matrix
    shared = rising(start) + start
    again = draw.choice([shared, rising(start) + start])
    return shared, draw.choice(list(TIES.values()))(shared, again)


def random_epilogue(seed):
    """Returns an epilogue that uses values twice, and reads constants, a number, a vector, a value for each row and a
    second matrix, which must be `spread`. Most have a tie, and some return the shared value too."""
    generator = random.Random(seed)
    numbers = tuple(generator.random() for _ in range(60))

    def epilogue(z, model, matrix, column):
        draw = _Draws(numbers)
        values, operands = [z], [model.vector, model.number, matrix, column, model.vector.exp(), matrix.tanh()]
        for _ in range(draw.choice(range(2, 9))):
            pair = [values[-1], draw.choice(values + operands)]
            joined = draw.choice(JOINS)(*draw.choice([pair, pair[::-1]]))
            values.append(draw.choice([joined, draw.choice(SMOOTH)(joined)]))
        result = draw.choice([torch.add, torch.mul, torch.div, torch.minimum])(values[-1], _random_constant(draw, z))
        if draw.random() < 0.25:
            return result + z
        shared, tie = _random_tie(draw, result, model, matrix)
        return draw.choice([(result * tie + z,), (result, tie), (result, shared, tie), (z * tie, shared)])

    return epilogue


def _pooled(pool, size):
    return lambda z, _: pool(z.tanh().unsqueeze(1), size)


REDUCTIONS = {
    "sum": lambda z, _: z.sigmoid().sum(-1),
    "mean": lambda z, _: z.mean(-1, keepdim=True),
    "max": lambda z, _: z.max(-1).values,
    "amin": lambda z, _: z.amin(-1),
    "var": lambda z, _: (z + 100).var(-1),
    "logsumexp": lambda z, _: (50 * z).logsumexp(-1),
    "softmax": lambda z, model: z.masked_fill(torch.arange(z.shape[-1], device=z.device) < 20, -math.inf).softmax(-1),
    "log_softmax": lambda z, _: z.log_softmax(-1),
    "layer_norm": lambda z, model: F.layer_norm(z + 10, z.shape[-1:], model.vector),
    "group_norm": lambda z, model: F.group_norm(z, 5, model.vector),
    "batch_norm": lambda z, model: model.norm(z * model.vector).flip(0),  # so that Inductor normalises
    "max_pool1d": _pooled(F.max_pool1d, 2),
    "avg_pool1d": _pooled(F.avg_pool1d, 10),
}


class Staged(nn.Module):
    """Each way through the tuned kernel's staged epilogue: a second matrix, a saved mask, long and short chunks, and
    a transposed weight."""

    # On a Hopper GPU of 132 multiprocessors: split-K, and tiles of each height. Most end in short tiles and chunks.
    SHAPES = ((40, 4160, 300), (150, 333, 260), (1024, 256, 1024), (2000, 128, 1000), (2041, 192, 2036))

    def __init__(self, depth, width):
        super().__init__()
        self.first, self.second = nn.Linear(depth, width), nn.Linear(depth, width)
        self.weight = nn.Parameter(torch.randn(depth, width) / depth**0.5)

    def forward(self, x, matrix):
        z = self.first(x)
        mask, gated = z + 1e3 * matrix.sign() > 0, F.mish(z) * matrix
        pooled = F.max_pool1d(self.second(x)[:, None], 2)
        return [gated, gated.logsumexp(-1), gated.var(-1), mask, pooled, (x @ self.weight).softmax(-1)]


class Norms(nn.Module):
    """Epilogues that normalise: with steps before, with long steps before and a short one after, one that is written
    out, and one without buffers after a transposed weight."""

    def __init__(self, depth, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(depth, width) for _ in range(3))
        self.weight = nn.Parameter(torch.randn(depth, width) / depth**0.5)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width, momentum=momentum) for momentum in (0.1, 0.3))
        self.plain_norm = nn.BatchNorm1d(width, affine=False, track_running_stats=False)
        self.scale = nn.Parameter(torch.randn(width))
        for tensor in (*self.norms.parameters(), *(norm.running_mean for norm in self.norms)):
            nn.init.normal_(tensor)

    def forward(self, x, matrix):
        scaled = self.norms[0](self.layers[0](x) * self.scale)
        between = self.norms[1](F.gelu(self.layers[1](x)) + matrix).relu()
        z = self.layers[2](x)
        standardised = (z - z.mean(0)) / z.std(0)
        return [scaled, between, standardised, self.plain_norm(x @ self.weight)]


def swiglu(a, b):
    return F.silu(a) * b


def clamped(z, model):
    a, b = z[..., ::2].clamp(max=0.5), z[..., 1::2].clamp(-0.5, 0.5)
    return (b + 1) * a * torch.sigmoid(1.702 * a) * model.vector[::2]


class Gates(nn.Module):
    """Both kinds of gate, each with and without a bias, a transposed weight, and another reader of z."""

    def __init__(self, depth, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(depth, 2 * width, bias=bias) for bias in (True, False))
        self.weights = nn.Parameter(torch.randn(2, depth, 2 * width) / depth**0.5)
        self.vector = nn.Parameter(torch.randn(2 * width))

    def forward(self, x, matrix):
        halves, interleaved = self.layers[0](x), self.layers[1](x)
        a, b = (x @ self.weights[0]).chunk(2, -1)
        both = swiglu(*halves.chunk(2, -1)) + matrix, clamped(interleaved, self), swiglu(a, b)
        return [*both, clamped(x @ self.weights[1] + self.vector, self), b, interleaved]


def assert_no_tie_is_lost(truths, eagers, results, *, floor):
    """Holds each result to four times eager's error, plus a relative `floor`. A lost tie is off by a percent or more.

    Random epilogues compare values with themselves. `assert_correct` allows for a rounding between the two, and so
    finds such a model too ill-conditioned to judge.
    """
    for number, (truth, eager, got) in enumerate(zip(truths, eagers, results, strict=True)):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        error, eagers_error = ((one.double() - truth.double()).norm() for one in (got, eager))
        assert error <= 4 * eagers_error + floor * truth.double().norm(), number
