"""Opens named ranges that Nsight and torch.profiler both see. They nest as workload, shape, variant, phase."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import nvtx
from torch.profiler import record_function

from fuselab.profiling import range_label
from fuselab.pytorch import private


@contextmanager
def within(*names: object) -> Iterator[None]:
    """Opens a range for each name, each inside the one before."""
    is_profiling = private.is_profiling()  # torch's ranges are slow to open, and mean nothing otherwise
    with ExitStack() as stack:
        for name in map(range_label, names):
            stack.enter_context(nvtx.annotate(name))
            if is_profiling:
                stack.enter_context(record_function(name))
        yield
