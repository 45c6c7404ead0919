"""Tasks that look at the kernels of a call. A process that has run the profiler must time nothing afterwards."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fuselab.measure.readings import OwnKernels
from fuselab.profiling import trace as profiler
from fuselab.runtime.sandbox import answers
from fuselab.spec.cases import Case
from fuselab.store.folder import write_atomically
from fuselab.store.records import Footprint
from fuselab.tasks import sandboxed
from fuselab.tasks.instances import side_by_side
from fuselab.tasks.proxy import garbled, in_sandbox
from fuselab.tasks.state import clean_state
from fuselab.text import printable
from fuselab.variants import CandidateVariant, Variant

answers.learn(OwnKernels, tuple[Footprint, bytes])


def trace(case: Case, variants: Sequence[Variant], calls: Sequence[int], file: Path | None) -> dict[str, Footprint]:
    """Profiles that many calls of each of fuselab's own variants. Returns their footprints, and writes the trace."""
    with clean_state(case, variants):
        recording = profiler.record(case, side_by_side(case, variants), calls)
    if file:
        write_atomically(file, recording.compressed)
    back_end = case.device.partition(":")[0]
    return {variant.name: profiler.footprint(recording.events, variant, back_end) for variant in variants}


def trace_candidate(
    case: Case, variant: CandidateVariant, calls: int, file: Path | None, *, is_very_slow: bool
) -> dict[str, Footprint]:
    """As `trace`, for a candidate."""
    with in_sandbox(case, variant) as candidate:
        task = partial(sandboxed.trace, case, variant, calls, is_very_slow=is_very_slow)
        footprint, compressed = candidate.ask(tuple[Footprint, bytes], task)
    if any(kernel.name != printable(kernel.name) or kernel.duration_ms < 0 for kernel in footprint.kernels):
        raise garbled()
    if file:
        write_atomically(file, compressed)
    return {variant.name: footprint}


def own_kernels(case: Case, variant: CandidateVariant, *, may_profile: bool, is_very_slow: bool) -> OwnKernels:
    """Finds out what a candidate runs beside PyTorch's operators."""
    with in_sandbox(case, variant, variant.name, "trace") as candidate:
        task = partial(sandboxed.own_kernels, case, variant, may_profile=may_profile, is_very_slow=is_very_slow)
        found = candidate.ask(OwnKernels, task)
    if not 0 <= (found.share or 0) <= 1:
        raise garbled()
    return found
