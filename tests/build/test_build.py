import platform
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils.cpp_extension import include_paths

from fuselab.build import KERNELS, libraries

NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.needs("nvcc")


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("binding", ["binding.cpp", "cuda/attention/binding.cpp"])
def test_the_binding_compiles_for_cuda(binding, tmp_path):
    flags = ["-std=c++20", "-DUSE_CUDA", "-DTORCH_EXTENSION_NAME=test", *(f"-I{path}" for path in include_paths())]
    done = subprocess.run(
        [NVCC, *flags, f"-I{KERNELS}", "-c", KERNELS / binding, "-o", tmp_path / "o"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_cache_key_follows_headers_and_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(libraries, "KERNELS", shutil.copytree(KERNELS, tmp_path / "kernels"))
    folders = [libraries.folder_of("standard", None), libraries.folder_of("standard", None)]
    with (tmp_path / "kernels/cpu/common/tile.h").open("a") as header:
        header.write("\n")
    folders.append(libraries.folder_of("standard", None))
    monkeypatch.setattr(libraries, "CPU_FLAGS", [*libraries.CPU_FLAGS, "-g"])
    folders.append(libraries.folder_of("standard", None))
    assert folders[0] == folders[1] and len(set(folders)) == 3


@pytest.mark.parametrize("tile", sorted({"AVX512", "AVX2", "DEFAULT"} - {torch.backends.cpu.get_cpu_capability()}))
@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere the native build is the portable one")
@pytest.mark.slow
def test_the_other_cpu_tiles_are_accurate_too_and_build_past_a_stale_lock(tile, tmp_path):
    """Each is built with the instructions that this processor has, and the portable one for plain x86-64.

    Data with a wide range is left out. It is for the GPU's fallback, and passes through a CPU's tile like any other.
    """
    panel = shutil.copytree(KERNELS, tmp_path / "kernels") / "cpu/common/panel.h"
    text, count = re.subn(r"defined\(__(AVX512|AVX2)F?__\)", lambda test: str(int(test[1] == tile)), panel.read_text())
    assert count == 2
    panel.write_text(text)
    code = """
import pathlib, pytest, sys
from fuselab.build import libraries
libraries.KERNELS, libraries.CPU_FLAGS[0] = pathlib.Path(sys.argv[2]), sys.argv[3]
libraries.folder_of("tuned", None).mkdir(parents=True, exist_ok=True)
(libraries.folder_of("tuned", None) / "lock").touch()
chosen = ["-m", "not gpu", "-k", "not (very_different_size or underflow or huge_tiny)"]
sys.exit(pytest.main([sys.argv[1], "-q", "-x", *chosen, "-p", "no:cacheprovider"]))
"""
    target = "-march=x86-64" if tile == "DEFAULT" else "-march=native"
    arguments = [__file__.replace("test_build", "test_tuned"), tmp_path / "kernels", target]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-2000:]


@needs_nvcc
def test_a_generated_kernel_is_built_with_the_host_compiler_that_cc_names(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent-gcc"))
    (tmp_path / "epilogue.cu").touch()
    with pytest.raises(RuntimeError, match="absent-gcc"):
        libraries.compile_generated(tmp_path / "epilogue.cu", tmp_path / "epilogue.so", None, 90)
