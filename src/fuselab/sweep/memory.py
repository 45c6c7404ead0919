"""Shares a device's memory among workers that trace or compile, so that one large model does not hold up the rest."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fuselab.spec.workloads import Case
from fuselab.store.records import Machine

BYTES_PER_ELEMENT = 12  # of a model that runs in fp32, with its intermediate results


class MemoryBudget:
    """Half of what is free. The rest is for the workers' contexts, and for what the estimate misses."""

    def __init__(self, machine: Machine) -> None:
        self._whole = self._free = machine.free_bytes // 2
        self._changed = threading.Condition()

    @contextmanager
    def room_for(self, case: Case) -> Iterator[None]:
        """Waits until the case fits. One that is over the whole budget runs alone."""
        size = min(self._whole, BYTES_PER_ELEMENT * case.shape.elements)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()
