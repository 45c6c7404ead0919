"""GCC passes over a precompiled header that does not fit without a word, so only its trace shows that one is used."""

import re
import subprocess

import pytest
from torch.utils.cpp_extension import load

from fuselab.build import extensions

SMALL_HEADER = "c10/macros/Macros.h"  # torch/extension.h takes a minute


@pytest.mark.parametrize(("flags", "used"), [([], "plain"), (["-O3"], "optimised"), (["-O2", "-ffast-math"], None)])
def test_an_extension_uses_the_precompiled_header_that_fits_its_flags(tmp_path, monkeypatch, capfd, flags, used):
    monkeypatch.setattr(extensions, "HEADER", SMALL_HEADER)
    monkeypatch.setenv("CPATH", "")
    headers = tmp_path / "headers"
    extensions.precompile_header(headers, optimised=False)
    extensions.precompile_header(headers, optimised=True)
    extensions.prefer_headers(headers)
    source = tmp_path / "mine.cpp"
    source.write_text(f"#include <{SMALL_HEADER}>\n#include <{SMALL_HEADER}>\nC10_EXPORT int one() {{ return 1; }}\n")
    load("mine", str(source), [*flags, "-H"], build_directory=str(tmp_path), is_python_module=False, verbose=True)
    taken = [line.rpartition("/")[2] for line in capfd.readouterr().out.splitlines() if line.startswith("! ")]
    assert taken == ([used] if used else [])


@pytest.mark.needs("nvcc")
def test_only_the_pass_for_the_gpu_goes_without_the_whole_header(tmp_path, monkeypatch):
    """Small headers stand in for torch's. Each says which passes read it."""
    (tmp_path / "torch").mkdir()
    for name in ("extension", "types", "version"):
        said = f"#ifdef __CUDA_ARCH__\n#warning GPU:{name}\n#else\n#warning host:{name}\n#endif\n"
        (tmp_path / "torch" / f"{name}.h").write_text(said)
    (tmp_path / "mine.cu").write_text("#include <torch/extension.h>\n")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "")
    monkeypatch.setenv("CPATH", "")
    extensions.prefer_headers(tmp_path)
    extensions.shorten_the_device_pass()
    done = subprocess.run(["nvcc", "-c", "mine.cu"], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert set(re.findall(r"#warning (\S+)", done.stderr)) == {"GPU:types", "GPU:version", "host:extension"}
