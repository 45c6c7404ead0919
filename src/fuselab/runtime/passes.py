"""Marks the two passes of a training step, for Nsight and for torch.profiler."""

from collections.abc import Iterator
from contextlib import contextmanager

import nvtx

from fuselab.pytorch import private


@contextmanager
def marked(name: str) -> Iterator[None]:
    """Opens a range. It is inside the timed call, and so avoids `record_function`, which takes microseconds."""
    with nvtx.annotate(name), private.profiled_as_operator(name):
        yield
