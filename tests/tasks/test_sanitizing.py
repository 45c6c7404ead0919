import os
import subprocess
from functools import partial

import pytest

from attempts import LINEAR, write
from cases import candidate_in, reference_case
from fuselab.formats.kernelbench import files
from fuselab.judge.policy import TIMED
from fuselab.run.examiner import suggests_a_bad_access
from fuselab.runtime.process import Limits
from fuselab.runtime.sandbox import Terms
from fuselab.spec.files import Source
from fuselab.tasks import remote, sanitizing
from fuselab.verdicts import endings, findings, fold

CRASHED = endings.BadAddress("CUDA error: an illegal memory access was encountered")
CAUSE = fold.verdict_of([CRASHED]).cause
KERNEL = "__global__ void finish(float* y) {\n  y[threadIdx.x + 64] = 1;\n}\n"


def log_of(*places):
    first, *callers = places
    lines = [
        "COMPUTE-SANITIZER",
        "Invalid __global__ write of size 4 bytes",
        f"    at store(float *, int)+0xb0{first}",
        "    by thread (3,0,0) in block (1,0,0)",
        "    Access to 0x7f00 is out of bounds",
        *(f"        Device Frame: finish(float *)+0x30{caller}" for caller in callers),
        "    Saved host backtrace up to driver entry point at kernel launch time",
        "        Host Frame: forward in my attempt.py:1",
        "",
        "ERROR SUMMARY: 48 errors",
    ]
    return "".join(f"========= {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("places", "where"),
    [
        ([" in cuda.cu:4"], "at line 4 of my attempt.py: `y[threadIdx.x + 64] = 1;`."),
        ([" in atomics.hpp:110", " in /old/folder/cuda.cu:4"], "at line 4 of my attempt.py"),
        ([" in my attempt.py:1"], "at line 1 of my attempt.py: `import torch`."),
        ([" in beside.cu:2"], "at line 2 of beside.cu: `y[threadIdx.x + 64] = 1;`."),
        ([""], "in a kernel whose source is not the candidate's"),
    ],
    ids=["inline", "through a header", "triton", "a file of its own", "no line numbers"],
)
def test_the_first_error_is_placed_in_the_candidates_own_source(tmp_path, places, where):
    source = Source(str(tmp_path / "my attempt.py"), f'import torch\nKERNEL = """\n{KERNEL}"""\n')
    (built := tmp_path / "built/extension").mkdir(parents=True)
    (built / "cuda.cu").write_text(f"#include <cuda.h>\n\n{KERNEL}")
    (tmp_path / "beside.cu").write_text(KERNEL)
    (tmp_path / "my attempt.py").write_text(source.text)
    found = fold.verdict_of([CRASHED, sanitizing.first_error(log_of(*places), source, built.parent)])
    assert found.cause.startswith(f'{CAUSE} compute-sanitizer reports "Invalid __global__ write of size 4 bytes"')
    assert where in found.cause and "by thread (3,0,0)" in found.detail and "host" not in found.detail.lower()


def test_a_device_that_the_tool_refuses_leaves_the_verdict_and_a_note(tmp_path):
    log = "========= COMPUTE-SANITIZER\n========= Error: Device not supported\n========= ERROR SUMMARY: 1 error\n"
    found = fold.verdict_of([CRASHED, sanitizing.first_error(log, Source("a.py", ""), tmp_path)])
    assert found.cause == CAUSE and "Device not supported" in found.notes[0]


def test_only_a_fault_on_the_device_is_worth_the_run():
    stray = findings.StrayWrite(shape=(4,), bytes=4, perhaps_further=False)
    others = endings.Crashed("KeyError: 'cuda'"), findings.EarlyRead()
    assert suggests_a_bad_access([CRASHED]) and suggests_a_bad_access([stray])
    assert not any(suggests_a_bad_access([other]) for other in others)


def test_the_tool_is_stopped_at_its_first_whole_report_or_else_at_the_limit(tmp_path):
    whole, log = log_of(" in cuda.cu:4"), tmp_path / "log"
    log.write_text(whole)
    sanitizing._run_until_a_report(["sleep", "600"], {}, log, 300)
    log.write_text(whole.partition("by thread")[0])
    with pytest.raises(subprocess.TimeoutExpired):
        sanitizing._run_until_a_report(["sleep", "600"], {}, log, 0.1)


@pytest.mark.slow
def test_the_candidate_is_called_under_the_tool_without_the_caching_allocator(tmp_path, monkeypatch):
    """A stand-in runs the program on the CPU, where the candidate writes the log."""
    (tmp_path / "bin").mkdir()
    (tool := tmp_path / "bin/compute-sanitizer").write_text(
        '#!/bin/sh\nuntil [ "$1" = --log-file ]; do shift; done; export LOG=$2; shift 2; exec "$@"'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    forward = (
        'assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] and "-lineinfo" in os.environ["NVCC_APPEND_FLAGS"]; '
        f'print({log_of(" in attempt.py:2")!r}, file=open(os.environ["LOG"], "w"), flush=True); os.abort()'
    )
    reference, attempts = write(tmp_path, LINEAR, {"attempt": LINEAR.candidate(forward)})
    case, variant = reference_case(files.read_reference(reference)), candidate_in(f"{attempts}/attempt.py")
    with remote.new_pool(Limits(60, 60), Terms(memory_bytes=2**33, disk_bytes=2**30)) as pool:
        task = partial(sanitizing.locate, case, variant, [TIMED], 300)
        found = pool.call_in_sandbox(remote.occupant(case, variant, starts_a_tool=True), findings.Sanitized, task)
    assert "at line 2 of attempt.py: `import torch`" in fold.verdict_of([CRASHED, found]).cause
