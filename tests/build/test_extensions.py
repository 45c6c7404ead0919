"""GCC passes over a precompiled header that does not fit without a word, so only its trace shows that one is used."""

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
