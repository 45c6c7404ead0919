"""The rows of a sweep of users' models: each model's shapes, and then what tracing it rules out."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Assignments, Gemm
from fuselab.spec.sources import File, printable, top_level_names
from fuselab.spec.workloads import Case, Outline, Workload
from fuselab.store.records import Machine, Verdict
from fuselab.sweep import plan
from fuselab.sweep.memory import MemoryBudget
from fuselab.sweep.prepare import jobs_for
from fuselab.tasks import remote
from fuselab.variants import Variant

MAX_SIZES = 1000  # of one model; each runs its file once to be planned
NO_GEMM = "The model has no fp32 matrix product, so only the baselines run."


def workloads(config: Config, models: Sequence[File]) -> list[Workload]:
    if models and (config.precision != "fp32" or config.mapping):
        raise UsageError(f"{'mapping' if config.mapping else 'precision'} is an override of `fuselab check` only")
    training = config.mode == "train"
    return [Workload(m.stem, printable(m.source.path), m.source, training=training, swept=True) for m in models]


def _grid(config: Config, workload: Workload, machine: Machine) -> list[Assignments]:
    """A size that is set by the file's own name for it replaces the experiment's."""
    names, own = workload.size_names, top_level_names(workload.source)
    given = {names[size]: values for size in names if (values := getattr(config, size))}
    given |= {name: values for name, values in config.sizes.items() if name in own}
    axes = [[(name, value) for value in dict.fromkeys(values)] for name, values in given.items()]
    shapes = [Gemm(0, 0, 0)] if config.own_sizes else getattr(config.shapes, machine.back_end)
    if (count := len(shapes) * math.prod(map(len, axes))) > MAX_SIZES:
        raise UsageError(f"{workload.name} would have {count:,} sets of sizes, and the limit is {MAX_SIZES:,}")
    bases = [{name: value for size, name in names.items() if (value := getattr(shape, size))} for shape in shapes]
    grid = (base | dict(chosen) for base in bases for chosen in itertools.product(*axes))
    return list(dict.fromkeys(tuple(sorted(sizes.items())) for sizes in grid))


def cases(config: Config, selection: plan.Selection, machine: Machine, pool: Pool) -> list[plan.CasePlan]:
    members: dict[Case, list[Variant]] = {}
    for model in selection.models:
        try:
            workload = pool.call("truth", remote.models.examine, model)
            shapes = pool.call("truth", remote.models.shapes_of, workload, _grid(config, workload, machine))
            half_type = pool.call("truth", remote.loading.half_type_of, workload, shapes[0])
        except Failure as failure:
            raise UsageError(f"the model {model.formula} cannot be set up. {failure.verdict.cause}") from None
        variants = [variant for variant in selection.variants if plan.has_rows(variant, workload, config)]
        members |= {
            Case(workload, shape, machine.device, config.seed, half_type=half_type): variants for shape in shapes
        }
        plan.require_few_enough(sum(map(len, members.values())))
    for size in Gemm._fields:
        if getattr(config, size) and not any(size in case.workload.size_names for case in members):
            raise UsageError(f"no model has a size that is known as {size}; set one by its name in the file")
    return plan.in_order(config, members, machine)


def _with_outline(planned: plan.CasePlan, found: Outline | Verdict) -> plan.CasePlan:
    def decide(_: Case, variant: Variant) -> Verdict | None:
        if isinstance(found, Verdict):
            return found if variant.traces or not planned.case.has_candidates else None
        return plan.skipped(found.untraceable or ("" if found.gemms else NO_GEMM)) if variant.traces else None

    case = replace(planned.case, outline=found if isinstance(found, Outline) else None)
    again = plan.plan_case(case, planned.variants, decide)
    return replace(planned, case=case, variants=again.variants, decided=planned.decided + again.decided)


def traced(
    pool: Pool, plans: Sequence[plan.CasePlan], machine: Machine, say: Callable[[str], None]
) -> tuple[list[plan.CasePlan], dict[str, Outline]]:
    """Runs and traces users' models at each shape. Returns the plans that follow, and each workload's last outline."""
    budget = MemoryBudget(machine)

    def outline(case: Case) -> Outline | Verdict:
        try:
            with budget.room_for(case):
                return pool.call(f"build outline {threading.get_ident()}", remote.models.outline, case)
        except Failure as failure:
            return failure.verdict

    wanted = [p.case for p in plans if any(p.case.workload.swept or variant.traces for variant in p.variants)]
    found, jobs = {}, max((jobs_for(case, machine) for case in wanted), default=1)
    for case, result in pool.each(outline, wanted, jobs):
        found[case] = result
        say(f"tracing {len(found)}/{len(wanted)}")
    for case, result in found.items():
        if jobs > 1 and isinstance(result, Verdict) and result.status == "out_of_memory":  # it may fit alone
            pool.retire("build outline")
            found[case] = result = outline(case)
        if isinstance(result, Verdict) and result.status != "skipped":
            found[case] = Outline(untraceable=result.cause)
    pool.retire("build outline")
    plans = [_with_outline(p, found[p.case]) if p.case in found else p for p in plans]
    return plans, {p.case.workload.name: p.case.outline for p in plans if p.case.outline}
