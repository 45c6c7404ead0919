"""A failure costs its own row, is blamed on the right variant, and the sweep goes on."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from cases import built_in_case
from commands import eventually
from fuselab.plan.cases import CasePlan
from fuselab.run.prepare import prepare
from fuselab.run.progress import Progress
from fuselab.run.runner import CaseRunner
from fuselab.run.seats import Seat
from fuselab.run.timer import Timer
from fuselab.run.truths import TruthStore
from fuselab.runtime.process import Limits
from fuselab.runtime.roles import Role, WorkerId
from fuselab.spec import config
from fuselab.store.folder import SweepFolder
from fuselab.tasks import remote
from fuselab.variants import Variant
from fuselab.variants.registry import VARIANTS
from misbehaving import slow_first_call, slow_gemm, variant


@pytest.fixture
def run(tmp_path):
    def run(*variants, shape=(5, 7, 9), timeout_s=30):
        settings = config.load(["timing.budget_s=0.02", "trace=false"])
        planned = CasePlan(built_in_case(shape=shape), (*variants, VARIANTS["eager"]))
        with remote.new_pool(Limits(timeout_s, 120)) as pool:
            machine = pool.call(WorkerId(Role.MACHINE), remote.machine.describe, "cpu")
            unbuilt = {}
            if any(one.library for one in variants):
                unbuilt = prepare(pool, [planned], machine, Progress(), traced=False).failures
            timer = Timer(pool, settings, SweepFolder(tmp_path), nullcontext)
            truths = TruthStore(pool.scratch, most_bytes=0)
            runner = CaseRunner(pool, settings, (), machine, Progress(), truths, timer, Seat("cpu"), unbuilt)
            rows = {row.variant: row for row in runner.rows(planned, is_last=False)}
        assert len(rows) == len(variants) + 1
        assert rows["eager"].verdict.status == "correct" and rows["eager"].timing
        return rows

    return run


def outcome(row):
    return f"{row.verdict.status}: {row.verdict.cause}"


def test_each_kind_of_failure_gets_its_status_and_cause(run):
    expected = {
        "segfault": "crashed: Its process was ended by SIGSEGV.",
        "abort": "crashed: Its process was ended by SIGABRT.",
        "exit": "crashed: Its process exited with status 3.",
        "raise": "crashed: It raised ValueError",
        "allocate": "out_of_memory: It ran out of memory",
    }
    rows = run(*map(variant, expected))
    for act, start in expected.items():
        assert outcome(rows[f"{act}_0"]).startswith(start)
        assert rows[f"{act}_0"].timing is None


@pytest.mark.parametrize("after", [0, 3], ids=["while judged", "while timed"])
def test_a_hang_is_ended_with_the_processes_that_it_started(run, after):
    rows = run(variant("hang", after), timeout_s=1)
    assert outcome(rows[f"hang_{after}"]) == "timeout: A call took longer than timeout_s=1."
    assert not [p for p in psutil.process_iter(["cmdline"]) if "fuselab-test-child" in (p.info["cmdline"] or [])]


KILLED_WITH_AN_IDLE_WORKER = """
import os, signal
from fuselab.tasks import remote
from fuselab.runtime.process import Limits
from fuselab.runtime.roles import Role, WorkerId
with remote.new_pool(Limits(60, 60)) as pool:
    pool.call(WorkerId(Role.MACHINE), remote.machine.devices, "cpu")
    for number in range(3000):  # so that removing them takes longer than the worker's exit
        (pool.scratch / str(number)).touch()
    print(pool.scratch, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_an_idle_worker_clears_up_after_a_parent_that_was_killed():
    done = subprocess.run([sys.executable, "-c", KILLED_WITH_AN_IDLE_WORKER], stdout=subprocess.PIPE, text=True)
    scratch = Path(done.stdout.strip())
    assert scratch.name.startswith("fuselab-")
    eventually(lambda: not scratch.exists(), 10)


def test_after_a_crash_in_the_joint_timing_each_is_timed_alone(run):
    rows = run(variant("segfault", 3))
    assert rows["segfault_3"].verdict.status == "crashed"
    assert "Timed alone" in rows["eager"].timing.notes[-1] and "segfault_3" in rows["eager"].timing.notes[-1]


def test_a_variant_that_dies_of_anothers_damage_is_not_blamed(run):
    row = run(variant("damage"), variant("suffer"))["suffer_0"]
    assert row.verdict.status == "correct" and "crashed in suffer_0" in row.timing.notes[-1]


def test_the_check_after_timing_catches_drift(run):
    row = run(variant("drift", 4))["drift_4"]
    assert outcome(row).startswith("wrong: After timing") and row.timing is None


@pytest.mark.slow
def test_a_first_call_that_compiles_counts_against_the_build_timeout(run):
    compiling, plain = (Variant(str(flag), "baseline", "", slow_first_call, compiles=flag) for flag in (True, False))
    rows = run(compiling, plain, timeout_s=1, shape=(5, 7, 9))
    assert (rows["True"].verdict.status, rows["False"].verdict.status) == ("correct", "timeout")


@pytest.mark.slow
def test_a_gemm_that_is_far_too_slow_is_skipped_after_a_probe(run):
    row = run(Variant("slow", "manual_gemm", "", slow_gemm), shape=(400, 16384, 400))["slow"]
    assert row.verdict.status == "skipped" and "timing.max_call_s" in row.verdict.cause


@pytest.mark.slow
def test_a_build_failure_gives_the_compilers_first_error(run, tmp_path, monkeypatch):
    (tmp_path / "broken.h").write_text("#error no <such> luck\n")
    compiler = tmp_path / "g++"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *" -c "*) exec c++ -fsyntax-only -xc++ {tmp_path}/broken.h;; esac\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert outcome(run(VARIANTS["fused"])["fused"]).startswith(
        "build_failed: It did not build: broken.h:1:2: error: #error no <such>"
    )


@pytest.mark.slow
def test_torch_compile_does_not_fall_back_to_eager_unnoticed(run, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert "fell back to eager" in outcome(run(VARIANTS["compiled"])["compiled"])
