"""Tasks that time and trace variants."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from fuselab.judge import Fault, Truth, stateful, tampering
from fuselab.judge.comparison import call_and_compare
from fuselab.judge.timed_calls import TimedCalls
from fuselab.judge.trials import TIMED, make_problem
from fuselab.measure import ceilings, own_kernel
from fuselab.measure import trace as tracing
from fuselab.measure.ranges import within
from fuselab.measure.timing import time_together
from fuselab.reference.tensors import Problem
from fuselab.runtime.diagnostics import plain
from fuselab.spec import config
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Case
from fuselab.store.records import Ceilings, Footprint, Timing, Verdict
from fuselab.tasks.state import clean_state, phase
from fuselab.variants import CandidateVariant, Variant
from fuselab.variants.candidate import Candidate, instance_of
from fuselab.variants.instance import Instance

SHALLOWEST_PROBE = 64  # under this depth, the epilogue and the padding of a tile outweigh the product
SHORTEST_PROBE_S = 0.02  # a shorter call is mostly overhead, and cannot be extrapolated


def measure_ceilings(case: Case, with_own_kernel: bool) -> Ceilings:
    with clean_state(case), within("ceilings"):
        return ceilings.measure(case.device, with_own_kernel)


def projected_call_s(case: Case, variant: Variant, limit_s: float) -> float | None:
    """The projected time of a call, if that is over the limit.

    It runs the GEMM at a fraction of its depth. The grid stays the same, so the time is proportional to the depth.
    """
    batch, in_features, out_features = case.shape.gemm
    with phase("probe", case, variant):
        for share in (64, 8):
            if (depth := in_features // share) < SHALLOWEST_PROBE:
                continue
            shallow = replace(case, shape=Shape.of_gemm(batch, depth, out_features))
            instance = Instance(variant, make_problem(shallow, TIMED))
            instance()
            start = perf_counter()
            instance()
            if (elapsed := perf_counter() - start) > SHORTEST_PROBE_S and elapsed * share > limit_s:
                return elapsed * share
    return None


def side_by_side(case: Case, variants: Sequence[Variant]) -> list[Instance]:
    """All share one input, and all but candidates one set of parameters, so that none gains from its addresses."""
    problem = make_problem(case, TIMED)
    return [instance_of(variant, problem, share=True) for variant in variants]


def _recheck(instance: Instance, problem: Problem, truth: Truth, calls: TimedCalls | None) -> Verdict | None:
    if isinstance(instance, Candidate) and (tampered := tampering.verdict_on(instance, problem)):
        return tampered
    fault = None
    if found := call_and_compare(instance, problem, truth).fault:
        fault = Fault("drift", f"After timing, on call {instance.calls} of one instance, {found}.")
    elif isinstance(instance, Candidate):
        inputs = stateful.Inputs([problem], [truth], instance.variant.precision)
        fault = stateful.unfinished_work(instance, inputs) or (calls.fault_of(instance) if calls else None)
    return Verdict(status="wrong", cause=plain(fault.text), cause_kind=fault.kind) if fault else None


def _time_and_recheck(
    case: Case, variants: Sequence[Variant], truths: Sequence[Truth], settings: config.Timing
) -> dict[str, Timing | Verdict]:
    instances = side_by_side(case, variants)
    # Each call of a check gets new inputs, so that a candidate gains nothing by caching results.
    calls = TimedCalls(make_problem(case, TIMED), truths[0]) if case.has_candidates else None
    timings = time_together(case, instances, settings, calls)
    problem = calls.problem if calls else make_problem(case, TIMED)
    results: dict[str, Timing | Verdict] = {}
    for instance in instances:
        with within(name := instance.variant.name, "recheck"):
            results[name] = _recheck(instance, problem, truths[0], calls) or timings[name]
    return results


def time(
    case: Case, variants: Sequence[Variant], truths: Sequence[Truth], settings: config.Timing
) -> dict[str, Timing | Verdict]:
    """Each variant's timing or, if it fails the checks that follow the timing, its verdict."""
    with clean_state(case, variants), within(case.workload.name, case.shape):
        return _time_and_recheck(case, variants, truths, settings)


def trace(case: Case, variants: Sequence[Variant], calls: Sequence[int], file: Path) -> dict[str, Footprint]:
    with clean_state(case, variants):
        return tracing.trace(case, side_by_side(case, variants), calls, file)


def runs_own_kernel(case: Case, variant: CandidateVariant, may_profile: bool) -> bool | None:
    """Whether a candidate runs anything but PyTorch's operators. On a CPU a profiler could not tell."""
    with phase("trace", case, variant):
        candidate = Candidate(variant, make_problem(case, TIMED), share=True)
        if may_profile and case.device != "cpu":
            return own_kernel.from_launches(case, candidate)
        return own_kernel.from_calls(candidate)
