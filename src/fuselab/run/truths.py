"""Has a case's truths computed in a worker, and keeps them on disk for as long as they are needed."""

import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fuselab.judge.policy import Trial
from fuselab.judge.truth import Truth, Truths, collect_truths
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.tasks import remote
from fuselab.verdicts import Precision
from fuselab.verdicts.endings import Ending, Halt, NoTruth
from fuselab.verdicts.probes import Label, Probe, ProbeDropped

FEWEST_TO_SHRINK = 2**16  # elements
WORKER = WorkerId(Role.TRUTH)
ProbeTruths = Sequence[Truth | ProbeDropped]


class CaseTruths:
    """The truths of one case and of its training step. Each is computed when the first variant needs it."""

    def __init__(self, pool: Pool, precisions: Sequence[Precision]) -> None:
        self._pool = pool
        self._precisions = precisions
        self.folder = Path(tempfile.mkdtemp(dir=pool.scratch))
        self._lock = threading.Lock()  # variants are judged side by side
        self._of_trials: dict[Case, Truths | Ending] = {}
        self._of_probes: dict[tuple[Case, Precision], ProbeTruths] = {}
        self._smaller: dict[Case, Case | None] = {}

    def of_trials(self, case: Case) -> Truths | Ending:
        """Gives the truths of the policy's trials, or else the reason why nothing can be judged."""
        with self._lock:
            if case not in self._of_trials:
                self._of_trials[case] = self._compute_trials(case)
            return self._of_trials[case]

    def of_probes(self, case: Case, probes: Collection[Probe], precision: Precision) -> ProbeTruths:
        """Gives the truth of each trial of the probes, or why it is dropped. The policy's trials must have theirs."""
        truths = self.of_trials(case)
        assert isinstance(truths, Truths)
        with self._lock:
            if (case, precision) not in self._of_probes:
                self._of_probes[case, precision] = self._compute_probes(case, probes, precision, truths.found[0])
            return self._of_probes[case, precision]

    def smaller(self, case: Case) -> Case | None:
        """Gives the case at sizes that are quick on a CPU, unless those save little or cannot be found."""
        with self._lock:
            if case not in self._smaller:
                self._smaller[case] = self._shrunk(case)
            return self._smaller[case]

    def _shrunk(self, case: Case) -> Case | None:
        if case.shape.elements < FEWEST_TO_SHRINK:
            return None
        try:
            (shape,) = self._pool.call(WORKER, remote.sizes.shapes_of, case.workload, [()], shrink=True).shapes
        except Failure:
            return None
        return replace(case, shape=shape) if 2 * shape.elements <= case.shape.elements else None

    def _compute_trials(self, case: Case) -> Truths | Ending:
        try:
            trials = self._pool.call(WORKER, remote.judging.list_trials, case)
        except Failure as failure:
            return NoTruth(failure.ending, detail=failure.ending.detail)

        def compute(trial: Trial, first: Truth | None) -> Truth:
            return self._pool.call(WORKER, remote.judging.find_truth, case, self._precisions, self.folder, trial, first)

        try:
            return collect_truths(trials, compute, case.policy)
        except Halt as halt:
            return halt.ending

    def _compute_probes(self, case: Case, probes: Collection[Probe], precision: Precision, first: Truth) -> ProbeTruths:
        try:
            trials = self._pool.call(WORKER, remote.probing.list_trials, case, probes, first)
        except Failure as failure:
            return [ProbeDropped(Label(probe, "every trial"), NoTruth(failure.ending)) for probe in probes]

        def compute(trial: Trial) -> Truth | ProbeDropped:
            try:
                return self._pool.call(WORKER, remote.probing.find_truth, case, trial, first, precision, self.folder)
            except Failure as failure:
                return ProbeDropped(trial.label, NoTruth(failure.ending))

        return [compute(trial) if isinstance(trial, Trial) else trial for trial in trials]


class TruthStore:
    """The truths of a session's cases. Unless it `keeps` them, a case's are removed as soon as it is over."""

    def __init__(self, pool: Pool, *, keeps: bool) -> None:
        self._pool = pool
        self._keeps = keeps
        self._kept: dict[Case, CaseTruths] = {}

    @contextmanager
    def of(self, case: Case, precisions: Sequence[Precision]) -> Iterator[CaseTruths]:
        """Gives a case's truths, with limits in those classes."""
        truths = self._kept.get(case) or CaseTruths(self._pool, precisions)
        if self._keeps:
            self._kept[case] = truths
        yield truths
        if not self._keeps:
            shutil.rmtree(truths.folder)
