"""Builds and loads kernels, for the CPU, CUDA and Triton. This file itself does not import torch."""

import re
from importlib.resources import files
from pathlib import Path

KERNELS = Path(str(files("fuselab.kernels")))


def builds_tuned(nvcc_version: str | None) -> bool:
    """True if that nvcc can build the tuned library, which needs CUDA 12.5's cudaGetDriverEntryPointByVersion."""
    release = re.search(r"cuda_(\d+)\.(\d+)", nvcc_version or "")
    return release is not None and (int(release[1]), int(release[2])) >= (12, 5)
