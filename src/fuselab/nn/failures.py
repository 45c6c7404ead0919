"""Tells the user why our kernels cannot be had, and what to do about it."""

import warnings

import torch

from fuselab.build import libraries
from fuselab.build.cache import cache_folder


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
