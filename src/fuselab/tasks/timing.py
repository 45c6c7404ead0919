"""Tasks that time variants: against each other, under sustained load, and ahead of time by a projection."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter

import torch

from fuselab.formats.kernelbench import tampering
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.judge.contender import Instance
from fuselab.judge.subject import Setup
from fuselab.judge.timed_calls import TimedCalls, wrong_after_timing
from fuselab.judge.truth import Truth
from fuselab.measure import ceilings, sustained
from fuselab.measure.readings import Ceilings, Measurement, Sustained
from fuselab.measure.timing import Phase, Timed, TimingPolicy, time_together
from fuselab.profiling.monitor import Monitor
from fuselab.profiling.ranges import within
from fuselab.profiling.throttle import ThrottleLog
from fuselab.spec import config
from fuselab.spec.cases import Case
from fuselab.spec.shapes import Shape
from fuselab.spec.terms import BASELINE
from fuselab.tasks.instances import setup_of, side_by_side
from fuselab.tasks.state import clean_state, phase
from fuselab.variants import Variant
from fuselab.verdicts.findings import Finding

SHALLOWEST_DEPTH = 64  # under this depth, the epilogue and the padding of a tile outweigh the product
SHORTEST_CALL_S = 0.02  # a shorter call is mostly overhead, and cannot be extrapolated
DEPTH_DIVISORS = (64, 8)


def measure_ceilings(case: Case, *, with_own_kernel: bool) -> Ceilings:
    """Measures the ceilings of the case's device."""
    with clean_state(case), within("ceilings"):
        return ceilings.measure(case.device, with_own_kernel)


def projected_call_s(case: Case, variant: Variant, limit_s: float) -> float | None:
    """Projects the time of a call, and returns it if it is over the limit.

    It runs the GEMM at a fraction of its depth. The grid stays the same, so the time is proportional to the depth.
    """
    batch, in_features, out_features = case.shape.gemm
    with phase("probe", case, variant):
        for divisor in DEPTH_DIVISORS:
            depth = in_features // divisor
            if depth < SHALLOWEST_DEPTH:
                continue
            (instance,) = side_by_side(replace(case, shape=Shape.of_gemm(batch, depth, out_features)), [variant])
            instance()
            start = perf_counter()
            instance()
            elapsed_s = perf_counter() - start
            if elapsed_s > SHORTEST_CALL_S and elapsed_s * divisor > limit_s:
                return elapsed_s * divisor
    return None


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


def _recheck(instance: Instance, setup: Setup, truth: Truth, calls: TimedCalls | None) -> Finding | None:
    """Looks for a fault that shows only in an instance that has been timed."""
    if not isinstance(instance.contender, Candidate):
        return wrong_after_timing(instance, setup, truth)
    found = tampering.find(instance.contender, setup.model) or wrong_after_timing(instance, setup, truth)
    return found or (calls.fault_of(instance) if calls else None)


def measure(
    case: Case, instances: Sequence[Instance], settings: config.Timing, calls: TimedCalls | None = None
) -> dict[str, Measurement]:
    """Times instances by turns, and watches the device meanwhile. With `calls`, each call gets new inputs."""
    for instance in instances:
        with within(instance.contender.name, "warm-up"):
            instance()  # loads modules and compiles, while the clocks fall
    policy = TimingPolicy(
        precision=settings.precision,
        budget_s=settings.budget_s,
        seed=case.seed,
        is_warm=calls is not None and not case.on_gpu,  # drawing inputs keeps a CPU at work
        primes_short_calls=calls is None,  # a second call on one input could be answered from a cache
    )
    with Monitor(torch.device(case.device)) as monitor:
        callables = {instance.contender.name: _timed(instance, monitor, calls) for instance in instances}
        measured = time_together(callables, case.device, policy)
    return monitor.complete(measured)


def _time_and_recheck(
    case: Case, variants: Sequence[Variant], truth: Truth, settings: config.Timing
) -> dict[str, Measurement | Finding]:
    instances = side_by_side(case, variants)
    calls = TimedCalls(setup_of(case), truth, case.policy) if case.method.fresh_inputs else None
    measured = measure(case, instances, settings, calls)

    setup = calls.setup if calls else setup_of(case)
    outcomes: dict[str, Measurement | Finding] = {}
    for instance in instances:
        name = instance.contender.name
        baseline_ms = measured[BASELINE].samples_ms if BASELINE in measured and name != BASELINE else ()
        with within(name, "recheck"):
            outcomes[name] = _recheck(instance, setup, truth, calls) or replace(measured[name], baseline_ms=baseline_ms)
    return outcomes


def time(
    case: Case, variants: Sequence[Variant], truth: Truth, settings: config.Timing
) -> dict[str, Measurement | Finding]:
    """Times variants against each other. One that fails the checks which follow gets that finding instead."""
    with clean_state(case, variants), within(case.workload.name, case.shape):
        return _time_and_recheck(case, variants, truth, settings)


def _sustained(
    case: Case, call: Callable[[], object], guard: Callable[[], AbstractContextManager[object]] = nullcontext
) -> Sustained:
    """Times a call under sustained load, and adds a GPU's clock and power meanwhile."""
    log = ThrottleLog(torch.device(case.device))
    measured = sustained.measure(case.device, call, guard, log.poll)
    return replace(
        measured,
        clock_mhz=round(statistics.median(log.clocks)) if log.clocks else None,
        power_w=round(log.watts[-1]) if log.watts else None,  # the driver's reading is a mean over the last second
    )


def time_sustained(case: Case, variants: Sequence[Variant]) -> dict[str, Sustained]:
    """Times each variant alone, under sustained load."""
    found = {}
    with clean_state(case, variants), within(case.workload.name, case.shape):
        for instance in side_by_side(case, variants):
            name = instance.contender.name
            with within(name, "sustained"):
                instance()  # it may compile
                found[name] = _sustained(case, instance.call, partial(instance.watched, timed=True))
    return found


def time_three_fp16_gemms(case: Case) -> Sustained:
    """Times the tuned GEMM's products in cuBLAS, with no splitting and no epilogue: the limit of that method."""
    batch, in_features, out_features = case.shape.gemm
    with clean_state(case), within(case.workload.name, case.shape, "three fp16 GEMMs", "sustained"):
        x_high, x_low = torch.randn(2, batch, in_features, dtype=torch.float16, device=case.device)
        w_high, w_low = torch.randn(2, out_features, in_features, dtype=torch.float16, device=case.device)
        return _sustained(case, lambda: (x_high @ w_high.T, x_high @ w_low.T, x_low @ w_high.T))
