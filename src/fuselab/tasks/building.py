"""Tasks that run a compiler ahead of time, so that nothing is built during a timing."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from fuselab.build import extensions, libraries
from fuselab.formats.kernelbench.loading import subject_of
from fuselab.judge.policy import TIMED
from fuselab.judge.trials import trials_for
from fuselab.profiling import ptxas
from fuselab.profiling.trace import profiler_for
from fuselab.runtime import heartbeat
from fuselab.spec.cases import Case
from fuselab.store.records import Resources
from fuselab.tasks.instances import side_by_side
from fuselab.tasks.state import clean_state, phase
from fuselab.variants import Variant


def build_library(library: str, device: str) -> None:
    """Builds one of the kernel libraries for that device."""
    with heartbeat.building(library):
        libraries.operators(library, torch.device(device))


def compiler_report(library: str, capability: int) -> dict[str, Resources]:
    """Returns what ptxas says of each of a library's kernels."""
    return ptxas.of_library(library, capability)


def precompile(case: Case, variant: Variant) -> None:
    """Fills the compiler's cache on disk, for the workers that will judge and time one of fuselab's own variants."""
    in_eval_mode = [trial for trial in trials_for(subject_of(case), case.policy) if trial.eval_mode]
    with phase("compile", case, variant):
        for trial in (TIMED, *in_eval_mode[:1]):  # each mode is another program
            (instance,) = side_by_side(case, [variant], trial)
            instance()


def build_dispatcher() -> None:
    """Builds the part of fuselab.nn that chooses a kernel."""
    with heartbeat.building("dispatcher"):
        libraries.dispatcher()


def precompile_header(headers: Path, *, optimised: bool) -> None:
    """Precompiles torch's header into that folder, for candidates' extensions."""
    with heartbeat.building("header"):
        extensions.precompile_header(headers, optimised=optimised)


def warm_up(case: Case, variants: Sequence[Variant], *, with_profiler: bool = False) -> None:
    """Calls the variants once. A process's first use of the compiler or the profiler takes far longer than the next."""
    with clean_state(case, variants), profiler_for(case) if with_profiler else nullcontext():
        for instance in side_by_side(case, variants):
            instance()


def autotune_dry_run(case: Case, variant: Variant, folder: Path) -> None:
    """Autotunes on a busy device and discards the choices. Triton's cache keeps the compiled kernels, the slow part."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    warm_up(case, [variant])
