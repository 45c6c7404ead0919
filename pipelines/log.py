"""`fuselab log`: brings an MLflow store up to date with a folder."""

import math
from argparse import Namespace
from contextlib import suppress

from fuselab.build import cache
from fuselab.report import views
from fuselab.spec import config
from fuselab.spec.errors import UsageError, without_password
from fuselab.store.folder import SweepFolder
from fuselab.store.records import MlflowRuns, Sweep
from fuselab.tracking import runs


def _link_report(folder: SweepFolder, sweep: Sweep, logged: MlflowRuns) -> None:
    """Gives the report its links to the MLflow runs. It is no error if the folder is read-only."""
    with suppress(OSError, UsageError):
        folder.save(logged)
        if folder.report.exists():
            views.write(folder, sweep.model_copy(update={"mlflow_runs": logged}))


def main(arguments: Namespace) -> int:
    tracking = config.load(arguments.overrides).tracking
    folder = SweepFolder(arguments.folder)
    sweep = folder.read()
    with cache.in_use(math.inf):  # the logger's lock lies in the cache
        logger = runs.Logger(tracking, sweep.manifest, folder.label)
        logged = logger.log_rows(sweep.rows)
        if logged != sweep.mlflow_runs:
            _link_report(folder, sweep, logged)
        uploaded = logger.log_summary(folder, sweep)

    said = [f"MLflow: {logger.added} runs added to {without_password(tracking.uri)}"]
    if logger.updated:
        said.append(f"{logger.updated} updated")
    if logger.relabelled:
        said.append(f"{logger.relabelled} now have the label {folder.label}")
    if uploaded:
        said.append(f"uploaded {', '.join(uploaded)}")
    print("; ".join(said))
    return 0
