import os
import re
import subprocess
import sysconfig

import pytest

from fuselab.build import extensions, slim_headers

TORCH = slim_headers.TORCHS_HEADERS
INCLUDES = [f"-isystem={path}" for path in (TORCH, TORCH / "torch/csrc/api/include")]
HEADER = "#include <torch/extension.h>\n"
BINDINGS = "#include <pybind11/pybind11.h>\n"


def operators_for(folder, text):
    slim_headers.write(folder, text)
    return set(re.findall(r"^#include <ATen/ops/(\w+)\.h>", (folder / "ATen/Functions.h").read_text(), re.M))


@pytest.mark.parametrize(
    ("call", "operator"),
    [
        ("torch::matmul(a, b)", "matmul"),
        ("gelu(x)", "gelu"),
        ("at::relu_(x)", "relu"),
        ("at::addmm_out(y, b, x, w)", "addmm"),
        ("at::conv2d_symint(x, w)", "conv2d"),
        ("at::_softmax(x, 1, false)", "_softmax"),
    ],
)
def test_only_the_operators_that_are_named_are_declared(tmp_path, call, operator):
    assert operators_for(tmp_path, call) - operators_for(tmp_path, "") == {operator}


def test_writing_again_does_not_make_ninja_build_again(tmp_path):
    slim_headers.write(tmp_path, "relu")
    os.utime(tmp_path / "ATen/Functions.h", (1, 1))
    slim_headers.write(tmp_path, "relu")
    assert (tmp_path / "ATen/Functions.h").stat().st_mtime == 1


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))

    def run(name, text, *flags):
        extensions.use_slim_headers(text)
        (tmp_path / name).write_text(text)
        command = ["nvcc", "-std=c++20", *INCLUDES, f"-isystem={sysconfig.get_path('include')}", *flags, name]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.needs("nvcc")
def test_a_launcher_parses_without_most_of_torchs_headers(nvcc):
    text = HEADER + "torch::Tensor f(torch::Tensor x) { return gelu(torch::zeros_like(x) + torch::var(x, 0)); }"
    done = nvcc("launcher.cpp", text, "-c", "-Xcompiler=-fsyntax-only,-H")
    assert done.returncode == 0, done.stderr[-2000:]
    assert "ops/gelu.h" in done.stderr
    assert "ops/conv3d.h" not in done.stderr and "torch/nn.h" not in done.stderr


@pytest.mark.needs("nvcc")
@pytest.mark.parametrize(
    ("text", "error"), [(HEADER + BINDINGS, "poisoned"), (BINDINGS + HEADER, "torch's own header")]
)
def test_bindings_do_not_compile_without_torchs_casters(nvcc, text, error):
    done = nvcc("bindings.cu", text, "-E", "-o", os.devnull)
    assert done.returncode and error in done.stderr
