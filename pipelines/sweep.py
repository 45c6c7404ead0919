"""config -> plan -> build -> workers -> records -> report, MLflow."""

import shlex
import sys
from argparse import Namespace
from contextlib import closing
from datetime import datetime

from fuselab import analysis, config, console, plan, report, results
from fuselab.cli import INTERRUPTED
from fuselab.errors import UsageError
from fuselab.prepare import prepare
from fuselab.records import SweepFolder
from fuselab.runner import Runner
from fuselab.tracking import runs, store
from fuselab.workers.pool import Pool
from fuselab.workers.process import Limits


def main(arguments: Namespace) -> int:
    settings = config.load(arguments.overrides)
    selection = plan.select(settings)
    folder = SweepFolder(settings.out or f"sweeps/{datetime.now():%Y-%m-%d_%H-%M-%S}")
    folder.require_unused()

    interrupted = False
    with Pool(Limits(settings.timeout_s, settings.build_timeout_s)) as pool:
        machine = pool.call("machine", "describe_machine", settings.device)
        cells = plan.cells(settings, selection, machine)
        manifest = plan.manifest(settings, arguments.overrides, selection, machine, cells)
        folder.save(manifest)
        print(f"Sweeping on {machine.name} ({machine.device}) into {folder.path}", flush=True)
        with console.progress_bar(manifest.planned_rows) as bar:
            try:
                unbuilt, evidence = prepare(pool, cells, machine, settings.trace, bar.set_description_str)
                folder.save(evidence)
                with closing(
                    Runner(pool, settings, machine, folder, bar.set_description_str).run(cells, unbuilt)
                ) as rows:
                    for row in rows:
                        folder.add(row)
                        bar.update()
            except KeyboardInterrupt:
                interrupted = True

    sweep = folder.read()
    report.write(folder, sweep)
    table = results.table(sweep)
    surprises = analysis.surprises(table, manifest)
    print(f"{console.summary(table, surprises)}\n\nReport: {folder.report}", flush=True)

    store_overrides = [store.without_password(text) for text in arguments.overrides if text.startswith("tracking.")]
    catch_up = shlex.join(["fuselab", "log", str(folder.path), *store_overrides])
    if interrupted:
        print(
            f"Interrupted after {len(table)} of {manifest.planned_rows} rows, which are kept. To log them: {catch_up}"
        )
        return INTERRUPTED
    try:
        count = runs.log_sweep(folder, sweep, settings.tracking)
        how = f"make ui ARGS={shlex.quote(shlex.join(store_overrides))}" if store_overrides else "make ui"
        print(
            f"MLflow: {count} runs logged. Open it with `{how}` or `{shlex.join(['fuselab', 'ui', *store_overrides])}`"
        )
    except UsageError as error:
        print(f"fuselab: {error}\nNo result is lost. To log them later: {catch_up}", file=sys.stderr)
    return 1 if surprises else 0
