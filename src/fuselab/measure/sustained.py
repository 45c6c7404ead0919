"""Times a call that runs alone and back to back, as in a user's model.

A GPU's clock is limited by power. A kernel that takes short turns between cooler ones runs at a higher clock than it
can hold, so the interleaved timing flatters it.
"""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from fuselab.measure.readings import Sustained
from fuselab.measure.stopwatch import stopwatch_for

BUSY_S, SAMPLED_S = 1.0, 0.5
BATCH_MS, MOST_QUEUED = 50, 200  # of calls between two waits for the device, which is idle for a moment after each


def _nothing() -> None:
    pass


def _back_to_back(device: str, call: Callable[[], object], count: int, poll: Callable[[], object]) -> list[float]:
    """Returns the latencies of `count` calls, with the cache flushed before each."""
    stopwatch = stopwatch_for(device)
    if device == "cpu":
        latencies = []
        for _ in range(count):
            stopwatch.flush()
            latencies.append(stopwatch.time(call, 0).latency_ms)
        return latencies
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    for start, end in spans:
        stopwatch.flush()
        start.record()
        call()
        end.record()
    poll()
    spans[-1][1].synchronize()
    return [start.elapsed_time(end) for start, end in spans]


def measure(
    device: str,
    call: Callable[[], object],
    guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    poll: Callable[[], object] = _nothing,
    clock: Callable[[], float] = time.perf_counter,
) -> Sustained:
    """Keeps the device busy for BUSY_S, and samples the SAMPLED_S that follow.

    `guard` is held around each batch of calls. `poll` is called while a GPU is at work on a batch that is sampled.
    """
    count = 1
    for seconds, while_busy in ((BUSY_S, _nothing), (SAMPLED_S, poll)):
        until = clock() + seconds
        latencies: list[float] = []
        while not latencies or clock() < until:
            with guard():
                latencies += _back_to_back(device, call, count, while_busy)
            count = min(MOST_QUEUED, math.ceil(BATCH_MS / latencies[-1]))
    return Sustained(median_ms=round(statistics.median(latencies), 6), calls=len(latencies))
