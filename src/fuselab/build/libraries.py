"""Builds a kernel library on first use, into a cache that any number of processes can share.

A library is a folder of kernels, the `common` folder of its back end, and the binding.
"""

import functools
import hashlib
import os
import subprocess
import sys
import sysconfig
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock

from fuselab.build import KERNELS
from fuselab.build.cache import cache_folder
from fuselab.pytorch.gpu import capability_of

FOLDERS = {"sound": ".", "faulty": "faulty", "tuned": "tuned"}
# Libraries hold the same symbols, and must not see each other's.
HOST_FLAGS = ["-O3", "-fvisibility=hidden"]
# Neither of the last two changes a result; they let loops with a select or a square root vectorise.
CPU_FLAGS = ["-march=native", "-fopenmp", "-fno-trapping-math", "-fno-math-errno"]
# Redundancy elimination would move a call such as expf under a branch, and its loop would not vectorise.
GENERATED_FLAGS = ["-fno-tree-pre"]
_binaries: dict[str, Path] = {}  # of the libraries that this process has loaded


def sources(library: str, back_end: str) -> list[Path]:
    pattern = "*.cu" if back_end == "cuda" else "*.cpp"
    return [
        file for folder in (FOLDERS[library], "common") for file in sorted((KERNELS / back_end / folder).glob(pattern))
    ]


def cuda_flags(capability: int) -> list[str]:
    target = "90a" if capability == 90 else capability  # wgmma is not part of plain sm_90
    return ["-O3", "-lineinfo", "-Xcompiler=-fvisibility=hidden", f"-gencode=arch=compute_{target},code=sm_{target}"]


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd="/").stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def _cxx(*arguments: str) -> str | None:
    return _output_of(*os.environ.get("CXX", "c++").split(), *arguments)


def cxx_version() -> str | None:
    text = _cxx("--version")
    return text and text.splitlines()[0]


def nvcc() -> str | None:
    # Importing it looks for a GPU, which a process that is about to fork must not.
    from torch.utils.cpp_extension import CUDA_HOME

    return CUDA_HOME and f"{CUDA_HOME}/bin/nvcc"


def nvcc_version() -> str | None:
    text = (program := nvcc()) and _output_of(program, "--version")
    return text and text.splitlines()[-1]


def make_tools_findable() -> None:
    """Lets torch's builder find ninja in a venv that is not active, and the headers of conda's CUDA toolkit."""
    if (scripts := sysconfig.get_path("scripts")) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])
    program, searched = nvcc(), os.environ.get("CPATH", "")
    for headers in map(str, Path(program).parents[1].glob("targets/*/include")) if program else ():
        if headers not in searched:
            os.environ["CPATH"] = os.pathsep.join(filter(None, [searched, headers]))


def _folder(name: str, units: list[Path], target: object) -> Path:
    """Its name has a hash of everything that the binary depends on."""
    digest = hashlib.sha256(repr((target, cxx_version(), torch.__version__, torch.__file__)).encode())
    for file in sorted({*units, *(header for unit in units for header in unit.parent.glob("*.*h"))}):
        digest.update(file.read_bytes())
    return cache_folder() / f"fuselab_{name}_{digest.hexdigest()[:16]}"


def _flags(capability: int | None) -> tuple[list[str], list[str]]:
    """For the host's compiler and for nvcc. No capability means the CPU."""
    return (HOST_FLAGS + CPU_FLAGS, []) if capability is None else ([*HOST_FLAGS, "-DUSE_CUDA"], cuda_flags(capability))


def _units(library: str, capability: int | None) -> list[Path]:
    return [KERNELS / "binding.cpp", *sources(library, "cpu" if capability is None else "cuda")]


def folder_of(library: str, capability: int | None) -> Path:
    flags = _flags(capability)
    # The macros tell what -march=native means on this machine.
    target = nvcc_version() if capability else _cxx(*flags[0], "-dM", "-E", "-xc++", os.devnull)
    return _folder(f"{'cuda' if capability else 'cpu'}_{library}", _units(library, capability), (flags, target))


def _built(folder: Path, units: list[Path], **options: Any) -> Path:
    """The shared object. Nothing is written if it is there already, so the cache may be read-only."""
    done = folder / "built"
    if not done.exists():
        with FileLock(folder / "building"):
            if not done.exists():
                from torch.utils import cpp_extension

                (folder / "lock").unlink(
                    missing_ok=True
                )  # torch's own: left by a killed build, it would block for ever
                make_tools_findable()
                cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(folder.name, None)  # or a failure would count as done
                files, include = list(map(str, units)), [str(KERNELS)]
                cpp_extension.load(
                    folder.name, files, extra_include_paths=include, build_directory=str(folder), **options
                )
                done.touch()
    return folder / f"{folder.name}.so"


@functools.cache
def _load(library: str, capability: int | None) -> Any:
    folder, (host_flags, device_flags) = folder_of(library, capability), _flags(capability)
    options = {"extra_cflags": host_flags, "extra_cuda_cflags": device_flags, "is_python_module": False}
    linking = [] if capability else ["-fopenmp"]
    _binaries[folder.name] = _built(folder, _units(library, capability), extra_ldflags=linking, **options)
    torch.ops.load_library(str(_binaries[folder.name]))
    return getattr(torch.ops, folder.name)


@functools.cache
def _headers_digest() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(KERNELS.rglob("*.*h")))).digest()


def compile_generated(source: Path, binary: Path, linked_to: Path | None, capability: int | None) -> None:
    """It includes no torch header, so it takes one short call of the compiler."""
    if capability is None:
        command = [*os.environ.get("CXX", "c++").split(), *HOST_FLAGS, *CPU_FLAGS, *GENERATED_FLAGS, "-fPIC"]
    else:
        make_tools_findable()
        # The binding reads a launch's error from the CUDA runtime, so the two must share theirs.
        command = [nvcc() or "nvcc", *cuda_flags(capability), "-Xcompiler=-fPIC", "-cudart=shared"]
    command += ["-std=c++17", "-shared", f"-I{KERNELS}", str(source), *([str(linked_to)] if linked_to else [])]
    done = subprocess.run([*command, "-o", binary], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{source} does not compile:\n{done.stderr}")


def generated(text: str, library: str, device: torch.device) -> Path:
    """The shared object of a generated source, which is cached by its content. It calls into that library."""
    capability, base = capability_of(device) if device.type == "cuda" else None, operators(library, device).name
    key = hashlib.sha256(_headers_digest() + repr((_binaries[base], GENERATED_FLAGS, text)).encode()).hexdigest()[:16]
    folder = cache_folder() / "epilogues" / key
    source, binary = folder / ("epilogue.cu" if capability else "epilogue.cpp"), folder / "epilogue.so"
    if not binary.exists():
        with FileLock(folder / "building"):
            if not binary.exists():
                source.write_text(text)
                compile_generated(source, folder / "unfinished", _binaries[base], capability)
                (folder / "unfinished").replace(binary)
    return binary


def dispatcher_sources() -> list[Path]:
    return [*KERNELS.glob("nn/*.*"), KERNELS / "cpu/tuned/partition.h"]


def dispatcher() -> ModuleType:
    """The Python extension of kernels/nn."""
    units, flags = [KERNELS / "nn/dispatch.cpp"], ["-O2", "-fvisibility=hidden"]
    file = _built(_folder("dispatch", dispatcher_sources(), (flags, sys.version)), units, extra_cflags=flags)
    loader = ExtensionFileLoader(file.stem, str(file))
    module = module_from_spec(ModuleSpec(file.stem, loader, origin=str(file)))
    loader.exec_module(module)
    return module


def operators(library: str, device: torch.device) -> Any:
    """The library's operators `linear`, `sigmoid_residual` and `scale_batchnorm`; see kernels/binding.cpp."""
    if library == "triton":  # it compiles on first call
        from fuselab.build import triton_operators

        return triton_operators
    return _load(library, capability_of(device) if device.type == "cuda" else None)
