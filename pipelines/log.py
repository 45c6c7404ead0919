"""records -> MLflow."""

import math
from argparse import Namespace
from contextlib import suppress

from fuselab.build import cache
from fuselab.report import views
from fuselab.spec import config
from fuselab.spec.errors import UsageError, without_password
from fuselab.store.folder import SweepFolder
from fuselab.tracking import runs


def main(arguments: Namespace) -> int:
    tracking, folder = config.load(arguments.overrides).tracking, SweepFolder(arguments.folder)
    sweep = folder.read()
    with cache.in_use(math.inf):
        logger = runs.Logger(tracking, sweep.manifest, folder.label)
        if (logged := logger.log_rows(sweep.rows)) != sweep.runs:
            with suppress(OSError, UsageError):  # it only gives the report its links, and the folder may be read-only
                folder.save(logged)
                if folder.report.exists():
                    views.write(folder, sweep.model_copy(update={"runs": logged}))
        files = logger.log_summary(folder, sweep)
    also = f"; {logger.updated} updated" * bool(logger.updated) + f"; uploaded {', '.join(files)}" * bool(files)
    print(f"MLflow: {logger.added} runs added to {without_password(tracking.uri)}{also}")
    return 0
