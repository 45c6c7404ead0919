"""All that comes before a sweep's first row: building, warming up workers, and measuring the device."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fuselab.plan import memory
from fuselab.plan.cases import CasePlan
from fuselab.run.progress import Progress
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.spec.shapes import Shape
from fuselab.store.records import Evidence, Machine, Resources
from fuselab.tasks.remote import building, timing
from fuselab.verdicts import endings, wording

WARM_UP_SHAPE = Shape.of_gemm(3, 17, 5)  # it is autotuned on a busy device, so nobody should measure it
REPORTED_LIBRARIES = ("standard", "tuned")
Step = Callable[[], object]


class Prepared(NamedTuple):
    """The endings of the variants that did not build, by name, and the evidence that all rows share."""

    failures: dict[str, endings.Ending]
    evidence: Evidence


def _run_all(pool: Pool, steps: Sequence[Step], workers: int, progress: Progress) -> None:
    progress.say(f"building 0/{len(steps)}")
    for done, _ in enumerate(pool.each(lambda step: step(), steps, workers), 1):
        progress.say(f"building {done}/{len(steps)}")
    pool.reach(Moment.STAGE_ENDED)


def _warm_up_steps(pool: Pool, plans: Sequence[CasePlan], machine: Machine, traced: bool) -> list[Step]:
    """Lists work that is done ahead only to save time. A failure in it is ignored: it will recur, and be recorded."""
    budget = memory.MemoryBudget(machine)

    def ahead(worker: WorkerId | None, task: Callable[[], object], room_for: Case | None = None) -> None:
        with contextlib.suppress(Failure), budget.room_for(room_for) if room_for else contextlib.nullcontext():
            pool.call(worker or WorkerId.of_this_thread(Role.BUILDER), task)

    pairs = [(planned.case, variant) for planned in plans for variant in planned.variants]
    steps: list[Step] = []
    autotuned = {case.shape: (case, variant) for case, variant in pairs if variant.autotunes and case.on_gpu}
    for shape, (case, variant) in autotuned.items():
        dry_run = partial(building.autotune_dry_run, case, variant, pool.scratch / f"autotune-{shape}")
        steps.append(partial(ahead, WorkerId(Role.BUILDER, str(shape)), dry_run, case))

    tiny = replace(plans[0].case, shape=WARM_UP_SHAPE)
    with_dynamo = list({variant.name: variant for _, variant in pairs if variant.uses_dynamo}.values())
    for variant in with_dynamo:
        steps.append(partial(ahead, WorkerId(Role.JUDGE, variant.name), partial(building.warm_up, tiny, [variant])))
    warm_up = partial(building.warm_up, tiny, [variant for variant in with_dynamo if not variant.autotunes][:1])
    steps.append(partial(ahead, WorkerId(Role.TIMER), warm_up))
    if traced:
        steps.append(partial(ahead, WorkerId(Role.TRACER), partial(warm_up, with_profiler=True)))

    # The largest first, since they may have to wait for each other.
    for case, variant in sorted(pairs, key=lambda pair: -pair[0].shape.elements):
        if variant.compiles and not variant.autotunes:
            steps.append(partial(ahead, None, partial(building.precompile, case, variant), case))
    return steps


def prepare(pool: Pool, plans: Sequence[CasePlan], machine: Machine, progress: Progress, *, traced: bool) -> Prepared:
    """Builds the kernel libraries, fills the compilers' caches, and measures the ceilings."""
    plans = [planned for planned in plans if planned.variants]
    if not plans:
        return Prepared({}, Evidence())
    unbuilt: dict[str | None, endings.Ending] = {}
    resources: dict[str, Resources] = {}
    notes = []

    def build(library: str) -> None:
        try:
            pool.call(WorkerId(Role.BUILDER, library), building.build_library, library, machine.device)
        except Failure as failure:
            unbuilt[library] = failure.ending

    def ask_compiler(library: str, capability: int) -> None:
        try:
            worker = WorkerId(Role.BUILDER, f"{library} report")
            resources.update(pool.call(worker, building.compiler_report, library, capability))
        except Failure as failure:
            notes.append(f"ptxas gave no report on the {library} kernels. {wording.of_ending(failure.ending)}")

    variants = [variant for planned in plans for variant in planned.variants]
    libraries = sorted({variant.library for variant in variants if variant.library})
    workers = max(memory.workers_for(planned.case, machine) for planned in plans)
    steps: list[Step] = [partial(build, library) for library in libraries]
    if workers > 1:
        steps += _warm_up_steps(pool, plans, machine, traced)
    if machine.capability:
        steps += [partial(ask_compiler, name, machine.capability) for name in libraries if name in REPORTED_LIBRARIES]
    _run_all(pool, steps, workers + len(libraries) // 2, progress)

    progress.say("measuring the device's ceilings")
    ceilings = None
    has_own = "standard" in libraries and "standard" not in unbuilt
    try:
        ceilings = pool.call(WorkerId(Role.TRUTH), timing.measure_ceilings, plans[0].case, with_own_kernel=has_own)
    except Failure as failure:
        notes.append(f"The device's ceilings could not be measured. {wording.of_ending(failure.ending)}")
    failures = {variant.name: unbuilt[variant.library] for variant in variants if variant.library in unbuilt}
    return Prepared(
        failures, Evidence(ceilings=ceilings, resources=dict(sorted(resources.items())), notes=tuple(notes))
    )
