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

MOST_CALLS = 15
ENOUGH_S = 0.2
STREAMED_CACHES = 8  # the bandwidth is measured on this many times what the last level holds, within the next two
FEWEST_STREAMED_BYTES, MOST_STREAMED_BYTES = 2**27, 2**29
CPU_SIDE, GPU_SIDE = 1024, 8192  # of the library's matrix products
FIRST_WITH_TF32 = 80
BARE_MULTIPLY_ADDS = 1024  # that the kernel "ceiling" makes for each term of a product
LAUNCHES = 16


def _best_s(device: str, call: Callable[[], object]) -> float:
    """Times a call a few times, and returns the shortest."""
    stopwatch = stopwatch_for(device)
    readings: list[float] = []
    call()
    until = time.perf_counter() + ENOUGH_S
    while not readings or (len(readings) < MOST_CALLS and time.perf_counter() < until):
        stopwatch.flush()
        readings.append(stopwatch.time(call, expected_launch_ms=1.0).latency_ms)
    return min(readings) / 1e3


def _bandwidth(device: str, cache_bytes: int) -> float:
    """Measures a copy, a read and an update in place, of far more than the cache holds, and returns the best."""
    streamed_bytes = min(MOST_STREAMED_BYTES, max(FEWEST_STREAMED_BYTES, STREAMED_CACHES * cache_bytes))
    source = torch.rand(streamed_bytes // torch.float32.itemsize)
    target = source.clone()
    kinds = ((2, lambda: target.copy_(source)), (1, source.sum), (2, target.neg_))
    return max(passes * source.nbytes / _best_s(device, call) for passes, call in kinds)


def _library_rates(device: str) -> dict[str, float]:
    """Measures the library's large matrix products, in each type."""
    on_gpu = device != "cpu"
    side = GPU_SIDE if on_gpu else CPU_SIDE
    layer = torch.nn.Linear(side, side, bias=False)
    x = torch.rand(side // 2, side)
    flops = 2 * len(x) * side * side

    def rate_in(dtype: torch.dtype) -> float:
        a = x.to(dtype)
        b = layer.weight.to(dtype)
        return flops / _best_s(device, lambda: a @ b.T)

    rates = {"fp32": flops / _best_s(device, lambda: layer(x))}
    if on_gpu and capability_of(torch.device(device)) >= FIRST_WITH_TF32:
        with Flags().applied():
            use_tf32(True)
            rates["tf32"] = flops / _best_s(device, lambda: layer(x))
    rates["bf16"] = rate_in(torch.bfloat16)
    rates["fp16"] = rate_in(torch.float16)
    return rates


def _bare_rate(device: str) -> float:
    """Measures a loop of bare fp32 multiply-adds, which may beat the library's product."""
    batch, depth, out = (2048, 1, 384) if device == "cpu" else (4096, 16, 1024)
    x = torch.rand(batch, depth)
    weight = torch.empty(out, depth)
    y = torch.empty(batch, out)
    linear = libraries.operators("standard", torch.device(device)).linear
    flops = 2 * BARE_MULTIPLY_ADDS * batch * depth * out
    return flops / _best_s(device, lambda: linear("ceiling", x, weight, None, y))


def _launch_ms(device: str) -> float:
    """Measures what one more tiny kernel adds to a call."""
    tiny = torch.zeros(32, device=device)
    many_s = _best_s(device, lambda: [tiny.neg_() for _ in range(LAUNCHES + 1)])
    one_s = _best_s(device, tiny.neg_)
    return 1e3 * max(0.0, many_s - one_s) / LAUNCHES


def measure(device: str, own_kernel: bool) -> Ceilings:
    """Measures a device's ceilings. With `own_kernel` it also runs one of ours, whose library must be built."""
    stopwatch_for(device).warm_up()
    cache_bytes = max(memory.cache_bytes(torch.device(device)).values(), default=0)
    with torch.device(device):
        bandwidth = _bandwidth(device, cache_bytes)
        rates = _library_rates(device)
        if own_kernel:
            rates["fp32"] = max(rates["fp32"], _bare_rate(device))
    return Ceilings(bytes_per_s=bandwidth, flops_per_s=rates, launch_ms=_launch_ms(device), cache_bytes=cache_bytes)
