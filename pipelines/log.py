"""records -> MLflow."""

from argparse import Namespace

from fuselab import config
from fuselab.records import SweepFolder
from fuselab.tracking import runs, store


def main(arguments: Namespace) -> int:
    tracking, folder = config.load(arguments.overrides).tracking, SweepFolder(arguments.folder)
    count = runs.log_sweep(folder, folder.read(), tracking)
    print(f"MLflow: {count} runs added to {store.without_password(tracking.uri)}")
    return 0
