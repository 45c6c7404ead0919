"""The stages that `sweep`, `check` and `bench` share: define, measure, publish, and conclude."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import pandas as pd

from fuselab.build import cache
from fuselab.cluster import multirun
from fuselab.plan import experiment as experiments
from fuselab.plan.experiment import Experiment
from fuselab.plan.request import Request
from fuselab.report import terminal, views
from fuselab.run import filling
from fuselab.spec.errors import INTERRUPTED
from fuselab.spec.terms import BASELINE
from fuselab.store import results
from fuselab.store.records import Sweep
from fuselab.tracking.background import BackgroundLogger


class Launch(NamedTuple):
    """An experiment, with its jobs if it does not run in this process."""

    experiment: Experiment
    jobs: multirun.Jobs | None = None


def define(request: Request, overrides: Sequence[str], *, as_jobs: bool) -> Launch:
    """Turns a request and its overrides into an experiment. It refuses bad usage before anything is written."""
    if not (as_jobs or multirun.names_a_launcher(overrides)):
        return Launch(experiments.define(request, overrides))
    split = multirun.split(overrides, request.splittable)
    experiment = experiments.define(request, split.whole)
    return Launch(experiment, multirun.jobs_of(experiment, split))


@dataclass
class Measured:
    """An experiment whose measuring is over, and whose folder is still locked."""

    experiment: Experiment
    logger: BackgroundLogger
    interrupted: bool = False
    failed_jobs: Sequence[str] = field(default_factory=list)  # a sentence for each


@contextmanager
def measure(launch: Launch) -> Iterator[Measured]:
    """Plans, builds, judges and times the missing rows, here or in jobs, and logs each case's rows as they come."""
    experiment, jobs = launch
    with ExitStack() as held:
        held.enter_context(cache.in_use(experiment.config.cache_gib))
        lock = held.enter_context(ExitStack())
        logger = held.enter_context(BackgroundLogger(experiment.config.tracking, experiment.folder))
        measured = Measured(experiment, logger)
        try:
            if jobs:
                from fuselab.cluster import launching  # an offline host need not have submitit

                lock.enter_context(experiment.folder.owned())
                measured.failed_jobs = launching.run(experiment, jobs)
            else:
                filling.fill(experiment, lock, logger.add)
        except KeyboardInterrupt:
            if not experiment.folder.manifest.exists():  # there is nothing to report
                raise
            measured.interrupted = True
        yield measured


class Published(NamedTuple):
    """A folder's records, and their flat table."""

    sweep: Sweep
    table: pd.DataFrame


def publish(measured: Measured) -> Published:
    """Brings MLflow up to date, and writes the CSV and the report."""
    folder, logger = measured.experiment.folder, measured.logger
    sweep = folder.read()
    if measured.interrupted:
        logger.give_up(f"interrupted with {len(sweep.rows)} of {sweep.manifest.planned_rows} rows finished")
    sweep = logger.catch_up(sweep)  # before the report, which links to the MLflow runs
    table = views.write(folder, sweep)
    logger.log_summary(sweep)
    return Published(sweep, table)


def report_candidates(measured: Measured, published: Published) -> bool:
    """Prints the jobs that failed. Returns True if any did, or if a candidate of this command is not correct."""
    for text in measured.failed_jobs:
        print(f"FINDING: {text}")
    # Candidates that an earlier command put into the folder do not decide this one's status.
    names = [candidate.name for candidate in measured.experiment.selection.candidates] or [BASELINE]
    own = published.table[published.table.variant.isin(names)]
    return bool(measured.failed_jobs) or bool((own.status != "correct").any())


def print_json(
    stream: IO[str], measured: Measured, published: Published, more: Mapping[str, Any] | None = None
) -> None:
    """Prints the folder's rows as one JSON object, with `more` keys."""
    folder = measured.experiment.folder
    answer = {"folder": str(folder.path), "report": str(folder.report), "rows": results.rows_for_json(published.sweep)}
    print(json.dumps({**answer, **(more or {})}), file=stream)


def conclude(measured: Measured, published: Published, *, has_findings: bool) -> int:
    """Prints where to look, and returns the exit status."""
    experiment, sweep = measured.experiment, published.sweep
    unfinished = len(sweep.rows) < sweep.manifest.planned_rows or any(row.verdict.machine_fault for row in sweep.rows)
    print(
        terminal.where_to_look(experiment.folder, experiment.overrides, measured.logger.failure, unfinished=unfinished)
    )
    if measured.interrupted:
        return INTERRUPTED
    return 1 if has_findings else 0
