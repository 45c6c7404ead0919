"""Named ranges that Nsight and torch.profiler both see. They nest as workload, shape, variant, phase."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import nvtx
from torch.profiler import record_function


@contextmanager
def within(*names: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name in map(str, names):
            stack.enter_context(nvtx.annotate(name))
            stack.enter_context(record_function(name))
        yield
