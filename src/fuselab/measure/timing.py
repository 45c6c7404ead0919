"""Times a set of instances against each other."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from fuselab.measure.contention import RunQueue, gpu_disturbance, held_up
from fuselab.measure.ranges import within
from fuselab.measure.sampling import MIN_ROUNDS, interleave
from fuselab.measure.stopwatch import Reading, stopwatch_for
from fuselab.measure.throttle import ThrottleLog
from fuselab.spec import config
from fuselab.spec.terms import BASELINE
from fuselab.spec.workloads import Case
from fuselab.store.records import Timing
from fuselab.store.statistics import estimate
from fuselab.variants.instance import Instance

WARM_CALLS, WARM_S, JUDGED_WARM_S = 3, 0.05, 0.01
# A launch on a GPU takes one of two times, about 1 µs apart. The median of single short calls would jump between them.
SHORT_MS, SHORT_CALLS = 0.03, 6
# On a CPU, a call gains microseconds from the branch predictors if it shares code with the one before. In a sweep that
# would favour the variants that have most siblings, so a call under this length follows an untimed one of its own.
PRIMED_MS = 2.0


def sample_of(readings: Sequence[Reading]) -> float:
    """The mean, without calls that waited for the host, and without the slowest: one stall would outweigh the rest."""
    latencies = sorted(reading.latency_ms for reading in [r for r in readings if not r.late] or readings)
    return statistics.fmean(latencies[:-1] or latencies)


class Observer(Protocol):
    """It is told of each timed call, outside the timed span."""

    def before(self, instance: Instance) -> None: ...

    def after(self, instance: Instance, output: Any, latency_ms: float) -> None: ...


class _Sampler:
    def __init__(
        self, case: Case, instance: Instance, log: ThrottleLog, queue: RunQueue, observer: Observer | None
    ) -> None:
        self.instance, self.log, self.stopwatch = instance, log, stopwatch_for(case.device)
        self.queue, self.observer = queue, observer
        self.launches_ms, self.calls_a_sample, self.primed = [1.0], 1, False
        self.waits_ms: list[float] = []  # for a core, in each call

    def warm_up(self, seconds: float) -> None:
        until, latencies = time.perf_counter() + seconds, [SHORT_MS]
        for _ in range(WARM_CALLS):
            if time.perf_counter() < until:
                latencies.append(self._time_one("warm-up").latency_ms)
        del self.launches_ms[:-1]
        if self.instance.device.type == "cuda" and min(latencies) < SHORT_MS:
            self.calls_a_sample = SHORT_CALLS
        is_short = min(latencies[1:], default=PRIMED_MS) < PRIMED_MS
        self.primed = is_short and self.instance.device.type == "cpu" and not self.observer

    def _time_one(self, phase: str) -> Reading:
        instance, outputs = self.instance, []
        if self.observer:
            self.observer.before(instance)
        call = (lambda: outputs.append(instance.call())) if self.observer else instance.call
        if self.primed:
            with instance.watched(timed=True):
                call()
        self.stopwatch.flush()
        waited_ms = self.queue.waited_ms()
        with within(instance.variant.name, phase), instance.watched(timed=True):
            reading = self.stopwatch.time(call, max(self.launches_ms[-self.calls_a_sample :]))
        self.waits_ms.append(self.queue.waited_ms() - waited_ms)
        self.launches_ms.append(reading.launch_ms)
        self.log.poll()
        if self.observer:
            self.observer.after(instance, outputs.pop(), reading.latency_ms)
        return reading

    def __call__(self) -> float:
        readings = [self._time_one("time") for _ in range(self.calls_a_sample)]
        return round(sample_of(readings), 6)


def _notes(samples: Sequence[float], settings: config.Timing) -> tuple[str, ...]:
    if len(samples) < MIN_ROUNDS:
        return (f"Sampled only {len(samples)} times: it is too slow for more within timing.budget_s.",)
    if (spread := estimate(samples).spread) > settings.precision:
        return (f"Sampling ended with the interval still at {spread:.1%} of the median.",)
    return ()


def _cpu_disturbance(name: str, stalled: Sequence[str]) -> str:
    if whose := "its" if name in stalled else "eager's" if BASELINE in stalled else "":
        return f"Other programs kept the CPU busy, and most of {whose} calls had to wait for a core."
    return ""


def time_together(
    case: Case, instances: Sequence[Instance], settings: config.Timing, observer: Observer | None = None
) -> dict[str, Timing]:
    device = torch.device(case.device)
    log, queue, start = ThrottleLog(device), RunQueue(device.type == "cpu"), time.time()
    samplers = {instance.variant.name: _Sampler(case, instance, log, queue, observer) for instance in instances}
    for instance in instances:
        with within(instance.variant.name, "warm-up"):
            instance()  # loads modules and compiles, while the clocks fall
    if not (just_judged := case.has_candidates and device.type == "cpu"):  # which has warmed the core
        stopwatch_for(case.device).warm_up()
    with queue:
        for sampler in samplers.values():
            sampler.warm_up(JUDGED_WARM_S if just_judged else WARM_S)
        sampled = interleave(samplers, settings.precision, settings.budget_s, case.seed)
    stalled = [name for name, samples in sampled.items() if held_up(samples, samplers[name].waits_ms[-len(samples) :])]
    stalled = stalled if stalled and queue.is_shared() else []
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    on_gpu = gpu_disturbance(log.handle, start) if log.handle is not None else ""
    return {
        name: Timing(
            samples_ms=tuple(samples),
            calls_a_sample=samplers[name].calls_a_sample,
            baseline_ms=tuple(sampled.get(BASELINE, ()) if name != BASELINE else ()),
            launch_ms=round(statistics.median(samplers[name].launches_ms[1:]), 6) if device.type == "cuda" else None,
            clock_mhz=log.clock_mhz,
            throttled=log.reasons,
            notes=_notes(samples, settings),
            disturbed=on_gpu or _cpu_disturbance(name, stalled),
        )
        for name, samples in sampled.items()
    }
