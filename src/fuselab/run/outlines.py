"""Has users' models exported at each shape, and ends the variants that the result rules out."""

from collections.abc import Sequence
from dataclasses import replace

from fuselab.plan.cases import CasePlan
from fuselab.plan.memory import MemoryBudget, workers_for
from fuselab.run.progress import Progress
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.spec.workloads import Outline, SweptModel
from fuselab.store.records import Machine
from fuselab.tasks import remote
from fuselab.variants import Variant
from fuselab.verdicts import wording
from fuselab.verdicts.endings import Ending, Skipped

NO_GEMM = "The model has no {} matrix product, so there is no epilogue to fuse."


def _rests_on_outline(case: Case, variant: Variant) -> bool:
    return isinstance(case.workload, SweptModel) or variant.generates_epilogue


def wanted(plans: Sequence[CasePlan]) -> list[Case]:
    """Lists the cases that need an outline."""
    return [one.case for one in plans if any(_rests_on_outline(one.case, variant) for variant in one.variants)]


def _with_outline(planned: CasePlan, found: Outline | Ending) -> CasePlan:
    if isinstance(found, Skipped):  # the model refuses these sizes
        return planned.without(lambda variant: found if _rests_on_outline(planned.case, variant) else None)
    outline = found if isinstance(found, Outline) else Outline(untraceable=wording.of_ending(found))
    planned = replace(planned, case=replace(planned.case, outline=outline))
    if outline.gemms and not outline.untraceable:
        return planned
    reason = Skipped(outline.untraceable or NO_GEMM.format(planned.case.model_type))
    return planned.without(lambda variant: reason if variant.generates_epilogue else None)


def with_outlines(
    pool: Pool, plans: Sequence[CasePlan], machine: Machine, progress: Progress
) -> tuple[list[CasePlan], dict[str, Outline]]:
    """Returns the plans that follow from the outlines, and each workload's outline at its last shape."""
    budget = MemoryBudget(machine)
    cases = wanted(plans)

    def outline(case: Case) -> Outline | Ending:
        try:
            with budget.room_for(case):
                return pool.call(WorkerId.of_this_thread(Role.BUILDER), remote.outlining.outline, case)
        except Failure as failure:
            return failure.ending

    found = {}
    workers = max((workers_for(case, machine) for case in cases), default=1)
    for case, result in pool.each(outline, cases, workers):
        found[case] = result
        progress.say(f"tracing {len(found)}/{len(cases)}")
    for case, result in found.items():
        if workers > 1 and isinstance(result, Ending) and result.status == "out_of_memory":  # it may fit alone
            pool.reach(Moment.STAGE_ENDED)
            found[case] = outline(case)
    pool.reach(Moment.STAGE_ENDED)
    plans = [_with_outline(one, found[one.case]) if one.case in found else one for one in plans]
    return plans, {one.case.workload.name: one.case.outline for one in plans if one.case.outline}
