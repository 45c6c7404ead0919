"""Watches the device during a timing: its clock, and whether other programs used it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

import torch

from fuselab.measure.readings import Measurement
from fuselab.profiling.contention import RunQueue, gpu_disturbance, held_up
from fuselab.profiling.throttle import ThrottleLog
from fuselab.spec.environment import machine_is_busy
from fuselab.spec.terms import BASELINE
from fuselab.verdicts.remarks import BusyCpu


class Monitor:
    """Watches one timing. Within its `with` block, wrap each timed call in `watching`, and then call `complete`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._log = ThrottleLog(device)
        self._held = ExitStack()
        self._queue: RunQueue | None = None
        self._waits_ms: dict[str, list[float]] = defaultdict(list)  # for a core, in each call of each variant

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @contextmanager
    def watching(self, name: str) -> Iterator[None]:
        """Wraps one timed call of the variant of that name."""
        # The queue is opened at the first call, by when the threads that do the work exist.
        if self._queue is None:
            self._queue = self._held.enter_context(RunQueue(watching=self._device.type == "cpu"))
        before_ms = self._queue.waited_ms()
        yield
        self._waits_ms[name].append(self._queue.waited_ms() - before_ms)
        self._log.poll()

    def _stalled(self, measurements: Mapping[str, Measurement]) -> list[str]:
        """The variants most of whose calls waited for a core that other programs were using."""
        stalled = []
        for name, measurement in measurements.items():
            if held_up(measurement.samples_ms, self._waits_ms[name][-len(measurement.samples_ms) :]):
                stalled.append(name)
        return stalled if stalled and self._queue and self._queue.is_shared() else []

    def complete(self, measurements: Mapping[str, Measurement]) -> dict[str, Measurement]:
        """Adds the clock's range, the driver's reasons for throttling and any wait for a core to each."""
        stalled = [] if machine_is_busy() else self._stalled(measurements)
        completed = {}
        for name, measurement in measurements.items():
            on_cpu = BusyCpu(only_the_baseline=name not in stalled) if {name, BASELINE} & set(stalled) else None
            completed[name] = replace(
                measurement, clock_mhz=self._log.clock_mhz, throttled=self._log.reasons, disturbance=on_cpu
            )
        return completed


def with_gpu_neighbours(
    measurements: Mapping[str, Measurement], device: torch.device, since: float
) -> dict[str, Measurement]:
    """Marks timings as disturbed if another program has used their GPU since that time.time().

    It looks at other processes, which a sandbox cannot.
    """
    handle = None if machine_is_busy() else ThrottleLog(device).handle
    if handle is None:
        return dict(measurements)
    torch.cuda.synchronize(device)
    found = gpu_disturbance(handle, since)
    return {name: replace(one, disturbance=found or one.disturbance) for name, one in measurements.items()}
