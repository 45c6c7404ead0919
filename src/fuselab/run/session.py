"""One experiment at work: its device, its workers, its truths and its folder."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Self

from fuselab.build import cache
from fuselab.plan import memory
from fuselab.plan.cases import CasePlan
from fuselab.plan.experiment import Experiment
from fuselab.plan.planner import Planner
from fuselab.run import devices, outlines, prepare, provenance, resume, texts
from fuselab.run.progress import Progress
from fuselab.run.runner import CaseRunner
from fuselab.run.timer import Timer
from fuselab.run.truths import TruthStore
from fuselab.runtime.process import Limits
from fuselab.runtime.roles import Moment
from fuselab.spec.cases import Case
from fuselab.store.records import Evidence, Row
from fuselab.tasks import remote

BUILDS_A_CORE = 4  # about this many candidates are built for each core, then judged, and then the next
TRIM_EVERY = 10  # batches; trimming the cache reads all its folders


def _must_stay_apart(case: Case, other: Case) -> bool:
    """True if no process may serve both."""
    return case.method.isolates_workloads and case.workload != other.workload


class Session:
    """Holds a device and a pool of workers for an experiment, for as long as its `with` block lasts.

    A job holds the whole CPU, and waits for a GPU that no other job has. With `keeps_truths`, a case can be measured
    again with other variants, and its truths are computed only once.
    """

    def __init__(self, experiment: Experiment, *, is_job: bool = False, keeps_truths: bool = False) -> None:
        self.experiment = experiment
        self._is_job = is_job
        self._keeps_truths = keeps_truths

    def __enter__(self) -> Self:
        config, in_turns = self.experiment.config, self.experiment.method.shares_device
        with ExitStack() as stack:
            self._pool = stack.enter_context(remote.new_pool(Limits(config.timeout_s, config.build_timeout_s)))
            reserved = devices.reserve(self._pool, config.device, is_job=self._is_job, in_turns=in_turns)
            self._device = stack.enter_context(reserved)
            self._held = stack.pop_all()
        self.machine = self._device.machine
        self._pool.max_idle = memory.most_idle_workers(self.machine)
        self._truths = TruthStore(self._pool, keeps=self._keeps_truths)
        self._timer = Timer(self._pool, config, self.experiment.folder, self._device.alone)
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def planner(self, experiment: Experiment | None = None) -> Planner:
        """A planner for this machine: of the session's experiment, or of a part of it or an addition to it."""
        return Planner(experiment or self.experiment, self.machine, self._pool)

    def open_folder(self, cases: Sequence[CasePlan], experiment: Experiment | None = None) -> set[str]:
        """Saves the manifest, and returns the keys of the cases' rows that the folder lacks.

        The cases must be all that the experiment has of their workloads.
        """
        experiment = experiment or self.experiment
        keys = {key for planned in cases for key in planned.keys}
        planned_rows = max(len(keys), experiment.rows_at_own_sizes())  # a job may have planned only some workloads
        manifest = provenance.manifest(experiment, self.machine, planned_rows)
        return keys - resume.open_for_writing(experiment.folder, manifest, keys)

    def measure(self, cases: Sequence[CasePlan], progress: Progress, save: Callable[[Row], object]) -> None:
        """Builds, judges and times the cases, and gives each row to `save` as soon as it is finished."""
        for number, batch in enumerate(self._batches(cases)):
            if number:
                self._pool.reach(Moment.WORKLOAD_ENDED)
            if number % TRIM_EVERY == TRIM_EVERY - 1:
                cache.trim(self.experiment.config.cache_gib)
            self._measure_batch(batch, progress, save)

    def _batches(self, cases: Sequence[CasePlan]) -> Iterator[list[CasePlan]]:
        """Groups the cases that are built together. A batch ends only where a workload does."""
        batch: list[CasePlan] = []
        for _, own in itertools.groupby(cases, lambda planned: planned.case.workload.name):
            batch += map(texts.with_texts, own)
            candidates = sum(variant.family == "candidate" for planned in batch for variant in planned.variants)
            if candidates >= BUILDS_A_CORE * self.machine.cores:
                yield batch
                batch = []
        if batch:
            yield batch

    def _measure_batch(self, cases: Sequence[CasePlan], progress: Progress, save: Callable[[Row], object]) -> None:
        pool, machine, config = self._pool, self.machine, self.experiment.config
        with self._device.turn() if outlines.wanted(cases) else nullcontext():
            cases, found = outlines.with_outlines(pool, cases, machine, progress)
        prepared = prepare.prepare(pool, cases, machine, progress, traced=config.trace)
        evidence = prepared.evidence.model_copy(update={"outlines": found})
        if evidence != Evidence():
            resume.add_evidence(self.experiment.folder, evidence)

        runner = CaseRunner(
            pool, config, self.experiment.probes, machine, progress, self._truths, self._timer, prepared.failures
        )
        with self._device.turn() if any(planned.variants for planned in cases) else nullcontext():
            for planned, following in itertools.zip_longest(cases, cases[1:]):
                needs_new_workers = following is not None and _must_stay_apart(planned.case, following.case)
                with closing(runner.rows(planned, is_last=needs_new_workers or following is None)) as rows:
                    for row in rows:
                        save(row)
                        progress.add(row)
                progress.end_case()
                if needs_new_workers:
                    pool.reach(Moment.WORKLOAD_ENDED)
