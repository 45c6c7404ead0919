"""`fuselab repeat`: measures again what a folder records, into a new one."""

from argparse import Namespace
from collections.abc import Callable

from fuselab.pipelines import bench, check, stages, sweep
from fuselab.plan import experiment
from fuselab.run import provenance
from fuselab.spec.terms import Command
from fuselab.store.folder import SweepFolder

PIPELINES: dict[Command, Callable[[stages.Launch], int]] = {"sweep": sweep.run, "check": check.run, "bench": bench.run}


def main(arguments: Namespace) -> int:
    old = SweepFolder(arguments.folder).read_manifest()
    again = experiment.recorded(old, arguments.overrides)
    status = PIPELINES[old.command](stages.Launch(again))
    for difference in provenance.differences(old, again.folder.read_manifest()):
        print(f"Not as in {arguments.folder}: {difference}")
    return status
