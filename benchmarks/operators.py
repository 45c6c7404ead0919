"""Makes single operators for the benchmark of `enable`: batched products and attention."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from subjects import Subject

# Matrices, rows, in and out.
BATCHED_SHAPES = [
    (128, 512, 1024, 2048), (8, 2048, 2048, 2048), (64, 256, 1024, 1024), (192, 512, 64, 512), (1024, 128, 128, 128),
]  # fmt: skip
CPU_BATCHED_SHAPES = [(8, 384, 512, 512), (64, 64, 64, 64), (2, 4, 4, 4)]
# Batch, heads, length, head size, and whether it is causal.
ATTENTION_SHAPES = [
    (16, 12, 512, 64, False), (8, 12, 1024, 64, True), (2, 16, 4096, 64, False), (4, 16, 2048, 128, True),
    (2, 16, 4096, 128, False),
]  # fmt: skip


class _TimesAStack(nn.Module):
    def __init__(self, stack: Tensor) -> None:
        super().__init__()
        self.stack = nn.Parameter(stack)

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x, self.stack)


class _Attends(nn.Module):
    """Attention of its input, the queries, to keys and values that it keeps."""

    def __init__(self, key: Tensor, value: Tensor, **options: Any) -> None:
        super().__init__()
        self.key = nn.Parameter(key)
        self.value = nn.Parameter(value)
        self.options = options

    def forward(self, query: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(query, self.key, self.value, **self.options)


def _name(*sizes: int) -> str:
    return " x ".join(map(str, sizes))


def _batched(matrices: int, rows: int, depth: int, out: int) -> Subject:
    x = torch.randn(matrices, rows, depth, requires_grad=True)
    return Subject(_name(matrices, rows, depth, out), _TimesAStack(torch.randn(matrices, depth, out)), x)


def batched_products(*, gpu: bool) -> Iterator[Subject]:
    """Yields a `bmm` at each of the fixed shapes."""
    for shape in BATCHED_SHAPES if gpu else CPU_BATCHED_SHAPES:
        yield _batched(*shape)


def _log_uniform(draw: random.Random, least: int, most: int) -> int:
    return round(2 ** draw.uniform(math.log2(least), math.log2(most)))


def random_batched_products(count: int, seed: int, *, gpu: bool) -> Iterator[Subject]:
    """Yields `bmm`s of log-uniform sizes, with up to 1,024 matrices of 16 to 4,096 a side. Half are multiples of 64."""
    draw = random.Random(seed)
    most_flops = 1e11 if gpu else 2e9
    while count:
        step = draw.choice([1, 64])
        matrices = _log_uniform(draw, 2, 1024)
        rows, depth, out = (step * math.ceil(_log_uniform(draw, 16, 4096) / step) for _ in range(3))
        if 2 * matrices * rows * depth * out <= most_flops and matrices * (rows + out) * (depth + out) <= 2**28:
            count -= 1
            yield _batched(matrices, rows, depth, out)


def _attention(name: str, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Subject:
    return Subject(name, _Attends(key, value, **options), query.requires_grad_())


def attention() -> Iterator[Subject]:
    """Yields attention at each of the fixed shapes."""
    for *shape, is_causal in ATTENTION_SHAPES:
        operands = (torch.randn(shape) for _ in range(3))
        yield _attention(_name(*shape) + (", causal" if is_causal else ""), *operands, is_causal=bool(is_causal))


def _spread(x: Tensor, decades: int) -> Tensor:
    return torch.logspace(-decades / 2, decades / 2, x.shape[-1])


def _square(query: Tensor) -> Tensor:
    return torch.randn(query.shape[2], query.shape[2])


KINDS_OF_ATTENTION: dict[str, Callable[[Tensor, Tensor, Tensor], tuple[tuple[Tensor, ...], dict[str, Any]]]] = {
    "a causal mask, as a tensor": lambda q, k, v: ((q, k, v), {"attn_mask": (_square(q) < math.inf).tril()}),
    "a random mask": lambda q, k, v: ((q, k, v), {"attn_mask": _square(q) > 0}),
    "causal, four queries to a key": lambda q, k, v: (
        (q, k[:, ::4].clone(), v[:, ::4].clone()),
        {"is_causal": True, "enable_gqa": True},
    ),
    "peaked: scores of 30 randn": lambda q, k, v: ((30 * q, k, v), {}),
    "tokens' values from 1e-6 to 1e6": lambda q, k, v: ((q, k, v * _spread(v.mT, 12)[:, None]), {}),
    "features from 0.1 to 10 that the keys undo": lambda q, k, v: ((q * _spread(q, 2), k / _spread(k, 2), v), {}),
    "the same from 1e-6 to 1e6": lambda q, k, v: ((q * _spread(q, 12), k / _spread(k, 12), v), {}),
}


def kinds_of_attention(*shape: int) -> Iterator[Subject]:
    """Yields attention of that shape for each mask and each kind of data."""
    for name, change in KINDS_OF_ATTENTION.items():
        operands, options = change(*(torch.randn(shape) for _ in range(3)))
        yield _attention(name, *operands, **options)


def random_attention(count: int, seed: int) -> Iterator[Subject]:
    """Yields attention with up to 1,024 heads and lengths up to 8,192. A third each is plain, causal and cross."""
    draw = random.Random(seed)
    while count:
        kind = draw.choice(["plain", "causal", "cross"])
        heads, queries = _log_uniform(draw, 1, 1024), _log_uniform(draw, 16, 8192)
        keys = _log_uniform(draw, 16, 8192) if kind == "cross" else queries
        depth = draw.choice([32, 48, 64, 64, 80, 96, 128, 128])
        if 4 * heads * queries * keys * depth <= 5e10 and heads * max(queries, keys) * depth <= 2**26:
            count -= 1
            operands = (torch.randn(1, heads, length, depth) for length in (queries, keys, keys))
            name = f"{heads} heads of {depth}, {queries} x {keys}, {kind}"
            yield _attention(name, *operands, is_causal=kind == "causal")
