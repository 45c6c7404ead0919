"""All that comes before the first row: building, starting workers, and measuring the device."""

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ParamSpec

from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Case
from fuselab.store.records import Evidence, Machine, Resources, Verdict
from fuselab.sweep.memory import MemoryBudget
from fuselab.sweep.plan import TRUTH_BYTES_PER_ELEMENT, CasePlan
from fuselab.tasks.remote import building, timing
from fuselab.variants import CandidateVariant, Variant

MAX_JOBS = 12
CONTEXT_BYTES = 2**30  # what an idle worker may hold, on the host and on a GPU
COMPILER_BYTES = 3 * 2**30  # of one that includes torch/extension.h
ONE_THREAD_ELEMENTS = 2**16  # a smaller problem spends its time in Python
WARM_UP_SHAPE = Shape.of_gemm(3, 17, 5)  # it is autotuned on a busy device, so nobody should measure it
BUILDS = re.compile(r"cpp_extension|load_inline|subprocess|os\.system|torch\.compile")
Step = Callable[[], object]
P = ParamSpec("P")


def judge_of(variant: Variant) -> str:
    """The name of the worker that judges it."""
    return f"judge {variant.name}/"


def _workers_that_fit(case: Case, machine: Machine) -> int:
    return max(1, machine.free_bytes * 2 // 3 // (CONTEXT_BYTES + TRUTH_BYTES_PER_ELEMENT * case.shape.elements))


def jobs_for(case: Case, machine: Machine) -> int:
    """How many workers can work on this case at once."""
    threads = 1 if case.has_candidates and case.shape.elements < ONE_THREAD_ELEMENTS else machine.threads
    cores = machine.cores * 3 // 4 if machine.capability else machine.cores // threads
    return max(1, min(MAX_JOBS, cores, _workers_that_fit(case, machine)))


def _early(pool: Pool, name: str | None, task: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> Step:
    """Work that is done ahead only to save time. A failure is ignored: it will recur, and be recorded then."""

    def step() -> None:
        with contextlib.suppress(Failure):
            pool.call(name or f"build {threading.get_ident()}", task, *args, **kwargs)

    return step


def _warm_up_steps(pool: Pool, cases: Sequence[CasePlan], machine: Machine, trace: bool) -> list[Step]:
    budget = MemoryBudget(machine)

    def within_budget(case: Case, step: Step) -> None:
        with budget.room_for(case):
            step()

    pairs = [(planned.case, variant) for planned in cases for variant in planned.variants]
    dynamo = list({variant.name: variant for _, variant in pairs if variant.uses_dynamo}.values())
    plain, tiny = [v for v in dynamo if not v.autotunes][:1], replace(cases[0].case, shape=WARM_UP_SHAPE)
    tuning = {case.shape: (case, variant) for case, variant in pairs if variant.autotunes and case.device != "cpu"}
    steps: list[Step] = []
    for shape, (case, variant) in tuning.items():
        folder = pool.scratch / f"autotune-{shape}"
        dry_run = _early(pool, f"build {shape}", building.autotune_dry_run, case, variant, folder)
        steps.append(partial(within_budget, case, dry_run))
    steps += [_early(pool, judge_of(variant), building.warm_up, tiny, [variant], False) for variant in dynamo]
    steps.append(_early(pool, "timing", building.warm_up, tiny, plain, False))
    if trace:
        steps.append(_early(pool, "trace", building.warm_up, tiny, plain, True))
    # The largest first, since they may have to wait for each other.
    for case, variant in sorted(pairs, key=lambda pair: -pair[0].shape.elements):
        if variant.compiles and not variant.autotunes:
            steps.append(partial(within_budget, case, _early(pool, None, building.precompile, case, variant)))
    return steps


def _run_all(pool: Pool, steps: Sequence[Step], jobs: int, say: Callable[[str], None]) -> None:
    say(f"building 0/{len(steps)}")
    for done, _ in enumerate(pool.each(lambda step: step(), steps, jobs), 1):
        say(f"building {done}/{len(steps)}")
    pool.retire("build ")


def _may_build(variant: Variant) -> bool:
    if isinstance(variant, CandidateVariant):
        return bool(variant.file.helpers or BUILDS.search(variant.file.source.text))
    return variant.compiles or bool(variant.library) or variant.family == "tuned"


def _build_candidates(
    pool: Pool, cases: Sequence[CasePlan], machine: Machine, say: Callable[[str], None]
) -> dict[str, Verdict]:
    """Builds on all cores, for all the workloads at once.

    On a CPU each variant is called once. A GPU may be another command's meanwhile, so there a candidate is only
    imported and constructed. What builds on its first call does so while it is judged, which is in parallel too.
    """
    failed, gpu = {}, machine.capability is not None
    first = {(p.case.workload.name, v.name): (p.case, v) for p in reversed(cases) for v in reversed(p.variants)}
    pairs = [
        (case, v) for case, v in reversed(first.values()) if _may_build(v) and (v.family == "candidate" or not gpu)
    ]
    one_workload = len({planned.case.workload.name for planned in cases}) == 1

    def build(case: Case, variant: Variant) -> None:
        worker = judge_of(variant) if one_workload and not gpu else f"build {case.workload.name} {variant.name}/"
        try:
            pool.call(worker, building.build_off_the_device if gpu else building.precompile, case, variant)
        except Failure as failure:
            # Any other failure may depend on the sizes, and is met again when it is judged.
            status, from_ninja = failure.verdict.status, "ninja" in failure.verdict.detail
            if (status == "timeout" or (status == "build_failed" and from_ninja)) and variant.family == "candidate":
                failed[variant.name] = failure.verdict
        if worker != judge_of(variant):
            pool.retire(worker)

    room = [machine.host_free_bytes // COMPILER_BYTES, *(_workers_that_fit(p.case, machine) for p in cases if not gpu)]
    _run_all(pool, [partial(build, *pair) for pair in pairs], max(1, min(machine.cores, *room)), say)
    return failed


def prepare(
    pool: Pool, plan: Sequence[CasePlan], machine: Machine, trace: bool, say: Callable[[str], None]
) -> tuple[dict[str, Verdict], Evidence]:
    """Returns the verdicts of the variants that did not build or timed out, and the evidence that all rows share."""
    cases = [planned for planned in plan if planned.variants]
    if not cases:
        return {}, Evidence()
    # Idle workers get a third of a GPU.
    room = min(machine.host_free_bytes, machine.free_bytes // (3 if machine.capability else 1))
    pool.max_idle = max(2, room // CONTEXT_BYTES)
    if cases[0].case.has_candidates:
        return _build_candidates(pool, cases, machine, say), Evidence()
    unbuilt: dict[str | None, Verdict] = {}
    resources: dict[str, Resources] = {}
    notes = []

    def build(library: str) -> None:
        try:
            pool.call(f"build {library}", building.build_library, library, machine.device)
        except Failure as failure:
            unbuilt[library] = failure.verdict

    def ask_compiler(library: str, capability: int) -> None:
        try:
            resources.update(pool.call(f"build {library} report", building.compiler_report, library, capability))
        except Failure as failure:
            notes.append(f"ptxas gave no report on the {library} kernels. {failure.verdict.cause}")

    libraries = sorted({variant.library for planned in cases for variant in planned.variants if variant.library})
    jobs = max(jobs_for(planned.case, machine) for planned in cases)
    steps: list[Step] = [partial(build, library) for library in libraries]
    steps += _warm_up_steps(pool, cases, machine, trace) if jobs > 1 else []
    if machine.capability:
        steps += [partial(ask_compiler, name, machine.capability) for name in libraries if name in ("sound", "tuned")]
    _run_all(pool, steps, jobs + len(libraries) // 2, say)

    say("measuring the device's ceilings")
    ceilings, own_kernel = None, "sound" in libraries and "sound" not in unbuilt
    try:
        ceilings = pool.call("truth", timing.measure_ceilings, cases[0].case, own_kernel)
    except Failure as failure:
        notes.append(f"The device's ceilings could not be measured. {failure.verdict.cause}")
    verdicts = {v.name: unbuilt[v.library] for planned in cases for v in planned.variants if v.library in unbuilt}
    return verdicts, Evidence(ceilings=ceilings, resources=dict(sorted(resources.items())), notes=tuple(notes))
