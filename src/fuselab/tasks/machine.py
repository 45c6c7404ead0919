"""Finds out, in a worker, what the device and the toolchain are."""

import os
import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

from fuselab.build import libraries
from fuselab.profiling import throttle
from fuselab.pytorch.gpu import capability_of
from fuselab.spec.errors import UsageError
from fuselab.store.records import Machine

LIBRARIES = ("fuselab", "triton", "numpy", "hydra-core", "mlflow-skinny", "ninja")


def devices(wanted: str) -> dict[str, str]:
    """Lists the devices that fit `device=`, each with an identity that does not depend on CUDA_VISIBLE_DEVICES."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not count):
        return {"cpu": f"cpu-{platform.node()}"}
    if not count:
        why = "torch sees no GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise UsageError(f"device={wanted}, but {why}; use device=cpu")
    number = wanted.partition(":")[2]
    if number and int(number) >= count:
        raise UsageError(f"device={wanted}, but torch sees {count} GPU(s); the last is cuda:{count - 1}")
    indices = [int(number)] if number else range(count)
    return {f"cuda:{index}": f"gpu-{torch.cuda.get_device_properties(index).uuid}" for index in indices}


def like(device: str) -> list[str]:
    """Lists the GPUs of the same model as that one, which give the same truths and comparable times."""
    names = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    return [other for other, name in names.items() if name == names[device]]


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def describe(which: str) -> Machine:
    """Finds out what a device is, how much memory is free, and the versions of the tools."""
    device = torch.device(which)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    host_memory = psutil.virtual_memory().available
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "c++": libraries.cxx_version()}
    versions |= {package: _installed(package) for package in LIBRARIES}
    name = processor
    capability = None
    memory = host_memory
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        capability = capability_of(device)
        memory = torch.cuda.mem_get_info(device)[0]
        versions |= {"cuda": torch.version.cuda, "nvcc": libraries.nvcc_version(), "driver": throttle.driver_version()}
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
