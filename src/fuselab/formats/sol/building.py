"""Writes a solution's sources into the working folder, and imports or compiles them. Only its own process does so."""

import ctypes
import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from types import ModuleType

import torch

from fuselab.formats.sol import models, schema, toolchain
from fuselab.text import digest

EXTENSION = "benchmark_kernel"  # as in SOL-ExecBench, for a solution that spells out its module's name
DRIVER_FLAG, DRIVER = "-lcuda", "libcuda.so.1"
WITHOUT_OPTIONS = schema.CompileOptions(cuda_cflags=[])  # only options that are given, even as {}, imply fast math
BLACKWELL = (10, 0)


def _written(sources: Mapping[str, str]) -> Path:
    """Writes the sources into a folder that is named after them. A file that is there stays, so nothing is rebuilt."""
    folder = Path.cwd() / "sources" / f"solution_{digest(dict(sources))}"
    for name, text in sources.items():
        path = folder / schema.SourceFile(path=name).path
        if not (path.is_file() and path.read_bytes() == text.encode()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
    return folder


def _model(module: ModuleType, spec: schema.Spec) -> type[models.Solution]:
    function = getattr(module, spec.entry_function, None)
    if not callable(function):
        raise AttributeError(f"{spec.entry_file} has no function {spec.entry_function}, which spec.entry_point names")
    return models.model_of(function, is_passed_outputs=spec.destination_passing_style)


def python_module(written_spec: str, sources: Mapping[str, str]) -> type[models.Solution]:
    """Imports a solution in Python. Its files may import each other by their names, or as parts of one package."""
    spec = schema.Spec.model_validate_json(written_spec)
    folder = _written(sources)
    sys.path[:0] = [str(path) for path in (folder, folder.parent) if str(path) not in sys.path]
    importlib.invalidate_caches()
    return _model(importlib.import_module(".".join([folder.name, *spec.entry_file.with_suffix("").parts])), spec)


def _units(spec: schema.Spec, sources: Mapping[str, str]) -> list[str]:
    """Chooses the files to compile. SOL-ExecBench takes only those at the top, which may include the others."""
    units = [name for name in sources if PurePosixPath(name).suffix in schema.UNITS]
    if spec.language or len(spec.entry_file.parts) > 1:
        return units
    return [name for name in units if "/" not in name]


def _architecture_flags(options: schema.CompileOptions) -> list[str]:
    """Lets code for a B200 use that GPU's own instructions. For any other, torch chooses the architecture."""
    is_chosen = any("-gencode" in flag or "-arch" in flag for flag in options.cuda_cflags)
    if is_chosen or not torch.cuda.is_available() or torch.cuda.get_device_capability() != BLACKWELL:
        return []
    return ["-gencode=arch=compute_100a,code=sm_100a"]


def cpp_extension(written_spec: str, sources: Mapping[str, str], includes: Sequence[str]) -> type[models.Solution]:
    """Builds a solution in C++ or CUDA as an extension of torch's, with its own compile options."""
    from torch.utils import cpp_extension as builder  # a second of imports, which a solution in Python is spared

    spec = schema.Spec.model_validate_json(written_spec)
    folder = _written(sources)
    units = _units(spec, sources)
    if not units:
        raise ValueError(f"it has no source to compile; those end in {', '.join(schema.UNITS)}")
    options = spec.compile_options or WITHOUT_OPTIONS
    with_cuda = spec.every_language != ["cpp"] or any(name.endswith(".cu") for name in units)
    if with_cuda and DRIVER_FLAG in options.ld_flags and torch.cuda.is_available():
        ctypes.CDLL(DRIVER, ctypes.RTLD_GLOBAL)  # a container often has the driver without the link that ld wants
    module = builder.load(
        name=EXTENSION,
        sources=[str(folder / name) for name in units],
        extra_cflags=list(options.cflags),
        extra_cuda_cflags=[*_architecture_flags(options), *options.cuda_cflags],
        extra_ldflags=[toolchain.linker_flag(flag) for flag in options.ld_flags if flag != DRIVER_FLAG],
        extra_include_paths=[str(folder), *includes],
        with_cuda=with_cuda,
    )
    return _model(module, spec)
