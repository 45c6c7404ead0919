"""Tells a candidate that fails for want of a GPU from one that is at fault."""

import re
from collections.abc import Sequence

from fuselab.spec.files import Source
from fuselab.verdicts import endings, fold
from fuselab.verdicts.findings import Finding

WRITTEN_FOR_A_GPU = re.compile(
    r"cuda_sources\s*=\s*(?!None|\[\])|\.cuda\(|\.is_cuda|__global__|triton\.jit|torch\.cuda\.|['\"]cuda"
    r"|\.cu['\"]|with_cuda\s*=\s*True"
)
ASKS_FOR_THE_DEVICE = re.compile(r"\.is_cuda|is_available\(|device\.type")
MENTIONS_A_GPU = re.compile(r"(?i)cuda|triton|driver|gpu")  # in an exception's message
CUDA_LAUNCH = "<<<"


def want_of_a_gpu(source: Source, findings: Sequence[Finding]) -> endings.NeedsGpu | None:
    """Decides whether what was found on a machine without a GPU says nothing of the candidate."""
    ending = fold.last(endings.Ending, findings)
    if isinstance(ending, endings.NeedsGpu):
        return ending
    if isinstance(ending, endings.Error) and not isinstance(ending, endings.OutOfMemory):
        needs_one = MENTIONS_A_GPU.search(ending.error) and WRITTEN_FOR_A_GPU.search(source.text)
        return endings.NeedsGpu(ending, detail=ending.detail) if needs_one else None
    launches_blindly = CUDA_LAUNCH in source.text and not ASKS_FOR_THE_DEVICE.search(source.text)
    return endings.NeedsGpu("silent launch") if launches_blindly and fold.status_of(findings) == "wrong" else None
