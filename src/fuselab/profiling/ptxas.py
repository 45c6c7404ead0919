"""Reads each kernel's registers, shared memory and spills from ptxas."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from fuselab.build import KERNELS, libraries
from fuselab.store.folder import write_atomically
from fuselab.store.records import Resources

ENTRY = re.compile(
    r"Compiling entry function '(?P<name>\w+)'.*?(?P<spilled>\d+) bytes spill stores.*?"
    r"Used (?P<registers>\d+) registers(?:[^\n]*?(?P<shared>\d+) bytes smem)?",
    re.DOTALL,
)


def parse(log: str) -> dict[str, Resources]:
    """Reads ptxas's log, by the kernels' names as a profiler gives them."""
    entries = list(ENTRY.finditer(log))
    mangled = "\n".join(entry["name"] for entry in entries)
    names = subprocess.run(["c++filt"], input=mangled, capture_output=True, text=True, check=True).stdout.splitlines()
    return {
        name: Resources(
            registers=int(entry["registers"]),
            static_shared_bytes=int(entry["shared"] or 0),
            spill_bytes=int(entry["spilled"]),
        )
        for name, entry in zip(names, entries, strict=True)
    }


def ptxas_log(nvcc: str, source: Path, capability: int, cubin: Path = Path(os.devnull)) -> str:
    """Compiles one file's device code into `cubin`, and returns what ptxas says of it."""
    flags = [*libraries.cuda_flags(capability), "-std=c++17", f"-I{KERNELS}", "-Xptxas=-v", "-cubin", "-o", str(cubin)]
    done = subprocess.run([nvcc, *flags, source], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stderr


def of_library(library: str, capability: int) -> dict[str, Resources]:
    """Reports on a library's kernels. They are compiled once more for it, since torch's builder keeps no output."""
    log = libraries.folder_of(library, capability) / "ptxas.log"
    nvcc = libraries.nvcc()
    assert nvcc is not None
    with FileLock(f"{log}.lock"):
        if not log.exists():
            sources = libraries.sources(library, "cuda")
            with ThreadPoolExecutor() as threads:
                parts = threads.map(lambda source: ptxas_log(nvcc, source, capability), sources)
                write_atomically(log, "".join(parts))
    return parse(log.read_text())
