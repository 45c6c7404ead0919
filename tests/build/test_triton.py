"""The Triton kernels compile for Ampere and for Hopper, which takes no GPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
# A CPU build of torch comes without Triton. CI installs it here, off the path, since Dynamo imports it if it can.
SET_ASIDE = Path(__file__).parents[2] / "build/triton"
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # that a block may have. sm_86 takes sm_80's tiles, and has the least


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The kernels that the operators launch, by the GPU's capability."""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    if not find_spec("triton"):
        if not SET_ASIDE.exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Triton")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SET_ASIDE)]))
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), *map(str, SHARED_BYTES)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return {int(capability): kernels for capability, kernels in json.loads(done.stdout).items()}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits_in_shared_memory(compiled, capability):
    kernels = compiled[capability]
    assert {kernel["name"] for kernel in kernels} == {"split_rows", "gemm", "merge", "normalise"}
    assert all(f".target sm_{capability}" in kernel["ptx"] for kernel in kernels)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_BYTES[capability]


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_the_gemm_runs_on_the_fp16_tensor_cores_and_its_fallback_on_the_fp64_ones(compiled, capability, instruction):
    launches = [kernel["ptx"] for kernel in compiled[capability] if kernel["name"] == "gemm"]
    assert len(launches) == 4
    assert all(instruction in first and ".f32.f16.f16" in first for first in launches[::2])
    assert all(".f64.f64.f64.f64" in second for second in launches[1::2])
