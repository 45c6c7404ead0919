"""The two things about memory that decide a call's time: the caches, and the host's allocator."""

import ctypes
from pathlib import Path

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's, as in mallopt(3)
NEVER = -1
LARGEST_KEPT_BYTES = 2**25  # the most that glibc will take from its heap


def cache_bytes(device: torch.device) -> dict[int, int]:
    """Finds the caches' sizes, by level. On a CPU they are one core's, and a virtual machine may list none."""
    if device.type == "cuda":
        return {2: torch.cuda.get_device_properties(device).L2_cache_size}
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return {int(size.with_name("level").read_text()): 1024 * int(size.read_text().rstrip("K\n")) for size in sizes}


def keep_freed_blocks() -> None:
    """Makes the host's allocator keep freed memory for the rest of this process, as torch's does on a GPU.

    Otherwise the heap's layout decides whether each call faults its pages in anew. That can double a variant's time in
    one process and not in the next.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES)
    mallopt(M_TRIM_THRESHOLD, NEVER)
