"""Runs a sweep, a check or a bench, here or as jobs. Then logs it, writes its views and prints a summary."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO, Any

import pandas as pd

from fuselab.analysis import bench, overview
from fuselab.backends import cache
from fuselab.report import terminal
from fuselab.spec.errors import INTERRUPTED
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Sweep
from fuselab.sweep import multirun
from fuselab.sweep.experiment import Experiment, measure
from fuselab.tracking.background import BackgroundLogger


def write_views(folder: SweepFolder, sweep: Sweep) -> pd.DataFrame:
    """Returns the table of results.csv."""
    from fuselab.report import bench, page  # seconds of imports, which a refusal should not wait for

    table = results.table(sweep)
    (bench if sweep.manifest.bench else page).write(folder, sweep, table)
    return table


def _as_json(folder: SweepFolder, sweep: Sweep, table: pd.DataFrame) -> dict[str, Any]:
    found = {"folder": str(folder.path), "report": str(folder.report), "rows": results.for_json(table)}
    if not sweep.manifest.bench:
        return found
    scores = results.for_json(bench.scored(table, sweep.manifest).scores)
    return found | {"scores": scores, "left_out": sweep.manifest.bench.without_a_row}


def _summarise(experiment: Experiment, sweep: Sweep, table: pd.DataFrame, failed_jobs: Sequence[str]) -> bool:
    """Prints what was found, and returns whether any of it is a finding."""
    if not experiment.has_candidates:
        findings = [*failed_jobs, *overview.findings(table, sweep.manifest)]
        if len(table) and (table.status == "skipped").all():
            findings.append(f"Nothing ran. {table.cause.iloc[0]}")
        print(terminal.of_variants(table, findings))
        return bool(findings)
    print(terminal.of_bench(table, sweep.manifest) if experiment.bench else terminal.of_candidates(table, sweep.rows))
    print("".join(f"FINDING: {text}\n" for text in failed_jobs), end="")
    # Candidates that an earlier command put into the folder do not decide this one's status.
    given = [variant.name for variant in experiment.selection.variants if variant.family == "candidate"]
    return bool(failed_jobs) or bool((table[table.variant.isin(given or ["eager"])].status != "correct").any())


def write(
    experiment: Experiment,
    logger: BackgroundLogger,
    interrupted: bool,
    failed_jobs: Sequence[str] = (),
    json_to: IO[str] | None = None,
) -> int:
    """Returns the exit status."""
    folder = experiment.folder
    if not folder.manifest.exists():  # it was interrupted before it began
        return INTERRUPTED
    sweep = folder.read()
    if interrupted:
        logger.give_up(f"interrupted with {len(sweep.rows)} of {sweep.manifest.planned_rows} rows finished")
    sweep = logger.catch_up(sweep)  # before the report, which links to the runs
    table = write_views(folder, sweep)
    logger.log_summary(sweep)
    has_findings = _summarise(experiment, sweep, table, failed_jobs)
    unfinished = len(sweep.rows) < sweep.manifest.planned_rows or any(row.verdict.machine_fault for row in sweep.rows)
    print(terminal.where_to_look(folder, experiment.overrides, logger.failure, unfinished))
    if json_to:
        print(json.dumps(_as_json(folder, sweep, table)), file=json_to)
    return INTERRUPTED if interrupted else 1 if has_findings else 0


def run(experiment: Experiment, json_to: IO[str] | None = None, jobs: multirun.Multirun | None = None) -> int:
    config, folder, failed_jobs = experiment.config, experiment.folder, []
    kind, settings = multirun.launcher_of(jobs.launcher) if jobs else (None, {})
    with (
        cache.in_use(config.cache_gib),
        ExitStack() as owner,
        BackgroundLogger(config.tracking, folder) as logger,
    ):
        try:
            if jobs and kind:
                from fuselab.sweep import cluster  # an offline host need not have submitit

                owner.enter_context(folder.owned())
                failed_jobs = cluster.run(experiment, jobs, kind, settings)
            else:  # Hydra's basic launcher runs its jobs one after another, which is one sweep
                measure(experiment, owner, logger.add)
        except KeyboardInterrupt:
            return write(experiment, logger, True, json_to=json_to)
        return write(experiment, logger, False, failed_jobs, json_to)


def launch(
    define: Callable[[list[str]], Experiment],
    overrides: list[str],
    as_jobs: bool,
    splittable: Sequence[str],
    json_to: IO[str] | None = None,
) -> int:
    """`splittable` are the keys in which jobs may differ."""
    if not (as_jobs or any(text.startswith("hydra/launcher") for text in overrides)):
        return run(define(overrides), json_to)
    jobs = multirun.split(overrides, splittable)
    return run(define(jobs.whole), json_to, jobs)
