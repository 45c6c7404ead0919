"""Notices other programs that use the device during a timing."""

import contextlib
import os
import time
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, Self

import psutil
import pynvml

from fuselab.verdicts.remarks import BusyGpu, Disturbance, OtherGpuUsers

# A call was held up if this process's threads waited for a core both this long and for this share of the call.
LEAST_WAIT_MS = 0.5
LEAST_WAIT_SHARE = 0.25
LEAST_OTHER_CORES = 0.5  # that other programs must keep busy to be blamed for that
LEAST_GPU_PERCENT = 5  # from which a process counts as a user of the GPU
LOOK_BACK_S = 1.0  # the driver samples a GPU's users only a few times a second
LEAST_IDLE_PERCENT = 10  # higher than for one process, since a desktop's drawing counts too
# NVML's sample period is up to 1 s, and the one in which our last kernel ended still counts it.
LONGEST_SETTLING_S = 2.2
POLL_S = 0.01


def held_up(latencies_ms: Sequence[float], waits_ms: Sequence[float]) -> bool:
    """True if most calls had to wait for a core. Fewer would not move the median."""
    pairs = zip(latencies_ms, waits_ms, strict=True)
    count = sum(wait > max(LEAST_WAIT_MS, LEAST_WAIT_SHARE * latency) for latency, wait in pairs)
    return count > len(waits_ms) / 2


def _busy_elsewhere_s() -> float:
    """The processor time that other processes have had on the cores that this one may use."""
    cores = psutil.cpu_times(percpu=True)
    own = os.times()
    usable = [cores[core] for core in os.sched_getaffinity(0) if core < len(cores)]
    return sum(core.user + core.nice + core.system for core in usable) - own.user - own.system


class RunQueue:
    """Measures how long this process's threads are ready to run but have no core, by Linux's scheduler statistics."""

    def __init__(self, *, watching: bool) -> None:
        self.watching = watching
        self._files: list[int] = []

    def __enter__(self) -> Self:
        if self.watching:
            for file in Path("/proc/self/task").glob("*/schedstat"):
                with contextlib.suppress(OSError):
                    self._files.append(os.open(file, os.O_RDONLY))
            self._start_s = time.perf_counter()
            self._busy_at_start_s = _busy_elsewhere_s()
        return self

    def __exit__(self, *_: object) -> None:
        while self._files:
            os.close(self._files.pop())

    def waited_ms(self) -> float:
        """The time that the threads have waited so far, all together."""
        total = 0
        for file in self._files:
            with contextlib.suppress(OSError, IndexError):  # the thread has ended
                total += int(os.pread(file, 128, 0).split()[1])
        return total / 1e6

    def is_shared(self) -> bool:
        """True if other programs have been at work. Otherwise a wait comes from a variant's own surplus of threads."""
        if not self.watching:
            return False
        busy_s = _busy_elsewhere_s() - self._busy_at_start_s
        return busy_s > LEAST_OTHER_CORES * (time.perf_counter() - self._start_s)


def _is_a_stranger(pid: int, workers: Container[int]) -> bool:
    """True for a process that is not ours. An MPS server may be: it is credited with its clients' kernels."""
    try:
        return pid not in workers and not psutil.Process(pid).name().startswith("nvidia-cuda-mps")
    except psutil.Error:
        return False


def other_gpu_users(handle: Any, since: float) -> int:
    """Counts the processes other than fuselab's workers that, by NVML, have run kernels since that time.time().

    It is 0 where NVML refuses, and where it gives the process ids of another namespace: we could not tell our own.
    """
    try:
        running = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
        if os.getpid() not in running or len(running) < 2:
            return 0
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(1e6 * (since - LOOK_BACK_S)))
    except pynvml.NVMLError:
        return 0
    active = running & {sample.pid for sample in samples if sample.smUtil >= LEAST_GPU_PERCENT}
    workers = {process.pid for process in psutil.Process(os.getppid()).children(recursive=True)}
    return sum(_is_a_stranger(pid, workers) for pid in active)


def load_without_us(handle: Any) -> int:
    """Measures the percentage of time that the GPU stays busy while this process is idle. 0 if it falls quiet.

    It needs no process ids, so it sees a neighbour in another container or behind an MPS server. The caller must have
    waited for its own kernels. They count in NVML's figure until a whole sample period has passed without them.
    """
    until = time.monotonic() + LONGEST_SETTLING_S
    try:
        while True:
            percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            if percent < LEAST_IDLE_PERCENT:
                return 0
            if time.monotonic() > until:
                return percent
            time.sleep(POLL_S)
    except pynvml.NVMLError:  # as under MIG
        return 0


def gpu_disturbance(handle: Any, since: float) -> Disturbance | None:
    """Finds who else has used the GPU since that time.time(), if anyone has. This process's kernels must have ended."""
    if users := other_gpu_users(handle, since):
        return OtherGpuUsers(users)
    percent = load_without_us(handle)
    return BusyGpu(percent) if percent else None
