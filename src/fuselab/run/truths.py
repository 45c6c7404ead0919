"""Has a case's truths computed in a worker, and keeps them on disk for as long as they are needed."""

import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from fuselab.judge.policy import Trial
from fuselab.judge.truth import Truth, Truths, collect_truths
from fuselab.measure.readings import Measurement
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
MOST_KEPT = 1000  # cases, however small
Keeping = Literal["no", "within the limit", "apart from the limit"]  # for a later part of a workload, or a later call
ProbeTruths = Sequence[Truth | ProbeDropped]


def _on_any_device(case: Case) -> Case:
    return replace(case, device="")


@dataclass(eq=False)
class _Kept:
    """All that is known of one case, whichever threads have worked on it."""

    precisions: Sequence[Precision]
    folder: Path
    lock: threading.Lock = field(default_factory=threading.Lock)  # variants are judged side by side
    of_trials: dict[Case, Truths | Ending] = field(default_factory=dict)
    of_probes: dict[tuple[Case, Precision], ProbeTruths] = field(default_factory=dict)
    smaller: dict[Case, Case | None] = field(default_factory=dict)
    # Eager's latest timing in a process that no candidate has run in.
    untouched: dict[Case, Measurement] = field(default_factory=dict)
    is_second_try: bool = False  # at the truths of the trials
    users: int = 0
    keeping: Keeping = "within the limit"  # as its latest user asked
    bytes: int = 0  # on disk, when it was last used


class CaseTruths:
    """The truths of one case and of its training step. Each is computed when the first variant needs it.

    GPUs of one model draw the same numbers, so they share them.
    """

    def __init__(self, pool: Pool, kept: _Kept) -> None:
        self._pool = pool
        self._kept = kept
        self._precisions = kept.precisions
        self.folder = kept.folder
        self.untouched = kept.untouched

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the case's lock as one step. To give way with it would deadlock a timing that waits for its users."""
        with self._pool.step(), self._kept.lock:
            yield

    def of_trials(self, case: Case) -> Truths | Ending:
        """Gives the truths of the policy's trials, or else the reason why nothing can be judged."""
        with self._locked():
            found = self._kept.of_trials.get(_on_any_device(case)) or self._compute_trials(case)
            if isinstance(found, Truths) or not found.machine_fault:  # the machine may do better next time
                self._kept.of_trials[_on_any_device(case)] = found
            return found

    def may_have_lacked_room(self, case: Case) -> bool:
        """True if the machine was at fault for the lack of any trial's truth, and they were computed only once."""
        found = self._kept.of_trials.get(_on_any_device(case))
        if not isinstance(found, Truths):
            return found is None
        return not self._kept.is_second_try and any(trial.because.machine_fault for trial in found.dropped)

    def once_more(self, case: Case) -> Truths | Ending:
        """As `of_trials`, but it computes them again."""
        with self._locked():
            self._kept.is_second_try = True
            self._kept.of_trials.pop(_on_any_device(case), None)
        return self.of_trials(case)

    def of_probes(self, case: Case, probes: Collection[Probe], precision: Precision) -> ProbeTruths:
        """Gives the truth of each trial of the probes, or why it is dropped. The policy's trials must have theirs."""
        truths = self.of_trials(case)
        assert isinstance(truths, Truths)
        key = _on_any_device(case), precision
        with self._locked():
            if key not in self._kept.of_probes:
                self._kept.of_probes[key] = self._compute_probes(case, probes, precision, truths.found[0])
            return self._kept.of_probes[key]

    def smaller(self, case: Case) -> Case | None:
        """Gives the case at sizes that are quick on a CPU, unless those save little or cannot be found."""
        with self._locked():
            if case not in self._kept.smaller:
                self._kept.smaller[case] = self._shrunk(case)
            return self._kept.smaller[case]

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
    """The truths of a session's cases. Those that nobody is using are kept up to `most_bytes`, the latest first."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._kept: dict[_Kept, Case] = {}  # from the least recently used
        self._pinned: set[Case] = set()

    def pin(self, case: Case) -> None:
        """Keeps a case's truths whatever their size."""
        self._pinned.add(_on_any_device(case))

    def has(self, case: Case) -> bool:
        """True if some of a case's truths are kept."""
        with self._lock:
            return _on_any_device(case) in self._kept.values()

    def _surplus(self) -> list[_Kept]:
        """Chooses the cases to remove: those that could never be kept, and then the least recently used."""
        counted = [kept for kept in self._kept if kept.keeping != "apart from the limit"]
        free = [kept for kept in counted if not kept.users and self._kept[kept] not in self._pinned]
        free.sort(key=lambda kept: kept.keeping != "no" and kept.bytes <= self._most_bytes)
        total = sum(kept.bytes for kept in counted if kept.keeping != "no" or not kept.users)
        surplus: list[_Kept] = []
        for kept in free:
            if kept.keeping != "no" and total <= self._most_bytes and len(self._kept) - len(surplus) <= MOST_KEPT:
                break
            surplus.append(kept)
            total -= kept.bytes
        return surplus

    def trim(self) -> None:
        """Removes the truths that nobody is using, and that are not wanted again or are over the limit."""
        with self._lock:
            surplus = self._surplus()
            for kept in surplus:
                del self._kept[kept]
        for kept in surplus:
            shutil.rmtree(kept.folder, ignore_errors=True)

    @contextmanager
    def of(self, pool: Pool, case: Case, precisions: Sequence[Precision], *, keep: Keeping) -> Iterator[CaseTruths]:
        """Gives a case's truths, with limits in those classes. Those that are missing are computed in that pool.

        They stay until `trim`, and past it as `keep` says.
        """
        key = _on_any_device(case)
        with self._lock:
            fitting = (kept for kept, own in self._kept.items() if own == key and {*precisions} <= {*kept.precisions})
            kept = next(fitting, None) or _Kept(precisions, Path(tempfile.mkdtemp(dir=self._folder)))
            self._kept[kept] = self._kept.pop(kept, key)
            kept.users += 1
            kept.keeping = keep
        try:
            yield CaseTruths(pool, kept)
        finally:
            with self._lock:
                kept.users -= 1
                if not kept.users:
                    kept.bytes = sum(file.stat().st_size for file in kept.folder.iterdir())
