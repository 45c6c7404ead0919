"""Loads the C++ dispatcher of kernels/nn, and a library of kernels for each device. What fails is left to PyTorch."""

import functools
import os
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fuselab.build import builds_tuned, libraries
from fuselab.build.cache import cache_folder
from fuselab.pytorch.gpu import capability_of

FUNCTIONS = ("linear", "sigmoid_residual", "scale_batchnorm")
# Three fp16 products beat one in fp32 only where the tensor cores are several times faster: not on consumer GPUs.
TRITON_CAPABILITIES = (80, 90, 100, 103)
_with_epilogues: set[torch.device] = set()


def setting() -> str:
    """Returns the value of FUSELAB_KERNELS. The dispatcher reads it for itself, in kernels/nn/choice.h."""
    value = os.environ.get("FUSELAB_KERNELS") or "auto"
    if value not in ("auto", "always", "never"):
        raise ValueError(f"FUSELAB_KERNELS must be auto, always or never, not {value!r}")
    return value


def is_out_of_memory(error: RuntimeError) -> bool:
    """True if the error is a failed allocation. The CPU's allocator has no exception of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def warn(what: str, error: Exception, instead: str = "PyTorch's kernels") -> None:
    """Warns that `what` went wrong, with the error's telling line, a remedy, and what runs `instead`."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    reason = next((line for line in lines if "error:" in line), lines[0])[:300]
    if not libraries.cxx_version():
        reason = "no C++ compiler was found"
        remedy = "Install g++, or set CXX."
    elif "Python.h" in reason:
        remedy = "Install Python's headers, such as Debian's python3-dev."
    elif any(words in reason for words in ("driver", "libcudart", "unsupported toolchain")):
        remedy = "Set CUDA_HOME to a toolkit no newer than the CUDA version in nvidia-smi, or update the driver."
    elif isinstance(error, OSError) and error.errno:
        remedy = "Set XDG_CACHE_HOME to a folder that can be written."
    else:
        remedy = f"Check CXX and CUDA_HOME, delete {cache_folder()}, and start again."
    warnings.warn(f"fuselab.nn uses {instead}, because {what}: {reason}. {remedy}", stacklevel=1)


@functools.cache
def load() -> Any:
    """Builds and loads the dispatcher. Its functions return None where PyTorch is to compute the result."""
    global native
    try:
        native = libraries.dispatcher()
    except Exception as error:
        native = SimpleNamespace(**dict.fromkeys((*FUNCTIONS, "is_faster"), lambda *_: None))
        warn("its own could not be built", error)
    return native


def _load_and_call(name: str, x: Any, *rest: Any) -> Tensor | None:
    """Stands in for a function of the dispatcher, which is not built until one of our kernels might run."""
    if setting() == "never":
        return None
    if type(x) in (Tensor, torch.nn.Parameter) and x.dtype == torch.float32 and (x.is_cpu or x.is_cuda):
        return getattr(load(), name)(x, *rest)
    return None


# What the layers call. `load` replaces it with the dispatcher itself.
native: Any = SimpleNamespace(**{name: functools.partial(_load_and_call, name) for name in FUNCTIONS})


def _choose(device: torch.device) -> str | None:
    """Names the kernel library that suits a device, if any does."""
    if device.type == "cpu":
        return "tuned"
    if torch.version.hip:
        return None
    capability = capability_of(device)
    if capability == 90 and builds_tuned(libraries.nvcc_version()):
        return "tuned"
    has_triton = capability in TRITON_CAPABILITIES and find_spec("triton")
    if capability == 90:
        instead = "its slower Triton" if has_triton else "the plain"
        warnings.warn(
            f"fuselab.nn uses {instead} kernels, because it found no nvcc 12.5 or later. "
            "Install the CUDA toolkit, or set CUDA_HOME.",
            stacklevel=1,
        )
    return "triton" if has_triton else None


def _has_run(operator: Callable[..., None], *args: Any) -> bool:
    """Calls the operator, and returns False if memory ran out. C++ could not tell that from other errors of Python."""
    try:
        operator(*args)
    except torch.OutOfMemoryError:
        return False
    return True


@functools.cache
def _triton_namespace() -> str:
    """Registers the Triton kernels as operators, which is how C++ calls them."""
    from fuselab.build import triton_operators

    for name in FUNCTIONS:
        operator = getattr(triton_operators, name)
        arguments, _ = torch.library.infer_schema(operator, mutates_args="unknown").split(" -> ")
        torch.library.define(f"fuselab_triton::{name}", f"{arguments} -> bool")
        torch.library.impl(f"fuselab_triton::{name}", "cuda", functools.partial(_has_run, operator))
    return "fuselab_triton"


def library_for(device: torch.device) -> str | None:
    """Loads and tries a device's kernels, and returns the namespace of their operators, or None.

    The dispatcher calls this once for each device.
    """
    library = _choose(device)
    if library is None:
        return None
    try:
        operators = libraries.operators(library, device)
        for side in (16, 256):  # a toolkit that is too new for the driver shows only at a launch
            x, y = (torch.zeros(side, side, dtype=torch.float32, device=device) for _ in range(2))
            operators.linear("tuned", x, x, None, y)
    except Exception as error:
        warn(f"its own do not work on {device}", error)
        return None
    if library == "triton":
        return _triton_namespace()
    _with_epilogues.add(device)
    return operators.name


def takes_epilogues(device: torch.device) -> bool:
    """True if the dispatcher has loaded a GEMM for that device that a generated epilogue can run in."""
    return device in _with_epilogues
