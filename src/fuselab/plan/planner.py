"""Turns an experiment's workloads and variants into the plans of its cases."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from fuselab.plan import sizes
from fuselab.plan.cases import CasePlan
from fuselab.plan.experiment import Experiment
from fuselab.plan.obstacles import obstacle
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Assignments, Gemm, Shape
from fuselab.spec.workloads import BuiltInWorkload, Definition, ListedShape, SweptModel, Workload
from fuselab.store.records import Machine
from fuselab.tasks import remote
from fuselab.variants import Variant
from fuselab.verdicts import HALF_TYPES, Precision
from fuselab.verdicts.endings import Ending, Unjudged

T = TypeVar("T")
MOST_PLANNERS = 8


def _trouble_with_its_file(workload: Workload) -> Ending | None:
    file = workload.file
    flaw = f"cannot be read: {file.read_error}" if file.read_error else file.flaw
    return Unjudged(f"The file {flaw}.") if flaw else None


def _as_gemm(workload: BuiltInWorkload, point: Assignments) -> Shape:
    values = dict(point)
    return Shape.of_gemm(*Gemm._make(values[name] for _, name in workload.gemm_names))


@dataclass(frozen=True)
class Planner:
    """Plans an experiment for one machine. Users' files are run for their sizes in the pool's workers."""

    experiment: Experiment
    machine: Machine
    pool: Pool

    def cases(self) -> list[CasePlan]:
        """Plans every case, from small to large, so that an interrupted sweep has as many rows as it can.

        Where no process may serve two workloads, each workload's cases stay together.
        """
        selection = self.experiment.selection
        try:
            workloads = self._each(self._examined, selection.workloads)
            self._require_feasible(workloads)
            members = selection.members()
            by_workload = self._each(lambda workload: self._plans(workload, members[workload.name]), workloads)
        finally:
            self.pool.reach(Moment.STAGE_ENDED)
        plans = [planned for own in by_workload for planned in own]
        if self.experiment.method.isolates_workloads:
            return plans
        return sorted(plans, key=lambda planned: planned.case.shape.order)

    def plan_case(self, case: Case, variants: Iterable[Variant]) -> CasePlan:
        """Plans those variants in one case."""
        config, named = self.experiment.config, self.experiment.selection.named
        return CasePlan.of(
            case, variants, lambda one: obstacle(one, case, config, self.machine, is_named=one.name in named)
        )

    def _each(self, work: Callable[[Workload], T], workloads: Sequence[Workload]) -> list[T]:
        found = dict(self.pool.each(work, workloads, min(MOST_PLANNERS, self.machine.cores)))
        return [found[workload] for workload in workloads]

    def _grid(self, workload: Workload) -> sizes.Grid:
        config = self.experiment.config
        return sizes.grid_of(config, workload, getattr(config.shapes, self.machine.back_end))

    def _case(self, workload: Workload, shape: Shape, half_type: Precision | None = None) -> Case:
        config, method = self.experiment.config, self.experiment.method
        backward = config.backward is True
        return Case(workload, shape, self.machine.device, config.seed, method, half_type, backward=backward)

    def _examined(self, workload: Workload) -> Workload:
        """Finds out which of a swept model's names set its GEMM's sizes."""
        if not isinstance(workload, SweptModel):
            return workload
        try:
            return self.pool.call(WorkerId.of_this_thread(Role.PLANNER), remote.sizes.examine, workload)
        except Failure as failure:
            self.experiment.request.on_unusable(workload, failure.ending)
            return workload

    def _require_feasible(self, workloads: Sequence[Workload]) -> None:
        """Refuses a size that no workload has, and a plan that is too large."""
        for size in Gemm._fields:
            if getattr(self.experiment.config, size) and not any(size in one.size_names for one in workloads):
                raise UsageError(f"no model has a size that is known as {size}; set one by its name in the file")
        grids = {workload: self._grid(workload) for workload in workloads}
        sizes.count_rows(grids, self.experiment.selection.members())

    def _plans(self, workload: Workload, variants: Sequence[Variant]) -> list[CasePlan]:
        """Plans one workload's cases, from small to large."""
        if isinstance(workload, BuiltInWorkload):
            return self._built_in_plans(workload, variants)
        if isinstance(workload, Definition):
            return [self._listed_plan(workload, listed, variants) for listed in workload.listed]
        if trouble := _trouble_with_its_file(workload):
            return self._unusable_plans(workload, variants, trouble)
        worker = WorkerId.of_this_thread(Role.PLANNER)
        points = self._grid(workload).points()
        try:
            sized = self.pool.call(
                worker, remote.sizes.shapes_of, workload, points, shrink=self.experiment.config.shrink
            )
        except Failure as failure:
            return self._unusable_plans(workload, variants, failure.ending)
        shapes = sorted(dict.fromkeys(sized.shapes), key=lambda shape: shape.order)
        cases = [self._case(workload, shape, sized.half_type) for shape in shapes]
        return [self.plan_case(self._with_largest_step(worker, case), variants) for case in cases]

    def _with_largest_step(self, worker: WorkerId, case: Case) -> Case:
        """Adds the size of the largest intermediate result to a case that will share a GPU's memory with others."""
        if case.on_gpu and len(self.experiment.selection.workloads) > 1 and case.method.shares_device:
            with suppress(Failure):
                largest = self.pool.call(worker, remote.sizes.largest_step, case.workload, case.shape)
                return replace(case, largest_step=largest)
        return case

    def _listed_plan(self, workload: Definition, listed: ListedShape, variants: Sequence[Variant]) -> CasePlan:
        case = self._case(workload, listed.shape, workload.half_type)
        return CasePlan.of(case, variants, lambda _: listed.ending) if listed.ending else self.plan_case(case, variants)

    def _built_in_plans(self, workload: BuiltInWorkload, variants: Sequence[Variant]) -> list[CasePlan]:
        """A built-in workload's shapes are its three sizes. A faulty variant also runs at its witness shape."""
        members: dict[Shape, list[Variant]] = {}
        shapes = [_as_gemm(workload, point) for point in self._grid(workload).points()]
        for variant in variants:
            witness = [Shape.of_gemm(*variant.witness)] if variant.witness and variant.computes(workload) else []
            for shape in dict.fromkeys([*shapes, *witness]):
                members.setdefault(shape, []).append(variant)
        half_type = workload.precision if workload.precision in HALF_TYPES else None
        return [self.plan_case(self._case(workload, shape, half_type), own) for shape, own in members.items()]

    def _unusable_plans(self, workload: Workload, variants: Sequence[Variant], because: Ending) -> list[CasePlan]:
        ending = self.experiment.request.on_unusable(workload, because)
        cases = (self._case(workload, Shape(chosen=point)) for point in self._grid(workload).points())
        return [CasePlan.of(case, variants, lambda _: ending) for case in cases]
