"""Finds out, in a worker, what the device and the toolchain are."""

import os
import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

from fuselab import build
from fuselab.errors import UsageError
from fuselab.measure import throttle
from fuselab.records import Machine


def _resolve(wanted: str) -> torch.device:
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not count):
        return torch.device("cpu")
    if not count:
        why = "torch sees no GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise UsageError(f"device={wanted}, but {why}; use device=cpu")
    index = int(wanted.partition(":")[2] or 0)
    if index >= count:
        raise UsageError(f"device={wanted}, but torch sees {count} GPU(s); the last is cuda:{count - 1}")
    return torch.device("cuda", index)


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def describe(wanted: str) -> Machine:
    device = _resolve(wanted)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    host_memory = psutil.virtual_memory().available
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "c++": build.cxx_version()}
    versions |= {package: _installed(package) for package in ("fuselab", "triton")}
    name, capability, memory = processor, None, host_memory
    if device.type == "cuda":
        name, capability = torch.cuda.get_device_name(device), build.capability_of(device)
        memory = torch.cuda.mem_get_info(device)[0]
        versions |= {"cuda": torch.version.cuda, "nvcc": build.nvcc_version(), "driver": throttle.driver_version()}
    return Machine(
        device=str(device),
        name=name,
        capability=capability,
        free_bytes=memory,
        processor=processor,
        host_free_bytes=host_memory,
        cores=len(os.sched_getaffinity(0)),
        threads=torch.get_num_threads(),
        versions={tool: text for tool, text in versions.items() if text},
    )
