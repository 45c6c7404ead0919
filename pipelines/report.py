"""`fuselab report`: rebuilds a folder's views from its records."""

from argparse import Namespace

from fuselab.report import views
from fuselab.store.folder import SweepFolder


def main(arguments: Namespace) -> int:
    folder = SweepFolder(arguments.folder)
    views.write(folder, folder.read())
    print(f"Report: {folder.report}")
    return 0
