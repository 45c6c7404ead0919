"""Checks the machine itself when an error points at it. The text alone proves nothing: a variant can say anything."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

WRITE_FAILED = re.compile(
    r"No space left|quota exceeded|File too large|File size limit|Read-only|Permission denied|Not a directory"
)
NO_NVCC = re.compile(r"CUDA_HOME environment variable is not set|nvcc: (not found|No such file)")
PROBE_BYTES = 2**20
LEAST_FREE_BYTES = 2**26  # a compiler that found the disk full has removed its own files by now


def why_unwritable(folder: Path) -> str | None:
    """Tries to write a file in the folder, and returns the reason if that fails or the disk is nearly full."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(PROBE_BYTES))
        return "No space left on device" if shutil.disk_usage(folder).free < LEAST_FREE_BYTES else None
    except OSError as error:
        return error.strerror


def _runs(command: str, environment: Mapping[str, str]) -> bool:
    """True if a program answers `--version` in a worker's environment."""
    path = os.pathsep.join([*os.get_exec_path(environment), sysconfig.get_path("scripts")])
    try:
        arguments = [*shlex.split(command), "--version"]
        done = subprocess.run(arguments, env={**environment, "PATH": path}, capture_output=True)
    except OSError:
        return False
    return done.returncode == 0


def missing_tool(message: str, environment: Mapping[str, str]) -> str | None:
    """Names what a failed build needed and this machine lacks, if the message points to such a thing."""
    compiler = environment.get("CXX", "c++")
    if "ninja" in message.lower() and not _runs("ninja", environment):
        return "ninja"
    if re.search(rf"{re.escape(compiler)}|\bC(\+\+)? compiler", message) and not _runs(compiler, environment):
        return f"the C++ compiler {compiler}"
    if "Python.h: No such file" in message and not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers"
    # Where the GPUs are hidden, the advice is to use one, and not to install a compiler for it.
    return "nvcc" if NO_NVCC.search(message) and environment.get("CUDA_VISIBLE_DEVICES") != "" else None
