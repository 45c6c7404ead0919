"""Times a set of instances against each other."""

import statistics
import time
from collections.abc import Sequence

import torch

from fuselab import config
from fuselab.measure.ranges import within
from fuselab.measure.sampling import MIN_ROUNDS, interleave
from fuselab.measure.statistics import estimate
from fuselab.measure.stopwatch import stopwatch_for
from fuselab.measure.throttle import ThrottleLog
from fuselab.records import Timing
from fuselab.variants.instance import Instance
from fuselab.workloads import Case

WARM_CALLS, WARM_S = 3, 0.05


class _Sampler:
    def __init__(self, case: Case, instance: Instance, log: ThrottleLog) -> None:
        self.instance, self.log, self.stopwatch = instance, log, stopwatch_for(case.device)
        self.launches_ms = [1.0]

    def warm_up(self) -> None:
        until = time.perf_counter() + WARM_S
        for _ in range(WARM_CALLS):
            if time.perf_counter() < until:
                self("warm-up")
        del self.launches_ms[:-1]

    def __call__(self, phase: str = "time") -> float:
        instance = self.instance
        self.stopwatch.flush()
        with within(instance.variant.name, phase), instance.watched():
            reading = self.stopwatch.time(lambda: instance.forward(instance.x), self.launches_ms[-1])
        self.launches_ms.append(reading.launch_ms)
        self.log.poll()
        return round(reading.latency_ms, 6)


def _notes(samples: Sequence[float], settings: config.Timing) -> tuple[str, ...]:
    if len(samples) < MIN_ROUNDS:
        return (f"Sampled only {len(samples)} times: it is too slow for more within timing.budget_s.",)
    if (spread := estimate(samples).spread) > settings.precision:
        return (f"Sampling ended with the interval still at {spread:.1%} of the median.",)
    return ()


def time_together(case: Case, instances: Sequence[Instance], settings: config.Timing) -> dict[str, Timing]:
    device = torch.device(case.device)
    log = ThrottleLog(device)
    samplers = {instance.variant.name: _Sampler(case, instance, log) for instance in instances}
    for instance in instances:
        with within(instance.variant.name, "warm-up"):
            instance()  # loads modules and compiles, while the clocks fall
    stopwatch_for(case.device).warm_up()
    for sampler in samplers.values():
        sampler.warm_up()
    return {
        name: Timing(
            samples_ms=tuple(samples),
            launch_ms=round(statistics.median(samplers[name].launches_ms[1:]), 6) if device.type == "cuda" else None,
            clock_mhz=log.clock_mhz,
            throttled=log.reasons,
            notes=_notes(samples, settings),
        )
        for name, samples in interleave(samplers, settings.precision, settings.budget_s, case.seed).items()
    }
