"""The task that gives KernelBench's verdict on a candidate. Its worker runs nothing else."""

from fuselab.judge.kernelbench import candidate_passes
from fuselab.spec.workloads import Case
from fuselab.tasks.state import phase
from fuselab.variants import CandidateVariant


def passes(case: Case, variant: CandidateVariant) -> bool:
    with phase("kernelbench", case, variant):
        return candidate_passes(case, variant)
