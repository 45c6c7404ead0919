"""Has a case's truths computed in a worker, and keeps them on disk for as long as they are needed."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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

WORKER = WorkerId(Role.TRUTH)


class TruthStore:
    """The truths of a session's cases. Unless it `keeps` them, a case's are removed as soon as it is over."""

    def __init__(self, pool: Pool, *, keeps: bool) -> None:
        self._pool, self._keeps = pool, keeps
        self._kept: dict[Case, Truths | Ending] = {}

    @contextmanager
    def of(self, case: Case, precisions: Sequence[Precision]) -> Iterator[Truths | Ending]:
        """Gives a case's truths, with limits in those classes, or else the reason why nothing can be judged."""
        if case in self._kept:
            yield self._kept[case]
            return
        folder = Path(tempfile.mkdtemp(dir=self._pool.scratch))
        truths = self._compute(case, precisions, folder)
        if self._keeps:
            self._kept[case] = truths
        yield truths
        if not self._keeps:
            shutil.rmtree(folder)

    def _compute(self, case: Case, precisions: Sequence[Precision], folder: Path) -> Truths | Ending:
        try:
            trials = self._pool.call(WORKER, remote.judging.list_trials, case)
        except Failure as failure:
            return NoTruth(failure.ending, detail=failure.ending.detail)

        def compute(trial: Trial, first: Truth | None) -> Truth:
            return self._pool.call(WORKER, remote.judging.find_truth, case, precisions, folder, trial, first)

        try:
            return collect_truths(trials, compute, case.policy)
        except Halt as halt:
            return halt.ending
