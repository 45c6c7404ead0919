"""Turns our kernels on and off for ATen's own products and attention, in the whole process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fuselab.nn import attention, dispatch, rule  # noqa: F401  # the dispatcher calls an operator of `attention`

_lock = threading.RLock()
_is_registered = False


@dataclass(eq=False)
class _Request:
    """A call of `enable`. It holds until its block ends, except while a call of `disable` suspends it."""

    is_suspended: bool = False


_requests: set[_Request] = set()


@dataclass(frozen=True)
class Change:
    """What `enable` and `disable` return. They take effect at once, and a `with` block takes that back at its end."""

    undo: Callable[[], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.undo()


def _has_use_for_kernels() -> bool:
    """True if any of ATen's operators could be ours here. It does not start CUDA, so a fork is still safe."""
    if rule.setting() == "never":
        return False
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if gpus and (not torch.cuda.is_initialized() or any(rule.kernels_of(gpu) is not None for gpu in gpus)):
        return True
    return rule.takes_large_products(torch.device("cpu"))


def _tell_the_dispatcher() -> None:
    if _is_registered:
        dispatch.load().set_enabled(is_enabled())


def is_enabled() -> bool:
    """True while a call of `enable` holds."""
    with _lock:
        return any(not request.is_suspended for request in _requests)


def enable() -> Change:
    """Runs PyTorch's fp32 matrix products and attention on our kernels wherever those are faster, in every thread.

    Call it once, or use it in a `with` statement. Blocks may nest, and may overlap in several threads.
    """
    global _is_registered
    request = _Request()
    with _lock:
        if not _is_registered and _has_use_for_kernels():
            dispatch.load().register_overrides(torch.version.cuda is not None)
            _is_registered = True
        _requests.add(request)
        _tell_the_dispatcher()

    def undo() -> None:
        with _lock:
            _requests.discard(request)
            _tell_the_dispatcher()

    return Change(undo)


def _suspend(requests: list[_Request], *, suspended: bool) -> None:
    with _lock:
        for request in requests:
            request.is_suspended = suspended
        _tell_the_dispatcher()


def disable() -> Change:
    """Undoes every `enable` so far. In a `with` statement, it does so until the block ends."""
    with _lock:
        holding = [request for request in _requests if not request.is_suspended]
        _suspend(holding, suspended=True)
    return Change(lambda: _suspend(holding, suspended=False))
