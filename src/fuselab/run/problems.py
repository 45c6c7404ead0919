"""The references that a `Judge` has been given, each planned once."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fuselab.formats.kernelbench import workloads
from fuselab.plan import experiment as experiments
from fuselab.plan.cases import CasePlan
from fuselab.plan.check import Batch
from fuselab.plan.experiment import Experiment
from fuselab.run.session import OpenSession
from fuselab.spec.files import File, Source
from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row
from fuselab.text import digest
from fuselab.variants import CandidateVariant
from fuselab.verdicts.endings import UnusableProblem

MOST_KEPT = 1000


@dataclass(eq=False)
class Problem:
    """A reference, with the plans of its baselines, and eager's rows once it has them."""

    experiment: Experiment
    cases: Sequence[CasePlan]
    eager: dict[Shape, Row] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.experiment.selection.workloads[0].name

    @property
    def is_usable(self) -> bool:
        return not any(isinstance(ending, UnusableProblem) for planned in self.cases for _, ending in planned.ended)

    def candidate(self, name: str, file: File) -> CandidateVariant:
        """Declares a file as a candidate for it."""
        return workloads.candidate_of(self.experiment.config, name, file, self.name)

    def plans(self, session: OpenSession, candidates: Sequence[CandidateVariant]) -> list[CasePlan]:
        """Plans those candidates at each size. If it is timed and lacks eager's rows, eager is planned too."""
        plans = []
        for one in self.cases:
            if not self.is_usable:
                plans.append(CasePlan(one.case, (), tuple((candidate, one.ended[0][1]) for candidate in candidates)))
                continue
            wants_eager = self.experiment.config.timed and one.baseline and one.case.shape not in self.eager
            variants = [one.baseline, *candidates] if one.baseline and wants_eager else candidates
            planned = session.planner(self.experiment).plan_case(one.case, variants)
            plans.append(replace(planned, baseline=one.baseline))
        return plans

    def note(self, row: Row) -> None:
        """Keeps one of its rows if it is eager's."""
        if row.variant == BASELINE and not row.verdict.machine_fault:
            self.eager[row.shape] = row


class Problems:
    """Plans references as they come, and remembers the latest. Any thread may use it."""

    def __init__(self, session: OpenSession) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._kept: dict[str, Problem] = {}  # by name, from the least recently used

    def _planned(self, name: str, reference: File) -> Problem:
        whole = self._session.experiment
        if reference.flaw:  # its text may not be Python
            reference = replace(reference, source=Source(reference.source.path, ""))
        request = Batch(reference, name)
        has = request.select(whole.config, None).workloads[0].size_names
        config = whole.config.model_copy(update={size: None for size in Gemm._fields if size not in has})
        experiment = experiments.with_config(request, config, whole.overrides)
        return Problem(experiment, self._session.plan(experiment))

    def of(self, reference: File) -> Problem:
        """Gives the problem of a reference that has been read. One that cannot be set up is tried again each time."""
        name = f"{reference.stem}_{digest(reference.source.path, reference.checksum, reference.helpers)[:8]}"
        problem = self._kept.get(name) or self._planned(name, reference)
        with self._lock:
            self._kept.pop(name, None)
            if problem.is_usable:
                self._kept[name] = problem
            if len(self._kept) > MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        return problem
