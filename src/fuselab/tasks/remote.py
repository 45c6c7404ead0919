"""The tasks as the main process sees them: functions to pass to `Pool.call`, which import torch only in a worker."""

from typing import TYPE_CHECKING

from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Limits
from fuselab.spec.lazy import LazyModule

__all__ = [
    "building",
    "judging",
    "machine",
    "new_pool",
    "outlining",
    "probing",
    "sanitizing",
    "sizes",
    "timing",
    "tracing",
]

if TYPE_CHECKING:
    from fuselab.formats.kernelbench import sizes
    from fuselab.tasks import building, judging, machine, outlining, probing, sanitizing, state, timing, tracing
else:
    sizes = LazyModule("fuselab.formats.kernelbench.sizes")
    building = LazyModule("fuselab.tasks.building")
    judging = LazyModule("fuselab.tasks.judging")
    machine = LazyModule("fuselab.tasks.machine")
    outlining = LazyModule("fuselab.tasks.outlining")
    probing = LazyModule("fuselab.tasks.probing")
    sanitizing = LazyModule("fuselab.tasks.sanitizing")
    state = LazyModule("fuselab.tasks.state")
    timing = LazyModule("fuselab.tasks.timing")
    tracing = LazyModule("fuselab.tasks.tracing")

# What the fork server imports, so that no worker has to. The last is most of the import of torch's extension builder.
PRELOADED = [
    *(module.name for module in list(globals().values()) if isinstance(module, LazyModule)),
    "setuptools.command.build_ext",
]


def new_pool(limits: Limits) -> Pool:
    """Makes a pool whose workers have imported the tasks, and start from their clean state."""
    return Pool(limits, state.set_up, PRELOADED)
