"""config -> plan -> build -> workers -> records -> MLflow, report."""

from argparse import Namespace
from contextlib import closing, suppress
from datetime import datetime

from fuselab import config, console, plan, report, results
from fuselab.analysis import overview
from fuselab.cli import INTERRUPTED
from fuselab.errors import UsageError
from fuselab.prepare import find_machine, prepare
from fuselab.records import Manifest, SweepFolder
from fuselab.runner import Runner
from fuselab.tracking.runs import Follower, Logger
from fuselab.workers.pool import Pool
from fuselab.workers.process import Limits


def _measure(
    pool: Pool, settings: config.Config, cells: list[plan.Cell], manifest: Manifest, folder: SweepFolder, logger: Logger
) -> None:
    with console.progress_bar(manifest.planned_rows) as bar, Follower(logger) as follower:
        unbuilt, evidence = prepare(pool, cells, manifest.machine, settings.trace, bar.set_description_str)
        folder.save(evidence)
        runner = Runner(pool, settings, manifest.machine, folder, bar.set_description_str)
        for cell in cells:
            finished = []
            with closing(runner.run(cell, unbuilt)) as rows:
                for row in rows:
                    folder.add(row)
                    finished.append(row)
                    bar.update()
            follower.add(finished)


def main(arguments: Namespace) -> int:
    settings = config.load(arguments.overrides)
    selection = plan.select(settings)
    folder = SweepFolder(settings.out or f"sweeps/{datetime.now():%Y-%m-%d_%H-%M-%S}")
    folder.require_unused()

    with Pool(Limits(settings.timeout_s, settings.build_timeout_s)) as pool:
        machine = find_machine(pool, settings.device)
        cells = plan.cells(settings, selection, machine)
        manifest = plan.manifest(settings, arguments.overrides, selection, machine, cells)
        folder.save(manifest)
        logger = Logger(settings.tracking, manifest)
        print(f"Sweeping on {machine.name} ({machine.device}) into {folder.path}", flush=True)
        interrupted = True
        with suppress(KeyboardInterrupt):
            _measure(pool, settings, cells, manifest, folder, logger)
            interrupted = False

    trouble = f"interrupted before all {manifest.planned_rows} rows were finished" if interrupted else None
    try:
        if not trouble:
            folder.save(logger.log_rows(folder.read().rows))  # before the report, which links to the runs
    except UsageError as error:
        trouble = str(error)
    sweep = folder.read()
    report.write(folder, sweep)
    try:
        if not trouble:
            logger.log_summary(folder, sweep)
    except UsageError as error:
        trouble = str(error)

    table = results.table(sweep)
    surprises = overview.surprises(table, manifest)
    print(console.summary(table, surprises))
    print(console.where_to_look(folder, arguments.overrides, trouble))
    return INTERRUPTED if interrupted else 1 if surprises else 0
