import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
OURS = ["kns=fuselab", "kne=gemm", "kne=split_rows", "kne=merge", "kne=normalise"]


def sanitize(tool, *families):
    filters = [part for name in OURS for part in ("--kernel-name", name)]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no", *filters]
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or an overrun would land in torch's own pool
    return subprocess.run(
        [*command, sys.executable, Path(__file__).with_name("every_kernel.py"), *families],
        env=os.environ | uncached | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=900,
    )


@pytest.mark.parametrize(
    "families", ["separate_kernels fused_epilogue", "manual_gemm", "tuned", "half batched", "attention"]
)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_it_finds_nothing_in_the_standard_kernels(tool, families):
    done = sanitize(tool, *families.split())
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-1000:]
    assert re.search(r"[1-9]\d* calls", done.stdout) and re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout)


def test_it_does_find_the_shared_memory_that_was_never_sized():
    assert "Invalid __shared__" in sanitize("memcheck", "faulty").stdout
