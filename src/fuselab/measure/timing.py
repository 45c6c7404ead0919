"""Times a set of callables against each other."""

import math
import statistics
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fuselab.measure.readings import Measurement
from fuselab.measure.sampling import MIN_ROUNDS, interleave
from fuselab.measure.statistics import estimate
from fuselab.measure.stopwatch import Reading, stopwatch_for
from fuselab.verdicts.remarks import FewSamples, Remark, WideInterval

Phase = Literal["warm-up", "priming", "time"]
WARM_CALLS = 3
WARM_S, WARM_S_IF_WARM = 0.05, 0.01  # after which no further call is made to warm a callable up
# A launch on a GPU takes one of two times, about 1 µs apart. The median of single short calls would jump between them.
SHORT_MS = 0.03
SHORT_CALLS = 6
PRIMED_MS = 2.0


@dataclass(frozen=True, kw_only=True)
class TimingPolicy:
    """How long to sample, and how to prepare for it."""

    precision: float  # sampling ends once each median's 95% interval is within this share of it,
    budget_s: float  # or a callable has had this much time
    seed: int = 0  # of the order within each round
    is_warm: bool = False  # the device has just been at work, so it needs little warming up
    # On a CPU, a call gains microseconds from the branch predictors if it shares code with the one before. That would
    # favour the callables that have most siblings, so a call under PRIMED_MS can follow an untimed one of its own.
    primes_short_calls: bool = False
    hopeless_ms: float = math.inf  # a call that takes longer, and far longer than another callable's, is sampled once
    cold: Container[str] = ()  # the names of the callables that are not warmed up


@dataclass(frozen=True)
class Timed:
    """A callable to time, with what must happen around each call, outside the timed span."""

    call: Callable[[], Any]
    guard: Callable[[Phase], AbstractContextManager[object]] = lambda _: nullcontext()
    before: Callable[[], object] | None = None
    after: Callable[[Any, float], object] | None = None  # is given the output, and the latency in ms


def sample_of(readings: Sequence[Reading]) -> float:
    """Averages the calls of one sample, less any that waited for the host and the slowest, which may have stalled."""
    prompt = [reading for reading in readings if not reading.late] or readings
    latencies = sorted(reading.latency_ms for reading in prompt)
    return statistics.fmean(latencies[:-1] or latencies)


class _Sampler:
    """Takes the samples of one callable."""

    def __init__(self, timed: Timed, device: str) -> None:
        self.timed = timed
        self.stopwatch = stopwatch_for(device)
        self.on_gpu = torch.device(device).type == "cuda"
        self.launches_ms = [1.0]  # a first guess, by which the GPU is held
        self.calls_a_sample = 1
        self.primed = False

    def warm_up(self, policy: TimingPolicy) -> None:
        """Makes a few calls, and chooses by their length how a sample is taken."""
        until = time.perf_counter() + (WARM_S_IF_WARM if policy.is_warm else WARM_S)
        shortest_ms = float("inf")
        for _ in range(WARM_CALLS):
            if time.perf_counter() < until:
                shortest_ms = min(shortest_ms, self._time_one("warm-up").latency_ms)
        del self.launches_ms[:-1]
        if self.on_gpu and shortest_ms < SHORT_MS:
            self.calls_a_sample = SHORT_CALLS
        self.primed = policy.primes_short_calls and not self.on_gpu and shortest_ms < PRIMED_MS

    def _time_one(self, phase: Phase) -> Reading:
        timed = self.timed
        outputs = []
        if timed.before:
            timed.before()
        if self.primed:
            with timed.guard("priming"):
                timed.call()
        call = (lambda: outputs.append(timed.call())) if timed.after else timed.call
        self.stopwatch.flush()
        with timed.guard(phase):
            reading = self.stopwatch.time(call, max(self.launches_ms[-self.calls_a_sample :]))
        self.launches_ms.append(reading.launch_ms)
        if timed.after:
            timed.after(outputs.pop(), reading.latency_ms)
        return reading

    def __call__(self) -> float:
        readings = [self._time_one("time") for _ in range(self.calls_a_sample)]
        return round(sample_of(readings), 6)

    def measurement(self, samples: Sequence[float], policy: TimingPolicy) -> Measurement:
        spread = estimate(samples).spread
        remarks: tuple[Remark, ...] = ()
        if len(samples) < MIN_ROUNDS:
            remarks = (FewSamples(len(samples)),)
        elif spread > policy.precision:
            remarks = (WideInterval(spread),)
        launch_ms = round(statistics.median(self.launches_ms[1:]), 6) if self.on_gpu else None
        return Measurement(
            samples_ms=tuple(samples), calls_a_sample=self.calls_a_sample, launch_ms=launch_ms, remarks=remarks
        )


def time_together(callables: Mapping[str, Timed], device: str, policy: TimingPolicy) -> dict[str, Measurement]:
    """Times the callables by turns. Each must have been called once already, so that it has built what it builds."""
    samplers = {name: _Sampler(timed, device) for name, timed in callables.items()}
    if not policy.is_warm:
        stopwatch_for(device).warm_up()
    for name, sampler in samplers.items():
        if name not in policy.cold:
            sampler.warm_up(policy)
    sampled = interleave(samplers, policy.precision, policy.budget_s, policy.seed, hopeless_ms=policy.hopeless_ms)
    return {name: samplers[name].measurement(samples, policy) for name, samples in sampled.items()}
