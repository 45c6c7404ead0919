"""Decides which files and environment variables a confined candidate gets."""

import fnmatch
import glob
import os
import re
import shutil
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

SYSTEM = ("/usr", "/bin", "/sbin", "/lib*", "/opt", "/sys", "/nix/store", "/dev/random", "/dev/urandom")
# The rest of /etc may hold passwords, and the rest of /proc has other processes' command lines.
IN_ETC = (
    "alternatives", "ld.so.*", "localtime", "passwd", "group", "nsswitch.conf", "*-release", "debian_version",
    "mime.types", "python*", "nvidia*", "ssl/certs", "ssl/openssl.cnf",
)  # fmt: skip
IN_PROC = ("cpuinfo", "meminfo", "stat", "loadavg", "uptime", "version", "devices", "modules", "driver", "sys")
SINKS = ("/dev/null", "/dev/zero", "/dev/full")
GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg")

LISTS_OF_FOLDERS = (
    "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH", "CUDA_HOME", "CUDA_PATH", "CUDNN_HOME", "CUTLASS_PATH", "CONDA_PREFIX", "CONDA_BUILD_SYSROOT",
)  # fmt: skip
PROGRAMS = {"CC": "cc", "CXX": "c++", "PYTORCH_NVCC": "nvcc"}  # with their defaults
VARIABLES = (
    *LISTS_OF_FOLDERS, *PROGRAMS, "HOME", "USER", "LOGNAME", "TMPDIR", "XDG_CACHE_HOME", "TZ", "LANG", "LC_*",
    "PYTHON*", "CFLAGS", "CXXFLAGS", "LDFLAGS", "MAX_JOBS", "NVCC_*", "CUDA_*", "CUDNN_*", "CUBLAS*", "TORCH_*",
    "TORCHINDUCTOR_*", "TORCHDYNAMO_*", "PYTORCH_*", "TRITON_*", "ATEN_*", "OMP_*", "GOMP_*", "KMP_*", "MKL_*",
    "ONEDNN_*", "OPENBLAS_*", "MALLOC_*", "NVIDIA_TF32_OVERRIDE", "FUSELAB_KERNELS", "FUSELAB_BUSY_MACHINE",
)  # fmt: skip
NEEDED = re.compile("|".join(map(fnmatch.translate, VARIABLES)))
SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL")


@dataclass(frozen=True, kw_only=True)
class Rights:
    """All that a process may reach in the file system. A folder stands for everything beneath it."""

    readable: tuple[str, ...]  # and may be run
    listable: tuple[str, ...] = ()  # folders in which it may see names, as an import must
    writable: tuple[str, ...]  # folders
    devices: tuple[str, ...]
    most_file_bytes: int


def needed_variables(environment: Mapping[str, str], let_in: Collection[str] = ()) -> dict[str, str]:
    """Keeps the variables that torch and the compilers read, and those that the user has let in."""
    needed = (name for name in environment if NEEDED.match(name) and not SECRET.search(name))
    chosen = (name for name in environment if any(fnmatch.fnmatchcase(name, pattern) for pattern in let_in))
    return {name: environment[name] for name in (*needed, *chosen)}


def _existing(patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(pattern)]  # noqa: PTH207


def _toolchain(environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the folders that the environment names, and those that the compilers are installed in."""
    for name in LISTS_OF_FOLDERS:
        yield from environment.get(name, "").split(os.pathsep)
    for name, default in PROGRAMS.items():
        for word in environment.get(name, default).split():  # as in `ccache g++`
            if found := shutil.which(word, path=environment.get("PATH")):
                program = Path(found).resolve()
                is_installed = program.parent.name == "bin" and (program.parents[1] / "lib").is_dir()
                yield str(program.parents[1] if is_installed and program.parents[1].name != ".local" else program)


def _python() -> Iterator[str]:
    """Yields the folders of the interpreter and of its packages, those that are installed as editable too."""
    yield from (sys.prefix, sys.base_prefix, *map(sysconfig.get_path, ("stdlib", "include", "scripts")))
    for packages in (*site.getsitepackages(), site.getusersitepackages()):
        yield packages
        for file in Path(packages).glob("*.pth"):
            yield from (line for line in file.read_text(errors="replace").splitlines() if line.startswith("/"))


def _holds_any(folder: str, others: Iterable[str]) -> bool:
    """True if one of the others is that folder, or lies beneath it. All must be real paths."""
    prefix = f"{folder.rstrip('/')}/"
    return any(f"{other}/".startswith(prefix) for other in others)


def _without(folder: str, private: Collection[str]) -> Iterator[str]:
    """Yields the folder, or if it holds a private one, all that lies around that."""
    if folder in private:
        return
    if not _holds_any(folder, private):
        yield folder
        return
    for child in Path(folder).iterdir():
        if not child.is_symlink():
            yield from _without(str(child), private)


def shared_folders(environment: Mapping[str, str], private: Iterable[str]) -> list[str]:
    """Lists what every candidate may read: the system, Python and the toolchain, less the private folders.

    What is installed within a private folder, as a virtual environment often is, can still be read.
    """
    hidden = set(map(os.path.realpath, private))
    system = _existing([*SYSTEM, *(f"/etc/{name}" for name in IN_ETC), *(f"/proc/{name}" for name in IN_PROC)])
    # A folder on a search path is for finding things, so one that holds something private is not searched at all.
    named = {os.path.realpath(path) for path in {*_python(), *_toolchain(environment)} if path.startswith("/")}
    installed = set(map(os.path.realpath, (sys.prefix, sys.base_prefix, *system)))
    harmless = (path for path in named if not _holds_any(path, hidden))
    return ["/proc/self", *sorted(path for root in {*installed, *harmless} for path in _without(root, hidden))]


def devices(*, on_gpu: bool) -> tuple[str, ...]:
    """Lists the device files that a candidate may open."""
    return tuple(_existing([*SINKS, *GPU_DEVICES] if on_gpu else SINKS))
