"""Experiments for faults that the output of a single call does not show: races, stray writes and drift."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselab.judge.comparison import call_and_compare, compare_output
from fuselab.judge.contender import Instance
from fuselab.judge.distance import identical
from fuselab.judge.subject import Setup
from fuselab.judge.truth import Truth
from fuselab.pytorch import private
from fuselab.pytorch.flags import without_compiling
from fuselab.pytorch.gpu import hold_gpu
from fuselab.pytorch.tensors import leaves, mapped
from fuselab.verdicts import Precision
from fuselab.verdicts.findings import Drift, EarlyRead, Fault, StrayWrite, UnfinishedWork

HOLD_MS = 20  # by which the inputs arrive late
FEWEST_CALLS, MOST_CALLS = 16, 128  # in the search for drift
ENOUGH_S = 0.4  # after which that search ends, once it has made the fewest calls
SLOW_CALLS = 2  # that it makes of a slow contender
GUARD_BYTES = 2**14
GUARD_VALUE = 0xA5
WIDEST_VALUE_BYTES = 8
ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros", "clone")


class Draws(NamedTuple):
    """Setups that share their weights, their truths, and the accuracy class that the contender meets on them."""

    setups: Sequence[Setup]
    truths: Sequence[Truth]
    precision: Precision

    @property
    def pairs(self) -> list[tuple[Setup, Truth]]:
        return list(zip(self.setups, self.truths, strict=True))


def fill_with_nan(tensors: Sequence[Tensor]) -> None:
    """Overwrites each tensor of real numbers with NaN."""
    for tensor in tensors:
        if tensor.is_floating_point():
            with contextlib.suppress(RuntimeError):  # an inference tensor cannot be written
                tensor.data.fill_(math.nan)


def _race(instance: Instance, setup: Setup, truth: Truth, precision: Precision) -> Fault | None:
    """Makes one call whose inputs arrive late, and whose outputs are read early."""
    on_gpu = instance.device.type == "cuda"
    fill_with_nan(leaves(instance.inputs))
    with instance.watched():
        instance.wait()
        if on_gpu:
            hold_gpu(HOLD_MS)
        instance.restore(setup)
        output = instance.call()
        early = mapped(Tensor.clone, output)
    if not on_gpu and compare_output(instance, early, setup, truth, precision).symptoms:
        time.sleep(HOLD_MS / 1e3)  # nothing can wait for a thread of the contender's
    if not all(map(identical, leaves(early), leaves(output))):
        return UnfinishedWork("stream" if on_gpu else "thread")
    wrong_when_late = on_gpu and compare_output(instance, output, setup, truth, precision).symptoms
    if wrong_when_late and not call_and_compare(instance, setup, truth, precision, poison=False).symptoms:
        return EarlyRead()
    return None


def race(instance: Instance, draws: Draws) -> Fault | None:
    """Finds work on another stream or thread.

    The inputs arrive late on the current stream, and the outputs are read from it as soon as the call returns. The
    inputs alternate, so that memory which still holds the last output is not mistaken for the new one.
    """
    for _ in range(1 if instance.slow else 2):
        for setup, truth in draws.pairs:
            if fault := _race(instance, setup, truth, draws.precision):
                return fault
    return None


class _GuardZone(NamedTuple):
    """The known bytes after one tensor."""

    bytes: Tensor
    shape: torch.Size  # of the tensor before it


class _Guarded(private.DispatchMode):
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

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        """Ignores an error, such as a lack of memory: the call passed without guard zones, so they are the cause."""
        super().__exit__(kind, error, traceback)
        return isinstance(error, Exception)


def stray_write(instance: Instance, draws: Draws) -> Fault | None:
    """Finds a write past the end of a tensor. An allocator packs tensors together, so most raise no error."""
    instance.restore(draws.setups[0])
    guarded = _Guarded()
    with without_compiling():
        instance(guarded)
    for zone in guarded.zones.values():
        touched = (zone.bytes != GUARD_VALUE).nonzero()
        if len(touched):
            reach = int(touched.max()) + 1
            return StrayWrite(
                shape=tuple(zone.shape), bytes=reach, perhaps_further=reach > GUARD_BYTES - WIDEST_VALUE_BYTES
            )
    return None


def drift(instance: Instance, draws: Draws) -> Fault | None:
    """Calls one instance many times, on the draws in turn, and compares every result."""
    pairs = draws.pairs
    start = time.perf_counter()
    for count in range(SLOW_CALLS if instance.slow else MOST_CALLS):
        if count >= FEWEST_CALLS and time.perf_counter() - start > ENOUGH_S:
            break
        setup, truth = pairs[count % len(pairs)]
        instance.restore(setup)
        with instance.watched(timed=True):  # it has built whatever it builds
            output = instance.call()
        if symptoms := compare_output(instance, output, setup, truth, draws.precision).symptoms:
            return Drift(instance.calls, symptoms[0])
        del output
    return None
