"""Gives each candidate a folder of its own in which to build its C++ and CUDA extensions."""

import functools
import os
import shlex
import shutil
import sys
from pathlib import Path

import torch
from filelock import FileLock

from fuselab.backends import KERNELS, build, cache, slim_nvcc
from fuselab.backends.gpu import capability_of
from fuselab.spec.sources import digest

LINE_NUMBERS = "-lineinfo"  # for compute-sanitizer; it does not change the machine code


@functools.cache
def build_folder(path: str, device: torch.device) -> Path:
    """By the file's path and not its text, so that ninja rebuilds only what an edit changed."""
    target = (capability_of(device), build.nvcc_version(), LINE_NUMBERS) if device.type == "cuda" else None
    return cache.candidate_folder(path, digest(torch.__version__, torch.__file__, build.cxx_version(), target))


_use_until_exit = functools.cache(cache.use)


def wrapped(nvcc: str) -> str:
    """The command for torch's build.ninja, where a dollar sign is written twice."""
    return shlex.join([sys.executable, "-IS", slim_nvcc.__file__, str(KERNELS / "slim"), nvcc]).replace("$", "$$")


def move_into(folder: Path) -> FileLock:
    """Makes this process work and build there. Hold the lock that it returns while the candidate is set up."""
    _use_until_exit(folder)
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    if LINE_NUMBERS not in (flags := os.environ.get("NVCC_APPEND_FLAGS", "")):
        os.environ["NVCC_APPEND_FLAGS"] = f"{flags} {LINE_NUMBERS}".strip()
    if nvcc := shutil.which(build.nvcc() or ""):
        os.environ.setdefault("PYTORCH_NVCC", wrapped(nvcc))
    build.make_tools_findable()
    return FileLock(folder / "building")
