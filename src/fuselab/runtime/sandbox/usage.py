"""Measures the memory and the disk that a sandbox uses, from outside it.

No limit of the kernel's fits: CUDA reserves far more addresses than it uses, and a quota or a cgroup needs root.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from fuselab.runtime.sandbox import Terms
from fuselab.verdicts.endings import OverLimit, OverMemoryLimit

MOST_PROCESSES = 512
MOST_FILES = 50_000
BLOCK_BYTES = 512  # the unit of `st_blocks`
GIB = 2**30


def _memory_of(process: psutil.Process) -> int:
    """The bytes that a process holds in memory or in swap, less the files that it maps."""
    lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
    kib = {name: int(size) for name, size, *_ in (line.split() for line in lines if line.startswith((b"Vm", b"Rss")))}
    return 1024 * (kib.get(b"VmRSS:", 0) + kib.get(b"VmSwap:", 0) - kib.get(b"RssFile:", 0))


def _unnamed_files(process: psutil.Process) -> Iterator[os.stat_result]:
    """Yields the open files of a process that no folder lists."""
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            status = descriptor.stat()
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                yield status


def _files_in(folder: Path) -> Iterator[os.stat_result]:
    """Yields all that lies beneath a folder. It raises OSError where that cannot be seen."""
    waiting = [str(folder)]
    while waiting:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)


def _fills_the_disk(unnamed: Sequence[os.stat_result], folders: Sequence[Path], most_bytes: int) -> bool:
    sizes = {(status.st_dev, status.st_ino): status.st_blocks * BLOCK_BYTES for status in unnamed}
    total = sum(sizes.values())
    try:
        for count, status in enumerate(status for folder in folders for status in _files_in(folder)):
            total += status.st_blocks * BLOCK_BYTES
            if count > MOST_FILES:
                return True
    except OSError:  # it has hidden something
        return True
    return total >= most_bytes


def excess(pid: int, folders: Sequence[Path], terms: Terms) -> OverLimit | None:
    """Finds a limit that the process and its descendants have passed. `folders` are those that they can write in."""
    processes = []
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(pid)
        processes = [leader, *leader.children(recursive=True)]
    if len(processes) > MOST_PROCESSES:
        return OverLimit("processes", MOST_PROCESSES)
    memory = 0
    unnamed: list[os.stat_result] = []
    for process in processes:
        with contextlib.suppress(OSError):  # it has ended
            memory += _memory_of(process)
            unnamed += _unnamed_files(process)
    if memory > terms.memory_bytes:
        return OverMemoryLimit("memory", terms.memory_bytes / GIB)
    return OverLimit("disk", terms.disk_bytes / GIB) if _fills_the_disk(unnamed, folders, terms.disk_bytes) else None
