"""The `fuselab` command."""

import argparse
import contextlib
import importlib
import signal
import sys
from collections.abc import Sequence

import psutil

from fuselab.errors import UsageError

INTERRUPTED = 130
COMMANDS = {  # name: (what it does, whether it takes a sweep folder, whether it takes overrides)
    "sweep": ("build, judge and time every variant; log to MLflow; write the report", False, True),
    "report": ("rebuild results.csv and report.html from a sweep folder", True, False),
    "profile": ("add Nsight Compute's counters to a sweep folder made on this GPU", True, True),
    "log": ("log a sweep folder to MLflow; a second time adds nothing", True, True),
    "ui": ("serve MLflow on loopback and print a link to the runs", False, True),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fuselab", description="Which kernels are right, which are fast, and why.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (purpose, takes_folder, takes_overrides) in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if takes_folder:
            command.add_argument("folder", metavar="DIR", help="a sweep folder")
        if takes_overrides:
            example = "such as experiment=smoke, 'variants=[eager,tuned]', batch=[16,128] or tracking.uri=..."
            command.add_argument("overrides", nargs="*", metavar="OVERRIDE", help=f"key=value, {example}")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0 as expected, 1 a finding, 2 bad usage, 130 interrupted."""
    arguments = _parser().parse_args(argv)
    try:
        return importlib.import_module(f"fuselab.pipelines.{arguments.command}").main(arguments)
    except (UsageError, OSError) as error:
        print(f"fuselab: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = main()
    # multiprocessing's own helpers would otherwise outlive the command by a moment.
    for helper in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            helper.kill()
    sys.exit(status)
