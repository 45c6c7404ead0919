"""Finds a write past the end of a tensor. An allocator packs tensors together, so most raise no error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts.findings import StrayWrite

GUARD_BYTES = 2**14
GUARD_VALUE = 0xA5
WIDEST_VALUE_BYTES = 8
ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros", "clone")


class _GuardZone(NamedTuple):
    """The known bytes after one tensor."""

    bytes: Tensor
    shape: torch.Size  # of the tensor before it


class Guarded(private.DispatchMode):
    """Puts a guard zone of known bytes after each tensor that is allocated, in Python or in C++."""

    def __init__(self) -> None:
        super().__init__()
        self.zones: dict[int, _GuardZone] = {}  # by the address of the tensor before each

    def _forget_resized(self, written: Sequence[Tensor]) -> None:
        """Drops the zones of tensors that have grown, since those may now use them."""
        for tensor in written:
            zone = self.zones.get(tensor.data_ptr())
            if zone and tensor.numel() > zone.shape.numel():
                del self.zones[tensor.data_ptr()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if private.schema_of(func).is_mutable:
            self._forget_resized(leaves(result))
        if func.overloadpacket.__name__ not in ALLOCATORS or not result.numel() or not result.is_contiguous():
            return result
        padded = result.new_full((result.nbytes + GUARD_BYTES,), GUARD_VALUE, dtype=torch.uint8)
        self.zones[padded.data_ptr()] = _GuardZone(padded[result.nbytes :], result.shape)
        return result.new_empty(0).set_(padded.untyped_storage(), 0, result.shape, result.stride()).copy_(result)

    def stray_write(self) -> StrayWrite | None:
        """Describes the first zone that has been written."""
        for zone in self.zones.values():
            touched = (zone.bytes != GUARD_VALUE).nonzero()
            if len(touched):
                reach = int(touched.max()) + 1
                is_to_the_end = reach > GUARD_BYTES - WIDEST_VALUE_BYTES
                return StrayWrite(shape=tuple(zone.shape), bytes=reach, perhaps_further=is_to_the_end)
        return None
