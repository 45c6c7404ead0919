"""Gives each candidate a folder of its own in which to build its C++ and CUDA extensions."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

from fuselab.build import cache, libraries
from fuselab.pytorch.gpu import capability_of
from fuselab.text import digest

LINE_NUMBERS = "-lineinfo"  # for compute-sanitizer; it does not change the machine code


@functools.cache
def build_folder(path: str, device: torch.device) -> Path:
    """Returns a candidate's folder. It goes by the path and not the text, so ninja rebuilds only what was edited."""
    target = (capability_of(device), libraries.nvcc_version(), LINE_NUMBERS) if device.type == "cuda" else None
    return cache.candidate_folder(path, digest(torch.__version__, torch.__file__, libraries.cxx_version(), target))


_use_until_exit = functools.cache(cache.use)
_unlocked: set[Path] = set()


@contextmanager
def move_into(folder: Path) -> Iterator[None]:
    """Makes this process work and build there from now on, and locks the folder while a candidate is set up."""
    _use_until_exit(folder)
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    flags = os.environ.get("NVCC_APPEND_FLAGS", "")
    if LINE_NUMBERS not in flags:
        os.environ["NVCC_APPEND_FLAGS"] = f"{flags} {LINE_NUMBERS}".strip()
    libraries.make_tools_findable()
    with FileLock(folder / "building"):
        if folder not in _unlocked:
            _unlocked.add(folder)
            for stale in folder.rglob("lock"):  # torch's own: left by a killed build, it would block for ever
                stale.unlink()
        yield
