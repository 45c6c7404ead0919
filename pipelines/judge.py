"""`Judge`: a check that stays open, and takes its candidates singly or in batches."""

import itertools
import os
import tempfile
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from fuselab.build import cache
from fuselab.formats.kernelbench import files
from fuselab.plan import experiment as experiments
from fuselab.plan.cases import CasePlan
from fuselab.plan.check import Batch, Check
from fuselab.report import views
from fuselab.report.feedback import feedback
from fuselab.run import provenance
from fuselab.run.problems import Problem, Problems
from fuselab.run.progress import Progress
from fuselab.run.session import OpenSession
from fuselab.spec import config
from fuselab.spec.errors import UsageError
from fuselab.spec.files import File
from fuselab.spec.overrides import from_keywords
from fuselab.spec.terms import BASELINE
from fuselab.store import results
from fuselab.store.folder import write_atomically
from fuselab.store.records import Row, Sweep
from fuselab.text import digest, printable
from fuselab.tracking.background import BackgroundLogger
from fuselab.variants import CandidateVariant

Code = str | os.PathLike[str]  # source text, or a reply with its code in a fence; or a file
MOST_PAIRS = 100_000  # in one batch


@dataclass(frozen=True)
class Result:
    """What became of one candidate. At several sizes it is of the first that fails, or else of the largest."""

    status: str
    cause_kind: str  # these two are empty if it is correct
    cause: str
    speedup: float | None  # over eager; None unless it is correct and was timed undisturbed
    fails_on: str  # the probes that it answers wrongly at any size, joined by +
    own_kernel: bool | None  # whether a correct one runs anything but PyTorch's operators; None if that is not known
    own_kernel_share: float | None  # the share of its time that is in such kernels
    feedback: str = field(repr=False)
    rows: list[dict[str, Any]] = field(repr=False)  # one for each size, keyed as results.csv


class _Attempt(NamedTuple):
    """A candidate for a problem."""

    problem: Problem
    candidate: CandidateVariant
    is_text: bool  # it was given as a text, and its file is ours


class Judge:
    """Judges and times candidates against references in KernelBench's format: the one that it is given, or any.

    Keywords are the overrides of `fuselab check`, with a dict for a group: `timing={"budget_s": 1}`. With a reference
    and `out=`, it keeps the rows in that folder, and writes the report when it is closed. With `tracking=` too, it then
    logs them to MLflow. Any number of threads may call it at once.
    """

    def __init__(self, reference: str | os.PathLike[str] | None = None, **overrides: Any) -> None:
        self._lock = threading.RLock()  # for closing, and for the folder
        self._held = ExitStack()
        self._finish = weakref.finalize(self, self._held.close)  # for one that is never closed
        try:
            self._open(reference, overrides)
        except BaseException:
            self._finish()
            raise

    def check(self, candidate: Code) -> Result:
        """Judges one candidate against its own reference. A str is source text or a reply, and a Path is a file."""
        self._require_open()
        if not self._own:
            raise UsageError("this Judge has no reference of its own; call check_many([(reference, attempt)])")
        if not (isinstance(candidate, str) or Path(candidate).is_file()):
            raise UsageError(f"{printable(os.fspath(candidate))} is not a file")
        return self._judge([self._attempt(self._own, candidate)])[0]

    def check_many(self, pairs: Iterable[tuple[Code, Code]]) -> list[Result]:
        """Judges each attempt against its reference, and returns the results in that order.

        A str is source text or a reply, and a Path is a file. A reference that cannot be used leaves its own attempts
        `unjudged`. Pairs that are the same are judged once.
        """
        self._require_open()
        given = _checked(pairs)
        references = list(dict.fromkeys(reference for reference, _ in given))
        with ThreadPoolExecutor(self._session.machine.cores) as threads:
            problems = dict(zip(references, threads.map(self._problem, references), strict=True))
        attempts = {(one, attempt): self._attempt(problems[one], attempt) for one, attempt in dict.fromkeys(given)}
        found = dict(zip(attempts, self._judge(list(attempts.values())), strict=True))
        return [found[pair] for pair in given]

    def close(self) -> None:
        """Ends the workers, and removes the truths and the builds of source texts."""
        self._workers.close()
        with self._lock:
            try:
                if self._finish.alive and self._keeps:
                    self._publish()
            finally:
                self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._finish.alive:
            raise UsageError("this Judge is closed")

    def _open(self, reference: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> None:
        overrides = from_keywords({"variants": BASELINE, "probes": "none", **keywords})
        request = Batch() if reference is None else Check.of_paths(os.fspath(reference), [])
        settings = config.load(overrides, list(keywords.get("sizes", ())) if reference is None else request.size_names)
        self._keeps = bool(settings.out)
        self._logs = any(text.startswith("tracking.") for text in overrides)
        if self._logs and not self._keeps:
            raise UsageError("MLflow's runs are a view of a folder, so tracking= needs out= too")
        if self._keeps and reference is None:
            raise UsageError("a folder holds the rows of one reference, so out= needs a Judge that is given one")
        self._held.enter_context(cache.in_use(settings.cache_gib))
        self._home = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="fuselab-judge-")))
        self._held.callback(_forget_builds, self._home)
        out = Path(settings.out or self._home / "out").absolute()
        self._experiment = experiments.with_config(request, settings.model_copy(update={"out": str(out)}), overrides)
        self._held.enter_context(self._experiment.folder.owned())
        self._workers = self._held.enter_context(ExitStack())
        self._session = self._workers.enter_context(OpenSession(self._experiment, keeps_traces=self._keeps))
        self._problems = Problems(self._session)
        self._manifest = provenance.manifest(self._experiment, self._session.machine, planned_rows=0)
        for gap in self._manifest.gaps if settings.confine else ():
            warnings.warn(gap, stacklevel=3)
        self._own = None if reference is None else self._start_on_its_own()

    def _start_on_its_own(self) -> Problem:
        """Computes the truths of its own reference, and times the baselines."""
        problem = Problem(self._experiment, self._session.plan(self._experiment))
        for planned in problem.cases:
            self._session.truths.pin(planned.case)
        missing = self._session.open_folder(problem.cases) if self._keeps else set()
        for row in self._measure(problem.cases):
            problem.note(row)
            if row.key in missing:
                self._experiment.folder.add(row)
        return problem

    def _read(self, code: Code, role: str, wanted: str) -> File:
        """Reads a file. A text is first saved under a name that follows from it, so that it is not built twice."""
        if not isinstance(code, str):
            return files.read_file(Path(code), wanted)
        home = self._experiment.folder.path if self._keeps and role == "attempt" else self._home
        path = home / f"{role}s" / f"{role}_{digest(code)[:12]}.py"
        if not path.exists():
            write_atomically(path, code.encode(errors="replace"))
        return files.read_file(path, wanted)

    def _problem(self, reference: Code) -> Problem:
        file = self._read(reference, "problem", "Model")
        if self._own and self._own.experiment.selection.workloads[0].file.checksum == file.checksum:
            return self._own
        if self._keeps:
            raise UsageError("with out=, a Judge takes only its own reference, since the folder holds the rows of one")
        return self._problems.of(file)

    def _attempt(self, problem: Problem, code: Code) -> _Attempt:
        file = self._read(code, "attempt", "ModelNew")
        if isinstance(code, str):
            return _Attempt(problem, problem.candidate(file.stem, file), is_text=True)
        # A loop may write each attempt to one path, and two folders may hold files of one name.
        name = f"{file.stem}_{digest(file.source.path, file.checksum, file.helpers)[:8]}"
        return _Attempt(problem, problem.candidate(name, file), is_text=False)

    def _measure(self, plans: Sequence[CasePlan]) -> list[Row]:
        rows: list[Row] = []
        try:
            self._session.measure(plans, Progress(), rows.append)
        except CancelledError:
            raise UsageError("this Judge was closed while it was judging") from None
        return rows

    def _judge(self, attempts: Sequence[_Attempt]) -> list[Result]:
        problems = {attempt.problem.name: attempt.problem for attempt in attempts}
        candidates: dict[str, dict[str, CandidateVariant]] = defaultdict(dict)  # by the problem's name, and their own
        for attempt in attempts:
            candidates[attempt.problem.name][attempt.candidate.name] = attempt.candidate
        plans = [
            one for name, own in candidates.items() for one in problems[name].plans(self._session, [*own.values()])
        ]

        by_variant: dict[tuple[str, str], list[Row]] = defaultdict(list)
        rows = self._measure(plans)
        for row in rows:
            problems[row.workload].note(row)
            by_variant[row.workload, row.variant].append(row)
        if self._keeps and attempts:
            self._keep([attempt.candidate for attempt in attempts], plans, rows)
        return [self._result(attempt, by_variant[attempt.problem.name, attempt.candidate.name]) for attempt in attempts]

    def _keep(self, candidates: Sequence[CandidateVariant], plans: Sequence[CasePlan], rows: Sequence[Row]) -> None:
        """Adds the candidates and their rows to the folder."""
        assert self._own
        whole = self._experiment
        paths = (*whole.selection.files, *(candidate.file.path for candidate in candidates))
        selection = replace(whole.selection, candidates=tuple(candidates), files=paths)
        with self._lock:
            self._session.open_folder([*self._own.cases, *plans], replace(whole, selection=selection))
            for row in rows:
                if row.family == "candidate":
                    whole.folder.add(row)

    def _result(self, attempt: _Attempt, rows: list[Row]) -> Result:
        """Sums up a candidate's rows. The file that a text was saved as is called candidate.py."""
        lines = results.rows_for_json(Sweep(manifest=self._manifest, rows=rows))
        # The first size that fails, or else the last, which is the largest.
        place = next((place for place, row in enumerate(rows) if row.verdict.status != "correct"), -1)
        row, line = rows[place], lines[place]
        saved_as = Path(attempt.candidate.file.source.path)

        def renamed(text: str) -> str:
            if not attempt.is_text:
                return text
            return text.replace(str(saved_as), saved_as.name).replace(saved_as.name, "candidate.py")

        return Result(
            status=row.verdict.status,
            cause_kind=row.verdict.kind,
            cause=renamed(row.verdict.cause),
            speedup=None if line["disturbed"] else line["speedup"],
            fails_on="+".join(results.failed_probes(rows)),
            own_kernel=row.own_kernel,
            own_kernel_share=row.own_kernel_share,
            feedback=renamed(feedback(row, attempt.problem.eager.get(row.shape))),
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


def _checked(pairs: Iterable[tuple[Code, Code]]) -> list[tuple[Code, Code]]:
    """Lists the pairs of a batch, and refuses anything else."""
    listed = list(itertools.islice(pairs, MOST_PAIRS + 1))
    if len(listed) > MOST_PAIRS:
        raise UsageError(f"a batch has at most {MOST_PAIRS:,} pairs")
    for place, pair in enumerate(listed):
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and all(isinstance(code, str | os.PathLike) for code in pair)):
            raise TypeError(f"pair {place} must be (reference, attempt), each a str of source text or a Path")
    return [(reference, attempt) for reference, attempt in listed]


def _forget_builds(home: Path) -> None:
    cache.forget_candidates(map(str, home.glob("attempts/*.py")))
