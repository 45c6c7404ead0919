"""The program that runs under Nsight Compute: one call of each row's variant, inside the NVTX range `profile`."""

import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from fuselab.build import extensions
from fuselab.profiling.ranges import within
from fuselab.spec.cases import Case
from fuselab.store.records import Machine
from fuselab.tasks.instances import side_by_side
from fuselab.tasks.machine import describe
from fuselab.tasks.state import clean_state, set_up
from fuselab.variants import Variant


def main(machine: Machine, calls: Sequence[tuple[Case, Variant]], scratch: Path) -> None:
    """Calls each variant once to warm it up, and once for the profiler. It exits on another device.

    A candidate is built anew in `scratch`, since nothing that is not confined may use its sandbox's folder.
    """
    extensions.settle_in(scratch)
    set_up()
    here = describe(machine.device).name
    if here != machine.name:
        sys.exit(f"the sweep ran on {machine.name}, and this is {here}.")
    for case, variant in calls:
        with clean_state(case, [variant]), within(case.workload.name, case.shape, variant.name):
            (instance,) = side_by_side(case, [variant])
            instance()
            with within("profile"):
                instance()


if __name__ == "__main__":
    main(*pickle.loads(Path(sys.argv[1]).read_bytes()))
