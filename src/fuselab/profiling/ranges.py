"""Opens named ranges that Nsight and torch.profiler both see. They nest as workload, shape, variant, phase."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import nvtx
from torch.profiler import record_function

from fuselab.profiling import range_label


@contextmanager
def within(*names: object) -> Iterator[None]:
    """Opens a range for each name, each inside the one before."""
    with ExitStack() as stack:
        for name in map(range_label, names):
            stack.enter_context(nvtx.annotate(name))
            stack.enter_context(record_function(name))
        yield
