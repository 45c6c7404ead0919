"""What nvcc makes of every CUDA file. The tensor cores' loops fill the registers, so a small change can spill."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from epilogues import Many, swiglu
from fuselab.build import KERNELS
from fuselab.compiler.export import export
from fuselab.compiler.source import translation_unit
from fuselab.profiling import ptxas

pytestmark = [pytest.mark.slow, pytest.mark.needs("nvcc")]
needs_a_disassembler = pytest.mark.needs("nvdisasm")
FOR_HOPPER_ONLY = ("tuned", "attention")

# The most bytes that a kernel may spill, by the first pattern that its name matches. In the tensor cores' kernels
# nearly all of it is outside the main loops: in an epilogue, or on the way through float64.
SPILL_BUDGETS = {
    r"split_gemm<256": 168,
    r"split_gemm<128, .*WholeBatch": 4,
    r"split_gemm<64, fuselab::Identity": 20,
    r"small_gemm<.*BatchNorm": 28,
    r"KeyAndValueGradients, 128": 1176,
    r"KeyAndValueGradients, 64": 488,
    r"QueryGradient, 128": 584,
    r"Forward, 128": 60,
    r"fused_batchnorm<.*Layout<8, 1024, 8>, true, false>": 108,
    r"normalise_kernel<false": 56,
    r"one_output_gemm<fuselab::Coalesced": 8,
    r"register_gemm<false, fuselab::ScaleBatchNorm": 8,
    r"": 0,
}
# The most loads and stores of local memory in a kernel's main loop. The GEMM has none. Attention has more live values
# than there are registers.
LOOP_BUDGETS = {
    r"KeyAndValueGradients, 128": 53,
    r"KeyAndValueGradients, 64": 2,
    r"QueryGradient, 128": 19,
    r"Forward, 128": 5,
    r"": 0,
}


class Compiled(NamedTuple):
    log: str
    cubin: str


def compile_all(capability, folder):
    def compile_one(file):
        cubin = folder / f"{file.parent.name}-{file.stem}.cubin"
        return Compiled(ptxas.ptxas_log(shutil.which("nvcc"), file, capability, cubin), cubin)

    files = [file for file in KERNELS.rglob("*.cu") if capability == 90 or file.parent.name not in FOR_HOPPER_ONLY]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compile_one, files))


@pytest.fixture(scope="module")
def for_hopper(tmp_path_factory):
    return compile_all(90, tmp_path_factory.mktemp("cubins"))


def main_loops(cubin):
    """The instructions of each kernel's main loop, which is the shortest that has all its wgmmas, by its name."""
    listing = subprocess.check_output(["nvdisasm", "--print-code", cubin], text=True)
    loops = {}
    for mangled, body in re.findall(r"^\.text\.(\w+):\n(.*?)(?=^//-+ \.|\Z)", listing, re.DOTALL | re.MULTILINE):
        lines = body.splitlines()
        products = [number for number, line in enumerate(lines) if "HGMMA" in line]
        if not products:
            continue
        labels = {line.removesuffix(":"): number for number, line in enumerate(lines) if line.startswith(".L")}
        branches = ((number, re.search(r"BRA.*\((\.L\w+)\)", line)) for number, line in enumerate(lines))
        spans = [(labels[found[1]], number) for number, found in branches if found]
        around = [(start, end) for start, end in spans if start < products[0] and end > products[-1]]
        start, end = min(around, key=lambda span: span[1] - span[0])
        loops[subprocess.check_output(["c++filt", mangled], text=True).strip()] = lines[start:end]
    return loops


def local_accesses(lines):
    return sum(bool(re.search(r"\b(LDL|STL)\b", line)) for line in lines)


def over_budget(counts, budgets):
    def budget(name):
        return next(most for pattern, most in budgets.items() if re.search(pattern, name))

    return {name: count for name, count in counts.items() if count > budget(name)}


def assert_clean(compiled):
    log = "".join(one.log for one in compiled)
    assert "warning" not in log.lower() and "serialized" not in log  # the second: wgmma that no longer overlap
    assert len(ptxas.parse(log)) > len(compiled)


def test_every_file_compiles_for_hopper_without_a_warning(for_hopper):
    assert_clean(for_hopper)


def test_the_portable_files_compile_for_turing_without_a_warning(tmp_path):
    assert_clean(compile_all(75, tmp_path))


@pytest.fixture
def with_the_locked_nvcc():
    if "cuda_13.0" not in subprocess.check_output(["nvcc", "--version"], text=True):
        pytest.skip("the budgets are those of nvcc 13.0")


def test_no_kernel_spills_more_than_its_budget(for_hopper, with_the_locked_nvcc):
    kernels = ptxas.parse("".join(one.log for one in for_hopper))
    assert over_budget({name: one.spill_bytes for name, one in kernels.items()}, SPILL_BUDGETS) == {}


@needs_a_disassembler
def test_the_main_loops_keep_out_of_local_memory(for_hopper, with_the_locked_nvcc):
    with_products = [one.cubin for one in for_hopper if re.search("split_gemm|attend", one.log)]
    counts = {name: local_accesses(loop) for cubin in with_products for name, loop in main_loops(cubin).items()}
    assert sum("split_gemm" in name for name in counts) >= 20 and sum("attend" in name for name in counts) == 6
    assert over_budget(counts, LOOP_BUDGETS) == {}


@needs_a_disassembler
def test_the_kernel_for_half_types_spills_nothing_and_moves_a_gates_matrices_in_vectors(tmp_path, with_the_locked_nvcc):
    def gate_in_training(z, _, matrix):
        return swiglu(*z.chunk(2, -1)) + matrix, z

    inputs = torch.ones(4, 8).bfloat16(), torch.ones(4, 16).bfloat16()
    with torch.no_grad():
        (fusion,) = export(Many([gate_in_training], 8, 32).bfloat16(), inputs).stages.fusions
    source, cubin = tmp_path / "half.cu", tmp_path / "half.cubin"
    source.write_text(translation_unit([fusion.program], "tuned", cuda=True))
    compiled = Compiled(ptxas.ptxas_log(shutil.which("nvcc"), source, 90, cubin), cubin)
    assert_clean([compiled])
    spills = [one.spill_bytes for name, one in ptxas.parse(compiled.log).items() if "half_gemm" in name]
    assert spills == [0] * 4
    # Each of the four kernels takes two rows at once. A row loads the matrix, and stores y and both sides of z.
    listing = subprocess.check_output(["nvdisasm", "--print-code", cubin], text=True)
    assert (listing.count("LDG.E.128"), listing.count("STG.E.128")) == (4 * 2, 4 * 2 * 3)


@needs_a_disassembler
def test_a_main_loop_that_uses_local_memory_is_found(tmp_path):
    source = tmp_path / "indexed.cu"
    source.write_text("""
#include "cuda/tuned/ptx.cuh"
__global__ void indexed(float* out, const int* places, int steps) {
  float table[64] = {}, d[32] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    fuselab::ptx::wgmma_from_shared(d, 0, 0, fuselab::ptx::Output::kAdded);
    fuselab::ptx::wgmma_commit();
    fuselab::ptx::wgmma_wait<0>(d);
    table[places[step]] += d[0];
  }
  *out = table[places[0]];
}""")
    ptxas.ptxas_log(shutil.which("nvcc"), source, 90, tmp_path / "indexed.cubin")
    (loop,) = main_loops(tmp_path / "indexed.cubin").values()
    assert local_accesses(loop) == 2
