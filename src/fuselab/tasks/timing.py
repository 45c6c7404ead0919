"""Tasks that time variants: against each other, under sustained load, and ahead of time by a projection."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from time import time as wall_clock

import torch

from fuselab.formats.kernelbench.loading import subject_of
from fuselab.judge.local_rig import LocalRig
from fuselab.judge.policy import TIMED
from fuselab.judge.rig import VERY_SLOW_S
from fuselab.judge.stateful import Draws, race
from fuselab.judge.timed_calls import NotedCall, TimedCalls, fault_in_timing, wrong_after_timing
from fuselab.judge.truth import Truth
from fuselab.measure import ceilings, sustained
from fuselab.measure.readings import Ceilings, Measurement, Sustained
from fuselab.profiling.monitor import with_gpu_neighbours
from fuselab.profiling.ranges import within
from fuselab.profiling.throttle import ThrottleLog
from fuselab.runtime.serving import quiet
from fuselab.spec import config
from fuselab.spec.cases import Case
from fuselab.spec.shapes import Shape
from fuselab.spec.terms import BASELINE
from fuselab.tasks import proxy, rigs
from fuselab.tasks.instances import setup_of, side_by_side
from fuselab.tasks.measuring import measure, warm_up
from fuselab.tasks.state import clean_state, phase
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts.endings import Tampering
from fuselab.verdicts.findings import Finding
from fuselab.verdicts.remarks import BusyCpu, FewSamples, WideInterval

Outcomes = dict[str, Measurement | Finding]  # by the variant's name
SHORTEST_SAMPLE_MS = 1e-5  # no call is quicker, not even one that does nothing
SHALLOWEST_DEPTH = 64  # under this depth, the epilogue and the padding of a tile outweigh the product
SHORTEST_CALL_S = 0.02  # a shorter call is mostly overhead, and cannot be extrapolated
DEPTH_DIVISORS = (64, 8)


def measure_ceilings(case: Case, *, with_own_kernel: bool) -> Ceilings:
    """Measures the ceilings of the case's device."""
    with clean_state(case), within("ceilings"), quiet():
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


def _with_baseline(measured: Mapping[str, Measurement], name: str) -> Measurement:
    baseline_ms = measured[BASELINE].samples_ms if BASELINE in measured and name != BASELINE else ()
    return replace(measured[name], baseline_ms=baseline_ms)


def _time_here(case: Case, variants: Sequence[Variant], truth: Truth, settings: config.Timing) -> Outcomes:
    instances = side_by_side(case, variants)
    setup = setup_of(case) if case.method.fresh_inputs else None
    since = wall_clock()
    warm_up(instances)
    with quiet():
        measured = measure(case, instances, settings, TimedCalls(setup, truth.order) if setup else None)
    measured = with_gpu_neighbours(measured, torch.device(case.device), since)

    setup = setup or setup_of(case)
    outcomes: Outcomes = {}
    for instance in instances:
        contender = instance.contender
        with within(contender.name, "recheck"):
            fault = wrong_after_timing(LocalRig(instance, TIMED, setup), truth, contender.precision)
        outcomes[contender.name] = fault or _with_baseline(measured, contender.name)
    return outcomes


def _is_possible(measured: Measurement) -> bool:
    """True for a timing that `measure` could have made."""
    has_times = bool(measured.samples_ms) and min(measured.samples_ms) >= SHORTEST_SAMPLE_MS
    has_own_remarks = all(type(remark) in (FewSamples, WideInterval) for remark in measured.remarks)
    has_own_disturbance = measured.disturbance is None or type(measured.disturbance) is BusyCpu
    has_more = measured.baseline_ms or measured.sustained or measured.three_fp16_gemms
    return has_times and has_own_remarks and has_own_disturbance and not has_more


def _time_in_sandbox(
    candidate: proxy.RemoteCandidate,
    case: Case,
    variants: Sequence[Variant],
    truth: Truth,
    settings: config.Timing,
    is_very_slow: bool,
) -> Outcomes:
    since = wall_clock()
    cold = [candidate.name] if is_very_slow else []
    candidate.ask(None, partial(rigs.set_up_for_timing, variants, cold))
    task = partial(rigs.time, truth.order, settings, cold)
    with quiet():
        timings = candidate.ask(rigs.Timings, task, extra_s=len(variants) * settings.budget_s)
    names = {variant.name for variant in variants}
    if not (
        timings.measured.keys() == timings.paces.keys() == names and all(map(_is_possible, timings.measured.values()))
    ):
        raise proxy.garbled()
    noted = NotedCall(timings.draw, candidate.unpacked([timings.noted], [truth.order])[0])
    measured = with_gpu_neighbours(timings.measured, candidate.device, since)

    def fault_of(variant: Variant) -> Finding | None:
        rig = proxy.RemoteRig(candidate, variant.name, timings.paces[variant.name])
        if not isinstance(variant, CandidateVariant):
            return wrong_after_timing(rig, truth, variant.precision)
        draws = Draws(subject_of(case), candidate, [truth], variant.precision)
        found: Finding | None = candidate.ask(Tampering | None, rigs.find_tampering)
        if min(measured[variant.name].samples_ms) <= 1e3 * VERY_SLOW_S:  # otherwise it has gained nothing by a trick
            found = found or wrong_after_timing(rig, truth, variant.precision) or race(rig, draws)
        return found or fault_in_timing(noted, draws, case.policy)

    return {variant.name: fault_of(variant) or _with_baseline(measured, variant.name) for variant in variants}


def time(
    case: Case, variants: Sequence[Variant], truth: Truth, settings: config.Timing, *, is_very_slow: bool = False
) -> Outcomes:
    """Times variants against each other. One that fails the checks which follow gets that finding instead.

    A candidate must come first, and all are then timed in its sandbox. If it `is_very_slow`, it is not warmed up.
    """
    if isinstance(variants[0], CandidateVariant):
        with proxy.in_sandbox(case, variants[0]) as candidate:
            return _time_in_sandbox(candidate, case, variants, truth, settings, is_very_slow)
    with clean_state(case, variants), within(case.workload.name, case.shape):
        return _time_here(case, variants, truth, settings)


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
