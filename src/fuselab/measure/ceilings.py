"""Measures the device's peak bandwidth and arithmetic rates. No figure comes from a data sheet."""

import time
from collections.abc import Callable

import torch

from fuselab.build import libraries
from fuselab.measure import memory
from fuselab.measure.readings import Ceilings
from fuselab.measure.stopwatch import stopwatch_for
from fuselab.pytorch.flags import Flags, use_tf32
from fuselab.pytorch.gpu import capability_of

MOST_CALLS, ENOUGH_S = 15, 0.2
MOST_STREAMED_BYTES = 2**29
LAUNCHES = 16


def _best_s(device: str, call: Callable[[], object]) -> float:
    stopwatch = stopwatch_for(device)
    readings: list[float] = []
    call()
    until = time.perf_counter() + ENOUGH_S
    while not readings or (len(readings) < MOST_CALLS and time.perf_counter() < until):
        stopwatch.flush()
        readings.append(stopwatch.time(call, expected_launch_ms=1.0).latency_ms)
    return min(readings) / 1e3


def _bandwidth(device: str, cache_bytes: int) -> float:
    """The best of a copy, a read and an update in place, of far more than the cache holds."""
    source = torch.rand(min(MOST_STREAMED_BYTES, max(2**27, 8 * cache_bytes)) // 4)
    target = source.clone()
    kinds = ((2, lambda: target.copy_(source)), (1, source.sum), (2, target.neg_))
    return max(passes * source.nbytes / _best_s(device, call) for passes, call in kinds)


def _rates(device: str, own_kernel: bool) -> dict[str, float]:
    """The library's large matrix products, and for fp32 also a loop of bare multiply-adds."""
    side = 1024 if device == "cpu" else 8192
    layer, x = torch.nn.Linear(side, side, bias=False), torch.rand(side // 2, side)
    flops = side**3
    rates = {"fp32": flops / _best_s(device, lambda: layer(x))}
    if device != "cpu" and capability_of(torch.device(device)) >= 80:
        with Flags().applied():
            use_tf32(True)
            rates["tf32"] = flops / _best_s(device, lambda: layer(x))
    for unit, dtype in {"bf16": torch.bfloat16, "fp16": torch.float16}.items():
        if unit == "bf16" or device != "cpu":
            a, b = x.to(dtype), layer.weight.to(dtype)
            rates[unit] = flops / _best_s(device, lambda a=a, b=b: a @ b.T)  # type: ignore[misc]
    if own_kernel:
        batch, depth, out = (2048, 1, 384) if device == "cpu" else (4096, 16, 1024)
        arguments = torch.rand(batch, depth), torch.empty(out, depth), None, torch.empty(batch, out)
        linear = libraries.operators("sound", torch.device(device)).linear
        bare = 2 * 1024 * batch * depth * out / _best_s(device, lambda: linear("ceiling", *arguments))
        rates["fp32"] = max(rates["fp32"], bare)
    return rates


def measure(device: str, own_kernel: bool) -> Ceilings:
    stopwatch_for(device).warm_up()
    with torch.device(device):
        cache_bytes, tiny = max(memory.cache_bytes(torch.device(device)).values(), default=0), torch.zeros(32)
        bandwidth, rates = _bandwidth(device, cache_bytes), _rates(device, own_kernel)
    many, one = _best_s(device, lambda: [tiny.neg_() for _ in range(LAUNCHES + 1)]), _best_s(device, tiny.neg_)
    launch_ms = 1e3 * max(0.0, many - one) / LAUNCHES
    return Ceilings(bytes_per_s=bandwidth, flops_per_s=rates, launch_ms=launch_ms, cache_bytes=cache_bytes)
