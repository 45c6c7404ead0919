"""Times one call, with cold caches and warm clocks."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from fuselab.measure.memory import cache_bytes, keep_freed_blocks
from fuselab.pytorch.gpu import hold_gpu

# A larger flush would reach a CPU's last-level cache, and times would then depend on the other programs that share it.
FLUSHED_L2S = 4
SMALLEST_L2_BYTES = 2**19
WARM_UP_S = 0.1
# A GPU is held for the shortest time, plus that factor times what the host is expected to need, up to the longest.
SHORTEST_HOLD_MS, LONGEST_HOLD_MS = 0.1, 5.0
HOLD_FACTOR = 1.8


class Reading(NamedTuple):
    """The timing of one call."""

    latency_ms: float
    launch_ms: float  # the time that the host spent in the call
    late: bool = False  # the GPU had begun before the host was done, so it may have had to wait


class Stopwatch:
    """Times calls on a CPU, where a call's latency is all spent on the host."""

    def __init__(self, device: torch.device) -> None:
        l2_bytes = max(cache_bytes(device).get(2, 0), SMALLEST_L2_BYTES)
        l2_count = torch.get_num_threads() if device.type == "cpu" else 1
        self.flush_buffer = torch.ones(FLUSHED_L2S * l2_count * l2_bytes // torch.float32.itemsize, device=device)

    def flush(self) -> None:
        """Fills the cache by reading. Writing would leave dirty lines, and the timed call would pay to evict them."""
        self.flush_buffer.sum()

    def warm_up(self) -> None:
        """Keeps the device busy for a moment, so that its clock rises."""
        square = self.flush_buffer.new_ones(1024, 1024)
        until = time.perf_counter() + WARM_UP_S
        while time.perf_counter() < until:
            (square @ square)[0, 0].item()

    def time(self, call: Callable[[], object], expected_launch_ms: float) -> Reading:
        """Times one call. `expected_launch_ms` matters only on a GPU."""
        start = time.perf_counter()
        output = call()
        elapsed_ms = 1e3 * (time.perf_counter() - start)
        del output  # only now: freeing it is not part of the call
        return Reading(elapsed_ms, elapsed_ms)


class CudaStopwatch(Stopwatch):
    """Times calls on a GPU, with events."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.start = torch.cuda.Event(enable_timing=True)
        self.end = torch.cuda.Event(enable_timing=True)

    def time(self, call: Callable[[], object], expected_launch_ms: float) -> Reading:
        """Times one call. The GPU spins until the host has queued all of it, so the events span device time alone."""
        hold_gpu(min(LONGEST_HOLD_MS, SHORTEST_HOLD_MS + HOLD_FACTOR * expected_launch_ms))
        self.start.record()
        launch_ms = super().time(call, expected_launch_ms).launch_ms
        self.end.record()
        late = self.start.query()
        self.end.synchronize()
        return Reading(self.start.elapsed_time(self.end), launch_ms, late)


@functools.cache
def stopwatch_for(name: str) -> Stopwatch:
    """The one stopwatch of the device of that name."""
    device = torch.device(name)
    if device.type == "cuda":
        return CudaStopwatch(device)
    keep_freed_blocks()
    return Stopwatch(device)
