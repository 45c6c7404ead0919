"""Through ninja, as torch calls it. Listing a file's headers takes nvcc a second, where compiling takes a minute."""

import shutil
import subprocess
import sysconfig

import pytest
from torch.utils import cpp_extension

from fuselab.backends import build, extensions, slim_nvcc

TORCH = "#include <torch/extension.h>\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"#include <torch/types.h>\r\n// no pybind11\r\n/* nor\r\nthis */\r\n{TORCH}#define N 4\n", True),
        (f"#define N 4\n{TORCH}", False),
        (f'#include "macros.h"\n{TORCH}', False),
        (f"{TORCH}using namespace torch;\n", False),
        (f"{TORCH}PYBIND11_MODULE(name, m) {{}}\n", False),
        (f"{TORCH}auto f = torch::nn::functional::relu;\n", False),
        (f"// {TORCH}#include <cuda.h>\n", False),
    ],
)
def test_which_files_are_tried_with_the_slim_header(source, expected):
    assert slim_nvcc.may_be_slim(source) == expected


@pytest.fixture
def compile_with_ninja(tmp_path):
    """nvcc is called through a path with a space and a dollar sign."""
    build.make_tools_findable()
    (nvcc := tmp_path / "a $tool").write_text(f'#!/bin/sh\nexec {shutil.which("nvcc")} "$@"\n')
    nvcc.chmod(0o755)
    headers = " ".join(f"-isystem {path}" for path in [*cpp_extension.include_paths(), sysconfig.get_path("include")])
    (tmp_path / "build.ninja").write_text(
        f"nvcc = {extensions.wrapped(str(nvcc))}\n"
        f"rule list\n  command = $nvcc {headers} -std=c++20 -M $in\nbuild out: list cuda.cu\n"
    )
    (tmp_path / "binding.h").write_text("#include <pybind11/pybind11.h>\n")

    def run(source):
        (tmp_path / "cuda.cu").write_text(source)
        return subprocess.run(["ninja"], cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.needs("nvcc")
@pytest.mark.parametrize(
    ("rest", "whole"),
    [("", False), ('#include "binding.h"\n', True), ("#ifndef PY_VERSION\n#error\n#endif\n", True)],
    ids=["tensors alone", "pybind11 through a header", "another name that is missing"],
)
def test_a_file_gets_the_whole_header_only_if_it_needs_it(compile_with_ninja, rest, whole):
    done = compile_with_ninja(TORCH + rest)
    assert done.returncode == 0 and "torch/types.h" in done.stdout and "error:" not in done.stdout
    assert ("torch/python.h" in done.stdout) == whole


@pytest.mark.slow
@pytest.mark.needs("nvcc")
def test_an_error_is_shown_once(compile_with_ninja):
    done = compile_with_ninja(f"{TORCH}#include <not_there.h>\n")
    assert done.returncode and done.stdout.count("not_there.h: No such file") == 1
