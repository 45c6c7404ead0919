"""PyTorch's global flags, such as TF32. A variant keeps those that it sets, and no other variant sees them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

Switch = tuple[Callable[[], Any], Callable[[Any], object]]  # reads a flag, and writes it


def _attribute(owner: Any, name: str) -> Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_PRECISION_OWNERS = (torch.backends, cudnn, cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)  # type: ignore[attr-defined]
# In the order of writing: each of the first few overwrites some that follow.
SWITCHES: dict[str, Switch] = {
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn.allow_tf32": _attribute(cudnn, "allow_tf32"),
    **{f"fp32_precision {place}": _attribute(owner, "fp32_precision") for place, owner in enumerate(_PRECISION_OWNERS)},
    **{f"cudnn.{name}": _attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
    "mkldnn.enabled": _attribute(mkldnn, "enabled"),
    **{
        f"{kernel} attention": (getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "fp16 accumulation": _attribute(cuda.matmul, "allow_fp16_accumulation"),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    **{
        f"autocast on {kind}": (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
        for kind in ("cpu", "cuda")
    },
}


def use_tf32(allowed: bool) -> None:
    """Allows or forbids TF32 in matrix products and convolutions."""
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    cudnn.allow_tf32 = allowed  # PyTorch allows it by default


def without_compiling() -> contextlib.AbstractContextManager[object]:
    """Within this, whatever torch.compile has wrapped runs eagerly. Dynamo cannot capture under a dispatch mode."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _read() -> dict[str, Any]:
    """Reads every flag that can be read. It runs twice for each call of a variant."""
    values = {}
    for name, (read, _) in SWITCHES.items():
        try:
            values[name] = read()
        except RuntimeError:  # the older two refuse once the newer ones contradict them
            continue
    return values


def _write(values: dict[str, Any]) -> None:
    for name, value in values.items():
        read, write = SWITCHES[name]
        with contextlib.suppress(RuntimeError):
            if read() == value:
                continue
        write(value)


class Flags:
    """One owner's values of the global flags. Those that it has no value for stay as they are."""

    def __init__(self, values: dict[str, Any] | None = None) -> None:
        self.values = values or {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Sets these flags within the block, remembers any change to them, and then restores the others."""
        others = _read()
        if self.values != others:
            _write(self.values)
        try:
            yield
        finally:
            self.values = _read()
            if self.values != others:
                _write(others)
