"""The tasks as the main process sees them: functions to pass to `Pool.call`, which import torch only in a worker."""

from functools import partial
from typing import TYPE_CHECKING

from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Limits
from fuselab.runtime.sandbox import Terms
from fuselab.runtime.sandbox.process import Occupant
from fuselab.spec.cases import Case
from fuselab.spec.lazy import LazyModule
from fuselab.variants import CandidateVariant

__all__ = [
    "building",
    "judging",
    "machine",
    "new_pool",
    "occupant",
    "outlining",
    "probing",
    "sandboxed",
    "sanitizing",
    "sizes",
    "timing",
    "tracing",
]

if TYPE_CHECKING:
    from fuselab.formats.kernelbench import sizes
    from fuselab.tasks import (
        building,
        entering,
        judging,
        machine,
        outlining,
        probing,
        sandboxed,
        sanitizing,
        state,
        timing,
        tracing,
    )
else:
    sizes = LazyModule("fuselab.formats.kernelbench.sizes")
    building = LazyModule("fuselab.tasks.building")
    entering = LazyModule("fuselab.tasks.entering")
    sandboxed = LazyModule("fuselab.tasks.sandboxed")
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
    "fuselab.runtime.sandbox.landlock",
    "fuselab.runtime.sandbox.seccomp",
    "numpy.random",
    "setuptools.command.build_ext",
]


def new_pool(limits: Limits, terms: Terms | None = None) -> Pool:
    """Makes a pool whose workers have imported the tasks, and start from their clean state."""
    return Pool(limits, state.set_up, PRELOADED, terms)


def occupant(case: Case, variant: CandidateVariant, *, starts_a_tool: bool = False) -> Occupant:
    """Describes a candidate for `Pool.call_in_sandbox`."""
    return Occupant(variant.file, partial(entering.enter, case, variant, starts_a_tool=starts_a_tool))
