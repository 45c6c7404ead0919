"""One experiment at work: its devices, its workers, its truths and its folder."""

import itertools
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from fuselab.build import cache
from fuselab.measure.readings import Ceilings
from fuselab.plan import memory, obstacles
from fuselab.plan.cases import CasePlan
from fuselab.plan.experiment import Experiment
from fuselab.plan.planner import Planner
from fuselab.run import confinement, devices, outlines, prepare, provenance, resume
from fuselab.run.builder import Builder
from fuselab.run.dispatch import Baselines, Dispatcher, Part
from fuselab.run.progress import Progress
from fuselab.run.runner import CaseRunner
from fuselab.run.seats import Seat, Seats
from fuselab.run.timer import Timer
from fuselab.run.truths import Keeping, TruthStore
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Limits
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Evidence, Row
from fuselab.tasks import remote
from fuselab.text import digest
from fuselab.verdicts.endings import Ending

BUILDS_A_CORE = 4  # about this many variants are built, or wait for a device, for each core
CASES_A_GPU = 16  # at most, that are judged side by side or wait to be timed
TRIM_EVERY = 200  # variants; trimming the cache reads all its folders


@dataclass(frozen=True)
class _Listener:
    """Whoever is told of the rows of one call of `measure`, by one thread at a time."""

    progress: Progress
    save: Callable[[Row], object]
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add_case(self, rows: Generator[Row]) -> bool:
        """Takes a case's rows as they come. Returns False if the baseline is among them, and is not correct."""
        has_baseline = True
        with closing(rows):
            for row in rows:
                has_baseline &= row.variant != BASELINE or row.verdict.status == "correct"
                with self.lock:
                    self.save(row)
                    self.progress.add(row)
        with self.lock:
            self.progress.end_case()
        return has_baseline


class Session:
    """Holds a device and a pool of workers for an experiment, for as long as its `with` block lasts.

    A job holds the whole CPU, and waits for a GPU that no other job has.
    """

    keeps_traces = True
    keeps_truths = False  # once a workload has all its rows

    def __init__(self, experiment: Experiment, *, is_job: bool = False) -> None:
        self.experiment = experiment
        self._is_job = is_job
        self._ceilings: dict[str, Ceilings | None] = {}
        self._variants_done = itertools.count(1)

    def __enter__(self) -> Self:
        config, method = self.experiment.config, self.experiment.method
        with ExitStack() as stack:
            limits = Limits(config.timeout_s, config.build_timeout_s)
            pool = self._pool = stack.enter_context(remote.new_pool(limits, confinement.terms(self.experiment)))
            reserved = devices.reserve(pool, config.device, is_job=self._is_job, in_turns=method.shares_device)
            self._device = stack.enter_context(reserved)
            machine = self.machine = self._device.machine
            pool.max_idle = memory.most_idle_workers(machine, method)
            pool.toolchain = digest(
                sys.prefix, machine.capability, *map(machine.versions.get, ("torch", "c++", "nvcc"))
            )
            self._builder = stack.enter_context(closing(Builder(stack.enter_context(pool.branch()), machine)))
            pool.quiet = self._builder.pool.paused
            stack.callback(pool.cancel)  # before the device is given up
            self._held = stack.pop_all()
        self.truths = TruthStore(pool.scratch, config.truths_gib * 2**30)
        self._seats = Seats(self._identities())
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _identities(self) -> Mapping[str, str]:
        """The devices that it measures on: the one that it has reserved."""
        return {self.machine.device: self._device.identities[self.machine.device]}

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
        """Builds, judges and times the cases, and gives each row to `save` as soon as it is finished.

        With candidates, several threads may call it at once.
        """
        listener = _Listener(progress, save)
        if not self.experiment.method.isolates_workloads:
            self._measure_sweep(cases, listener)
            return
        cores = self.machine.cores
        lanes = CASES_A_GPU * len(self._seats) if self.machine.is_gpu else cores
        with self._pool.branch() as pool:
            dispatcher = Dispatcher(
                builder=self._builder,
                measure=partial(self._measure_part, pool, listener),
                progress=progress,
                lanes=lanes,
                ahead=BUILDS_A_CORE * cores,
                kept_bytes=self.experiment.config.truths_gib * 2**30,
                has_truths=self.truths.has,
                holds_a_large_one=not self.keeps_truths,
            )
            dispatcher.run(cases, pool.cancel)

    def _add_evidence(self, evidence: Evidence) -> None:
        if evidence != Evidence():
            resume.add_evidence(self.experiment.folder, evidence)

    def _runner(self, pool: Pool, seat: Seat, progress: Progress, failures: Mapping[str, Ending]) -> CaseRunner:
        config = self.experiment.config
        folder = self.experiment.folder if self.keeps_traces else None
        timer = Timer(pool, config, folder, self._device.alone, self._ceilings)
        return CaseRunner(
            pool, config, self.experiment.probes, self.machine, progress, self.truths, timer, seat, failures
        )

    def _measure_sweep(self, cases: Sequence[CasePlan], listener: _Listener) -> None:
        """Builds all that the cases need, and then measures them in one pool, with the device to itself."""
        pool, machine, config, progress = self._pool, self.machine, self.experiment.config, listener.progress
        cases, found = outlines.with_outlines(pool, cases, machine, progress)
        prepared = prepare.prepare(pool, cases, machine, progress, traced=config.trace)
        self._add_evidence(prepared.evidence.model_copy(update={"outlines": found}))
        runner = self._runner(pool, Seat(machine.device), progress, prepared.failures)
        too_slow = partial(obstacles.too_slow_in_half, config=config, ceilings=prepared.evidence.ceilings)
        cases = [planned.ended_by(too_slow(planned.case)) for planned in cases]
        for planned in cases:
            listener.add_case(runner.rows(planned, is_last=planned is cases[-1]))
            self.truths.trim()

    def _measure_part(self, parent: Pool, listener: _Listener, part: Part) -> Baselines:
        """Measures a part of one workload in workers of its own, on whichever device has room first."""
        share = max(memory.share_of_device(one.case, len(one.variants), self.machine) for one in part.plans)
        taken = self._seats.take(share, parent.require_open) if share else nullcontext(Seat(self.machine.device))
        keep: Keeping = "within the limit" if self.keeps_truths or not part.is_last else "no"
        if part.holds_truths:
            keep = "apart from the limit"
        baselines = []
        with taken as seat, parent.branch() as pool:
            pool.step = seat.step
            plans = [replace(planned, case=replace(planned.case, device=seat.device)) for planned in part.plans]
            plans, found = outlines.with_outlines(pool, plans, self.machine, listener.progress)
            self._add_evidence(Evidence(outlines=found))
            runner = self._runner(pool, seat, listener.progress, part.failures)
            for planned in plans:
                self.truths.trim()
                rows = runner.rows(planned, is_last=planned is plans[-1], keep_truths=keep)
                baselines.append(listener.add_case(rows))
        self._tidy_up(len(plans[0].variants))
        return baselines

    def _tidy_up(self, variants: int) -> None:
        """Frees the disk after a part with so many variants. That can take seconds, so no seat is held meanwhile."""
        self.truths.trim()
        counts = [next(self._variants_done) for _ in range(variants)]
        if any(count % TRIM_EVERY == 0 for count in counts):
            cache.trim(self.experiment.config.cache_gib)


class OpenSession(Session):
    """A session that is given more cases as it goes. It keeps their truths, and uses every GPU that is free."""

    keeps_truths = True

    def __init__(self, experiment: Experiment, *, keeps_traces: bool) -> None:
        super().__init__(experiment)
        self.keeps_traces = keeps_traces

    def _identities(self) -> Mapping[str, str]:
        return self._device.identities

    def plan(self, experiment: Experiment) -> list[CasePlan]:
        """Plans an addition to its experiment, in workers that nothing else uses."""
        with self._pool.branch() as pool:
            return Planner(experiment, self.machine, pool).cases()
