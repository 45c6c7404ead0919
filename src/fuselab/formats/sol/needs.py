"""What a solution needs of a machine, and why a given one cannot run it."""

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from fuselab.formats.sol import schema, toolchain
from fuselab.formats.sol.workloads import Unavailable
from fuselab.store.records import Machine
from fuselab.text import printable
from fuselab.verdicts.endings import Ending, Skipped

RUN_ANYWHERE = ("pytorch", "python", "cpp")
MODULES: dict[schema.Language, str] = {
    "triton": "triton",
    "cute_dsl": "cutlass",
    "cutile": "cuda.tile",
    "cudnn_frontend": "cudnn",
    "tilelang": "tilelang",
}
CAPABILITIES = {r"A100": 80, r"L4|L40S?": 89, r"G?H[12]00|H20": 90, r"G?B[123]00": 100}  # by a word in a target's name
REMEDIES = {"cutlass": f"set {toolchain.CUTLASS_VARIABLE}", "cudnn": "install nvidia-cudnn for this CUDA"}


def _capability_of(target: str) -> int:
    """The architecture of a GPU by its name. It is 0 for `LOCAL`, and for any other that is not known."""
    words = re.split(r"[^A-Z0-9]+", target.upper())
    return next((sm for name, sm in CAPABILITIES.items() if any(re.fullmatch(name, word) for word in words)), 0)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _imported_dependencies(spec: schema.Spec, sources: Mapping[str, str]) -> list[str]:
    """Lists the declared dependencies that a source imports at its top level. Others may be named in any way."""
    declared = {re.split(r"[^\w-]", name.lower())[0].replace("-", "_") for name in spec.dependencies}
    own = {part.removesuffix(".py") for path in sources for part in path.split("/")}
    imported = {name for text in sources.values() for name in re.findall(r"^(?:import|from) (\w+)", text, re.M)}
    return sorted(declared & imported - own)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a solution needs. The default is nothing."""

    gpu_language: str = ""  # one that runs only on a GPU
    binding: str = ""  # of compiled code
    targets: tuple[str, ...] = ()  # of compiled code. Their harnesses run Python on any GPU, whatever it names
    modules: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()

    @classmethod
    def of(cls, spec: schema.Spec, sources: Mapping[str, str]) -> "Needs":
        """Reads the needs from a solution's spec, given the text of each of its files."""
        languages = spec.every_language
        gpu_language = next((language for language in languages if language not in RUN_ANYWHERE), "")
        if not spec.is_compiled:
            modules = [MODULES[language] for language in languages if language in MODULES]
            return cls(gpu_language=gpu_language, modules=(*modules, *_imported_dependencies(spec, sources)))
        return cls(
            gpu_language=gpu_language,
            binding=spec.binding or ("tvm-ffi" if spec.language else "torch"),  # each benchmark's default
            targets=tuple(map(printable, spec.target_hardware)) if gpu_language else (),
            libraries=tuple(toolchain.libraries_of(spec)),
        )

    def _of_the_device(self, machine: Machine) -> Ending | None:
        is_interpreted = self.gpu_language == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
        if self.gpu_language and not machine.is_gpu and not is_interpreted:
            return Skipped(f"Its language {self.gpu_language} needs an NVIDIA GPU; run with device=cuda.")
        if (machine.capability or 0) < min(map(_capability_of, self.targets), default=0):
            return Skipped(
                f"It is built only for {' and '.join(self.targets)}, and this GPU is sm_{machine.capability}; "
                "add LOCAL to its target_hardware to try it here."
            )
        return None

    def _of_the_tools(self, machine: Machine) -> Ending | None:
        if self.binding and "c++" not in machine.versions:
            return Unavailable("No C++ compiler was found; install g++, or set CXX.")
        if self.binding and self.gpu_language and "nvcc" not in machine.versions:
            return Unavailable("nvcc was not found; install the CUDA toolkit, or set CUDA_HOME.")
        for module in self.modules:
            if not _is_installed(module):
                return Unavailable(f"It needs the Python module {module}, which is not installed.")
        for library in self.libraries:
            if not toolchain.include_folders(library):
                return Unavailable(f"It needs the headers of {library}, which were not found; {REMEDIES[library]}.")
        return None

    def unmet_by(self, machine: Machine) -> Ending | None:
        """Says why that machine cannot run the solution, if it cannot."""
        if self.binding not in ("", "torch"):
            return Skipped(f"Its binding is {self.binding}, and fuselab builds only those whose binding is torch.")
        return self._of_the_device(machine) or self._of_the_tools(machine)
