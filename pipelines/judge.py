"""`Judge`: a check that stays open, and takes its candidates one at a time."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fuselab.build import cache
from fuselab.formats.kernelbench import files, workloads
from fuselab.plan import experiment as experiments
from fuselab.plan.cases import CasePlan
from fuselab.plan.check import Check
from fuselab.plan.experiment import Experiment
from fuselab.report import views
from fuselab.report.feedback import feedback
from fuselab.run import provenance
from fuselab.run.progress import Progress
from fuselab.run.session import Session
from fuselab.spec import config
from fuselab.spec.errors import UsageError
from fuselab.spec.files import File
from fuselab.spec.overrides import from_keywords
from fuselab.spec.terms import BASELINE
from fuselab.store import results
from fuselab.store.records import Row, Sweep
from fuselab.text import digest, printable
from fuselab.tracking.background import BackgroundLogger

TRIM_EVERY = 100  # candidates; trimming the cache reads all its folders


@dataclass(frozen=True)
class Result:
    """What became of one candidate. At several sizes it is of the first that fails, or else of the largest."""

    status: str
    cause_kind: str  # these two are empty if it is correct
    cause: str
    speedup: float | None  # over eager; None unless it is correct and was timed undisturbed
    fails_on: str  # the probes that it answers wrongly at any size, joined by +
    feedback: str = field(repr=False)
    rows: list[dict[str, Any]] = field(repr=False)  # one for each size, keyed as results.csv


class Judge:
    """Judges and times candidates against one reference, a file in KernelBench's format.

    Keywords are the overrides of `fuselab check`, with a dict for a group: `timing={"budget_s": 1}`. With `out=` it
    keeps the rows in that folder, and writes the report when it is closed. With `tracking=` too, it then logs them to
    MLflow. Calls from several threads take turns.
    """

    def __init__(self, reference: str | os.PathLike[str], **overrides: Any) -> None:
        self._lock = threading.RLock()
        self._count = 0
        self._closed = False
        self._held = ExitStack()  # until it is closed
        self._workers = ExitStack()  # until then, or until a call is interrupted
        self._session: Session | None = None
        self._finish = weakref.finalize(self, self._held.close)  # for one that is never closed
        try:
            self._open(os.fspath(reference), from_keywords({"variants": BASELINE, "probes": "none"} | overrides))
        except BaseException:
            self._finish()
            raise

    def check(self, candidate: str | os.PathLike[str]) -> Result:
        """Judges one candidate. A str is source text, or a reply with its code in a fence. A Path is a file."""
        with self._lock:
            if self._closed:
                raise UsageError("this Judge is closed")
            name, file = self._from_text(candidate) if isinstance(candidate, str) else _from_path(Path(candidate))
            try:
                rows = self._measure_candidate(self._session or self._start(), name, file)
            except BaseException:  # such as an interrupt in a notebook; the next call starts new workers
                self._session = None
                self._workers.close()
                raise
            self._count += 1
            if self._count % TRIM_EVERY == 0:
                cache.trim(self._experiment.config.cache_gib)
            return self._result(rows, Path(file.source.path) if isinstance(candidate, str) else None)

    def close(self) -> None:
        """Ends the workers, and removes the truths and the builds of source texts."""
        with self._lock:
            was_open, self._closed = not self._closed, True
            try:
                self._workers.close()
                if was_open and self._keeps:
                    self._publish()
            finally:
                self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, reference: str, overrides: list[str]) -> None:
        request = Check.of_paths(reference, [])
        settings = config.load(overrides, request.size_names)
        self._keeps = bool(settings.out)
        self._logs = any(text.startswith("tracking.") for text in overrides)
        if self._logs and not self._keeps:
            raise UsageError("MLflow's runs are a view of a folder, so tracking= needs out= too")
        self._held.enter_context(cache.in_use(settings.cache_gib))
        self._home = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="fuselab-judge-")))
        self._held.callback(_forget_builds, self._home)
        out = Path(settings.out or self._home / "out").absolute()
        self._experiment = experiments.with_config(request, settings.model_copy(update={"out": str(out)}), overrides)
        self._held.enter_context(self._experiment.folder.owned())
        self._held.push(self._workers)
        self._start()

    def _start(self) -> Session:
        """Starts the workers, computes the truths and times the baselines."""
        session = self._workers.enter_context(Session(self._experiment, keeps_truths=True))
        self._cases = session.planner().cases()
        self._manifest = provenance.manifest(self._experiment, session.machine, planned_rows=0)
        rows = self._measure(session, self._experiment, self._cases)
        self._eager = {row.shape: row for row in rows if row.variant == BASELINE}
        self._session = session
        return session

    def _measure(self, session: Session, experiment: Experiment, cases: Sequence[CasePlan]) -> list[Row]:
        """Measures the cases. With `out=`, it saves a candidate's rows, and those of the baselines that are missing."""
        missing = session.open_folder([*self._cases, *cases], experiment) if self._keeps else set()
        rows: list[Row] = []
        session.measure(cases, Progress(), rows.append)
        if not self._keeps:
            shutil.rmtree(experiment.folder.traces, ignore_errors=True)
            return rows
        for row in rows:
            if row.key in missing or row.family == "candidate":
                experiment.folder.add(row)
        return rows

    def _measure_candidate(self, session: Session, name: str, file: File) -> list[Row]:
        whole = self._experiment
        candidate = workloads.candidate_of(whole.config, name, file, whole.selection.workloads[0].name)
        selection = replace(whole.selection, candidates=(candidate,), files=(*whole.selection.files, file.path))
        experiment = replace(whole, selection=selection)
        planner = session.planner(experiment)
        cases = [replace(planner.plan_case(one.case, [candidate]), baseline=one.baseline) for one in self._cases]
        return self._measure(session, experiment, cases)

    def _from_text(self, text: str) -> tuple[str, File]:
        """Saves a text under a name that follows from it, so that the same text is not built twice."""
        home = self._experiment.folder.path if self._keeps else self._home
        path = home / "attempts" / f"attempt_{digest(text)[:12]}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(errors="replace"))
        return path.stem, files.read_file(path, "ModelNew")

    def _result(self, rows: list[Row], saved_as: Path | None) -> Result:
        """Sums up a candidate's rows. The file that its text was `saved_as` is called candidate.py."""
        lines = results.for_json(results.table(Sweep(manifest=self._manifest, rows=rows)))
        # The first size that fails, or else the last, which is the largest.
        place = next((place for place, row in enumerate(rows) if row.verdict.status != "correct"), -1)
        row, line = rows[place], lines[place]

        def renamed(text: str) -> str:
            if not saved_as:
                return text
            return text.replace(str(saved_as), saved_as.name).replace(saved_as.name, "candidate.py")

        return Result(
            status=row.verdict.status,
            cause_kind=row.verdict.kind,
            cause=renamed(row.verdict.cause),
            speedup=None if line["disturbed"] else line["speedup"],
            fails_on="+".join(results.failed_probes(rows)),
            feedback=renamed(feedback(row, self._eager.get(row.shape))),
            rows=lines,
        )

    def _publish(self) -> None:
        """Writes the folder's views, and logs it if that was asked for."""
        folder = self._experiment.folder
        sweep = folder.read()
        if not self._logs:
            views.write(folder, sweep)
            return
        with BackgroundLogger(self._experiment.config.tracking, folder) as logger:
            views.write(folder, logger.catch_up(sweep))
            logger.log_summary(sweep)
        if logger.failure:
            raise UsageError(f"{logger.failure}. No row is lost; `fuselab log {folder.path}` logs them")


def _from_path(path: Path) -> tuple[str, File]:
    """Reads a file, and names it by its content too, since a loop may write each attempt to one path."""
    if not path.is_file():
        raise UsageError(f"{printable(str(path))} is not a file")
    file = files.read_file(path, "ModelNew")
    return f"{file.stem}_{digest(file.checksum, file.helpers)[:6]}", file


def _forget_builds(home: Path) -> None:
    cache.forget_candidates(map(str, home.glob("attempts/*.py")))
