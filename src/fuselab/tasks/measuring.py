"""Times instances in this process, which is a worker or a candidate's sandbox."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.judge.contender import Instance
from fuselab.judge.rig import VERY_SLOW_S
from fuselab.judge.timed_calls import TimedCalls
from fuselab.measure.readings import Measurement
from fuselab.measure.timing import Phase, Timed, TimingPolicy, time_together
from fuselab.profiling.monitor import Monitor
from fuselab.profiling.ranges import within
from fuselab.spec import config
from fuselab.spec.cases import Case


def _timed(instance: Instance, monitor: Monitor, calls: TimedCalls | None) -> Timed:
    """Wraps an instance for the timer, with its ranges, its time limit and the monitor."""
    name = instance.contender.name

    @contextmanager
    def guard(phase: Phase) -> Iterator[None]:
        if phase == "priming":
            with instance.watched(timed=True):
                yield
        else:
            with monitor.watching(name), within(name, phase), instance.watched(timed=True):
                yield

    if not calls:
        return Timed(instance.call, guard)
    # Every output is held until its call has been timed, so that eager gains nothing on a candidate by that.
    note = partial(calls.note_output, instance) if isinstance(instance.contender, Candidate) else lambda *_: None
    return Timed(instance.call, guard, partial(calls.renew_inputs, instance), note)


def warm_up(instances: Iterable[Instance]) -> None:
    """Calls each instance once, so that it loads its modules and compiles."""
    for instance in instances:
        with within(instance.contender.name, "warm-up"):
            instance()


def measure(
    case: Case,
    instances: Sequence[Instance],
    settings: config.Timing,
    calls: TimedCalls | None = None,
    cold: Container[str] = (),
) -> dict[str, Measurement]:
    """Times instances by turns, and watches the device meanwhile. With `calls`, each call gets new inputs.

    Each must have been warmed up, but for those whose names are `cold`, which are too slow for that.
    """
    policy = TimingPolicy(
        precision=settings.precision,
        budget_s=settings.budget_s,
        seed=case.seed,
        is_warm=calls is not None and not case.on_gpu,  # drawing inputs keeps a CPU at work
        primes_short_calls=calls is None,  # a second call on one input could be answered from a cache
        hopeless_ms=1e3 * VERY_SLOW_S if calls else math.inf,
        cold=cold,
    )
    with Monitor(torch.device(case.device)) as monitor:
        callables = {instance.contender.name: _timed(instance, monitor, calls) for instance in instances}
        measured = time_together(callables, case.device, policy)
    return monitor.complete(measured)
