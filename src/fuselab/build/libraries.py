"""Builds a kernel library on first use, into a cache that any number of processes can share.

A library is a folder of kernels, the `common` folder of its back end, and the binding.
"""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
import sys
import sysconfig
from collections.abc import Callable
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

FOLDERS = {"standard": ".", "faulty": "faulty", "tuned": "tuned"}
# Libraries hold the same symbols, and must not see each other's.
HOST_FLAGS = ["-O3", "-fvisibility=hidden"]
# Neither of the last two changes a result; they let loops with a select or a square root vectorise.
CPU_FLAGS = ["-march=native", "-fopenmp", "-fno-trapping-math", "-fno-math-errno"]
# Redundancy elimination would move a call such as expf under a branch, and its loop would not vectorise.
GENERATED_FLAGS = ["-fno-tree-pre"]
DISPATCHER_FLAGS = ["-O2", "-fvisibility=hidden"]
SCRIPTS = sysconfig.get_path("scripts")  # the folder of this environment's programs
_binaries: dict[str, Path] = {}  # of the libraries that this process has loaded
_log = logging.getLogger("fuselab")


def sources(library: str, back_end: str) -> list[Path]:
    """Lists the files of a library's kernels, without the binding."""
    pattern = "*.cu" if back_end == "cuda" else "*.cpp"
    folders = [KERNELS / back_end / name for name in (FOLDERS[library], "common")]
    return [file for folder in folders for file in sorted(folder.glob(pattern))]


def cuda_flags(capability: int) -> list[str]:
    """Returns nvcc's flags for a GPU of that compute capability."""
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
    """Returns the C++ compiler's version line, or None if there is no compiler."""
    text = _cxx("--version")
    return text and text.splitlines()[0]


def nvcc() -> str | None:
    """Returns the path of the nvcc that torch's builder would use, if it has found a toolkit."""
    # Importing it looks for a GPU, which a process that is about to fork must not.
    from torch.utils.cpp_extension import CUDA_HOME

    return CUDA_HOME and f"{CUDA_HOME}/bin/nvcc"


def nvcc_version() -> str | None:
    """Returns nvcc's version line, or None if there is no nvcc."""
    program = nvcc()
    text = program and _output_of(program, "--version")
    return text and text.splitlines()[-1]


def make_tools_findable() -> None:
    """Lets torch's builder find ninja in a venv that is not active, and the headers of conda's CUDA toolkit."""
    if SCRIPTS not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), SCRIPTS])
    program = nvcc()
    if not program:
        return
    searched = os.environ.get("CPATH", "")
    for headers in map(str, Path(program).parents[1].glob("targets/*/include")):
        if headers not in searched:
            os.environ["CPATH"] = os.pathsep.join(filter(None, [searched, headers]))


def _folder(name: str, units: list[Path], target: object) -> Path:
    """Returns the folder for a build. Its name has a hash of everything that the binary depends on."""
    digest = hashlib.sha256(repr((target, cxx_version(), torch.__version__, os.path.realpath(torch.__file__))).encode())
    for file in sorted({*units, *(header for unit in units for header in unit.parent.glob("*.*h"))}):
        digest.update(file.read_bytes())
    return cache_folder() / f"fuselab_{name}_{digest.hexdigest()[:16]}"


def _flags(capability: int | None) -> tuple[list[str], list[str]]:
    """Returns the flags for the host's compiler and for nvcc. No capability means the CPU."""
    if capability is None:
        return HOST_FLAGS + CPU_FLAGS, []
    return [*HOST_FLAGS, "-DUSE_CUDA"], cuda_flags(capability)


def _units(library: str, capability: int | None) -> list[Path]:
    return [KERNELS / "binding.cpp", *sources(library, "cpu" if capability is None else "cuda")]


def folder_of(library: str, capability: int | None) -> Path:
    """Returns the folder in which a library is built for that GPU. No capability means the CPU."""
    flags = _flags(capability)
    # The macros tell what -march=native means on this machine.
    target = nvcc_version() if capability else _cxx(*flags[0], "-dM", "-E", "-xc++", os.devnull)
    files = [*_units(library, capability), KERNELS / "cuda/current_stream.h", KERNELS / "traced/math.h"]
    return _folder(f"{'cuda' if capability else 'cpu'}_{library}", files, (flags, target))


def _build(folder: Path, units: list[Path], **options: Any) -> None:
    """Runs torch's builder in a folder that the caller has locked."""
    from torch.utils import cpp_extension

    # This lock is torch's own. Left by a killed build, it would block for ever.
    (folder / "lock").unlink(missing_ok=True)
    make_tools_findable()
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(folder.name, None)  # or a failure would count as done
    files = [str(unit) for unit in units]
    cpp_extension.load(folder.name, files, extra_include_paths=[str(KERNELS)], build_directory=str(folder), **options)


def _announce(what: str) -> None:
    """Says that a long build begins. As a warning, it is shown even where a program has not set up logging."""
    _log.warning("fuselab is building %s. That can take a minute, and is kept in %s.", what, cache_folder())


def _built(what: str, folder: Path, units: list[Path], **options: Any) -> Path:
    """Returns the shared object, and builds it if need be. Otherwise it writes nothing: the cache may be read-only."""
    done = folder / "built"
    if not done.exists():
        with FileLock(folder / "building"):
            if not done.exists():
                _announce(what)
                _build(folder, units, **options)
                done.touch()
    return folder / f"{folder.name}.so"


def _loaded(what: str, folder: Path, units: list[Path], capability: int | None) -> Any:
    """Builds and loads a library of operators, and returns their namespace."""
    host_flags, device_flags = _flags(capability)
    options = {"extra_cflags": host_flags, "extra_cuda_cflags": device_flags, "is_python_module": False}
    linking = [] if capability else ["-fopenmp"]
    _binaries[folder.name] = _built(what, folder, units, extra_ldflags=linking, **options)
    torch.ops.load_library(str(_binaries[folder.name]))
    return getattr(torch.ops, folder.name)


@functools.cache
def _load(library: str, capability: int | None) -> Any:
    what = f"its {library} kernels for the {'GPU' if capability else 'CPU'}"
    return _loaded(what, folder_of(library, capability), _units(library, capability), capability)


@functools.cache
def attention() -> Any:
    """Builds and loads attention for Hopper, and returns the namespace of its operators."""
    units = sorted(file for file in (KERNELS / "cuda/attention").iterdir() if file.suffix in (".cu", ".cpp"))
    folder = _folder("cuda_attention", units, (_flags(90), nvcc_version(), _headers_digest()))
    return _loaded("its attention kernels", folder, units, 90)


@functools.cache
def _headers_digest() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(KERNELS.rglob("*.*h")))).digest()


def _compile(command: list[str], source: Path, binary: Path, linked_to: Path | None = None) -> None:
    """Compiles one source into a shared object. It includes no torch header, so one short call does it."""
    command = [*command, "-std=c++17", "-shared", f"-I{KERNELS}", str(source)]
    if linked_to:
        command.append(str(linked_to))
    done = subprocess.run([*command, "-o", binary], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{source} does not compile:\n{done.stderr}")


def _made_once(binary: Path, make: Callable[[Path], None]) -> Path:
    """Returns that file. If it is missing, `make` writes it under another name first, in one process only."""
    if not binary.exists():
        with FileLock(binary.with_name("building")):
            if not binary.exists():
                make(binary.with_name("unfinished"))
                binary.with_name("unfinished").replace(binary)
    return binary


def compile_generated(source: Path, binary: Path, linked_to: Path | None, capability: int | None) -> None:
    """Compiles a generated source into a shared object."""
    if capability is None:
        command = [*os.environ.get("CXX", "c++").split(), *HOST_FLAGS, *CPU_FLAGS, *GENERATED_FLAGS, "-fPIC"]
    else:
        make_tools_findable()
        # The binding reads a launch's error from the CUDA runtime, so the two must share theirs.
        command = [nvcc() or "nvcc", *cuda_flags(capability), "-Xcompiler=-fPIC", "-cudart=shared"]
        if host_compiler := os.environ.get("CC"):  # as torch's builder does
            command += ["-ccbin", host_compiler]
    _compile(command, source, binary, linked_to)


def generated(text: str, library: str, device: torch.device) -> Path:
    """Returns the shared object of a generated source, which calls into that library. It is cached by its content."""
    capability = capability_of(device) if device.type == "cuda" else None
    base = operators(library, device).name
    key = hashlib.sha256(_headers_digest() + repr((_binaries[base], GENERATED_FLAGS, text)).encode()).hexdigest()[:16]
    folder = cache_folder() / "epilogues" / key
    source = folder / ("epilogue.cu" if capability else "epilogue.cpp")

    def make(binary: Path) -> None:
        _announce("a kernel with a model's epilogue")
        source.write_text(text)
        compile_generated(source, binary, _binaries[base], capability)

    return _made_once(folder / "epilogue.so", make)


def _plain_library(name: str, source: Path, *headers: Path) -> ctypes.CDLL:
    """Builds and loads one file of plain C++, in about a second. `headers` are those outside its own folder."""
    folder = _folder(name, [source, *headers], None)
    command = [*os.environ.get("CXX", "c++").split(), "-O1", "-fPIC"]
    return ctypes.CDLL(str(_made_once(folder / f"{name}.so", functools.partial(_compile, command, source))))


def rule() -> ctypes.CDLL:
    """Builds and loads the dispatch heuristic by itself."""
    return _plain_library("rule", KERNELS / "nn/rule.cpp", KERNELS / "cpu/tuned/partition.h")


def plans() -> ctypes.CDLL:
    """Builds and loads the tuned CUDA GEMM's choice of a plan by itself. It needs no CUDA."""
    return _plain_library("plans", KERNELS / "cuda/tuned/plan_on_cpu.cpp", KERNELS / "problem.h")


def exported_by(library: str, device: torch.device) -> ctypes.CDLL:
    """Builds and loads a library of operators, and returns the C functions that it exports beside them."""
    return ctypes.CDLL(str(_binaries[operators(library, device).name]))


def dispatcher_sources() -> list[Path]:
    """Lists the files that the dispatcher is built from."""
    return [*KERNELS.glob("nn/*.*"), KERNELS / "stacks.h", KERNELS / "cpu/tuned/partition.h"]


def _dispatcher_folder() -> Path:
    return _folder("dispatch", dispatcher_sources(), (DISPATCHER_FLAGS, sys.version))


def has_dispatcher() -> bool:
    """True if the dispatcher is in the cache, so that loading it builds nothing."""
    return (_dispatcher_folder() / "built").exists()


def dispatcher() -> ModuleType:
    """Builds and imports the Python extension of kernels/nn."""
    file = _built("its dispatcher", _dispatcher_folder(), [KERNELS / "nn/dispatch.cpp"], extra_cflags=DISPATCHER_FLAGS)
    loader = ExtensionFileLoader(file.stem, str(file))
    module = module_from_spec(ModuleSpec(file.stem, loader, origin=str(file)))
    loader.exec_module(module)
    return module


def operators(library: str, device: torch.device) -> Any:
    """Builds and loads a library, and returns the namespace of its operators. kernels/binding.cpp defines them."""
    if library == "triton":  # it compiles on first call
        from fuselab.build import triton_operators

        return triton_operators
    return _load(library, capability_of(device) if device.type == "cuda" else None)
