"""Tasks that look at the kernels of a call. A worker that has run the profiler must time nothing afterwards."""

from collections.abc import Sequence
from pathlib import Path

from fuselab.formats.kernelbench import own_kernel
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.profiling import trace as profiler
from fuselab.spec.cases import Case
from fuselab.store.records import Footprint
from fuselab.tasks.instances import setup_of, side_by_side
from fuselab.tasks.state import clean_state, phase
from fuselab.variants import CandidateVariant, Variant


def trace(case: Case, variants: Sequence[Variant], calls: Sequence[int], file: Path) -> dict[str, Footprint]:
    """Profiles that many calls of each variant. Returns their footprints, and writes the trace to `file`."""
    with clean_state(case, variants):
        recording = profiler.record(case, side_by_side(case, variants), calls)
    recording.save(file)
    return {
        variant.name: profiler.footprint(recording.events, variant, case.device.partition(":")[0])
        for variant in variants
    }


def runs_own_kernel(case: Case, variant: CandidateVariant, *, may_profile: bool) -> bool | None:
    """Finds out whether a candidate runs anything but PyTorch's operators. On a CPU a profiler could not tell."""
    with phase("trace", case, variant):
        instance = Candidate.of(case, variant).instance(setup_of(case), share=True)
        if may_profile and case.on_gpu:
            return profiler.launches_outside_aten(profiler.record(case, [instance], [1]).events)
        return own_kernel.from_calls(instance)
