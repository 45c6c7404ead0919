"""Finds the headers and libraries that a compiled solution may ask for beside the CUDA toolkit's."""

import os
import site
from pathlib import Path

from fuselab.formats.sol import schema

CUTLASS_VARIABLE = "CUTLASS_DIR"
HEADER_OF = {"cutlass": "cutlass/cutlass.h", "cudnn": "cudnn.h"}  # by the name of a language or a dependency


def _in_wheels(pattern: str) -> list[Path]:
    """Searches NVIDIA's wheels, which a build of torch for CUDA brings along."""
    return sorted(path for packages in site.getsitepackages() for path in Path(packages, "nvidia").glob(pattern))


def libraries_of(spec: schema.Spec) -> list[str]:
    """Names the libraries with headers of their own that a solution says it uses."""
    named = {*spec.every_language, *(name.lower() for name in spec.dependencies)}
    return [library for library in HEADER_OF if library in named] if spec.is_compiled else []


def include_folders(library: str) -> list[Path]:
    """Lists the folders that give a library's headers. It is empty if the library is not installed."""
    if library == "cutlass":
        home = Path(os.environ.get(CUTLASS_VARIABLE, "/usr/local/cutlass")).absolute()
        options = [[home / "include", home / "tools/util/include"]]
    else:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
        system = [toolkit, Path("/usr/include"), *Path("/usr/include").glob("*-linux-gnu")]
        options = [[folder] for folder in (*_in_wheels("*/include"), *system)]
    return next((folders for folders in options if (folders[0] / HEADER_OF[library]).is_file()), [])


def linker_flag(flag: str) -> str:
    """Points `-lNAME` at the library that torch itself loads, if that is a wheel's. No linker would find it there."""
    found = _in_wheels(f"*/lib/lib{flag[2:]}.so.*") if flag.startswith("-l") and flag[2:].isalnum() else []
    return str(found[0]) if found else flag
