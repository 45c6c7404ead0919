"""One candidate cannot hurt the run, and a failure of the machine is not held against it."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from attempts import LINEAR, check
from commands import eventually
from fuselab.runtime import diagnostics
from fuselab.runtime.blame import LastState
from fuselab.runtime.heartbeat import Activity
from fuselab.runtime.process import Failure, Limits
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.runtime.serving import Raised
from fuselab.spec.files import Source
from fuselab.tasks import remote
from fuselab.verdicts import fold

L = LINEAR.candidate
MARK = f"fuselab-test-daemon-{os.getpid()}"
DAEMON = f"""
import subprocess, sys
subprocess.run(["setsid", "--fork", sys.executable, "-c", "import time; time.sleep(600)", "{MARK}"])
"""
BUILD = "from torch.utils.cpp_extension import load, load_inline\n"
CANDIDATES = {
    "says_disk_full": (L("raise OSError(27, 'File too large')"), "crashed", "File too large"),
    "says_interrupted": (L("raise ValueError('ninja: build stopped: interrupted')"), "crashed", "ValueError"),
    "rare_signal": (L("os.kill(os.getpid(), signal.SIGRTMIN + 1)", top="import signal"), "crashed", "signal 35"),
    "meta": (L("return torch.empty(19, 24, device='meta')"), "wrong", "on meta"),
    "chatty": (L(top="for _ in range(50): print('x' * 2**20)"), "correct", ""),
    "reads_input": (L(top="import sys\nassert sys.stdin.read() == ''"), "correct", ""),
    "daemon": (L(top=DAEMON), "correct", ""),
    "daemon_then_dies": (L("os.abort()", top=DAEMON), "crashed", "SIGABRT"),
    "escapes": (L(r"print('\x1b]0\a'); raise ValueError('a\x1b[31m\a\0b' + 'c' * 9999)"), "crashed", "ValueError: ab"),
    'quo"te\\d': (L(), "correct", ""),
    "relative_source": (L(top=f"{BUILD}load('k', ['kernel.cpp'])"), "invalid", "kernel.cpp was not found"),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return check(tmp_path_factory.mktemp("check"), LINEAR, {name: case[0] for name, case in CANDIDATES.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", CANDIDATES)
def test_it_costs_at_most_its_own_row(rows, name):
    verdict, (_, status, cause) = rows[name].verdict, CANDIDATES[name]
    assert (verdict.status, verdict.machine_fault) == (status, False) and cause in verdict.cause
    assert (verdict.cause + verdict.detail).replace("\n", "").isprintable()
    assert bool(rows[name].footprint) == (status == "correct")


@pytest.mark.slow
def test_no_detached_child_outlives_its_worker(rows):
    assert not [process for process in psutil.process_iter(["cmdline"]) if MARK in (process.info["cmdline"] or [])]


@pytest.mark.slow
def test_the_detail_has_the_candidates_line_after_an_exception_and_after_a_signal(rows):
    for name, code in (("escapes", "raise ValueError"), ("daemon_then_dies", "os.abort()")):
        number = next(n for n, line in enumerate(CANDIDATES[name][0].splitlines(), 1) if code in line)
        detail = rows[name].verdict.detail
        assert f'{name}.py", line {number}' in detail and detail.count('File "') == 1


def test_a_builds_first_errors_are_given_with_their_lines_in_the_candidate(tmp_path):
    code = "int f() {\n  return a;\n}\nint g() {\n  return a;\n}\n"
    (generated := tmp_path / "main.cpp").write_text(f"#include <torch/extension.h>\n{code}")
    errors = [f"{generated}:6:10: error: no a\n    6 |   return a;\n      |          ^\nother.h:1: note: so"]
    errors += [f"{tmp_path}/cuda.cu({line}): error: no b" for line in range(1, 8)]
    found = diagnostics.first_errors(
        "\n".join(errors), Source("/mine.py", f'import torch\n\nCODE = """\n{code}"""\n'), tmp_path
    )
    assert found.splitlines()[:2] == ["main.cpp:6:10: error: no a [line 8 of mine.py]", "    6 |   return a;"]
    assert found.endswith("cuda.cu(4): error: no b\n... and 3 more") and "note" not in found


@pytest.mark.parametrize(
    ("activity", "message", "environment", "status"),
    [
        (Activity.BUILD, "RuntimeError: /bin/sh: 1: absent++: not found", {"CXX": "absent++"}, "skipped"),
        (Activity.BUILD, "RuntimeError: c++ a.cpp\na.cpp:1:1: error: no ninja", {}, "build_failed"),
        (Activity.BUILD, "CUDA_HOME environment variable is not set", {"CUDA_VISIBLE_DEVICES": "0"}, "skipped"),
        (Activity.HARNESS, "OutOfMemoryError: CUDA out of memory", {}, "unjudged"),
        (Activity.CALL, "OutOfMemoryError: CUDA out of memory", {}, "out_of_memory"),
    ],
)  # fmt: skip
def test_the_machine_is_blamed_only_for_its_own_failures(tmp_path, activity, message, environment, status):
    state = LastState(activity, "mine", "", tmp_path, os.environ | environment)
    failure = state.raised(Raised(message, "", in_harness=activity == Activity.HARNESS, source=None))
    verdict = fold.verdict_of([failure.ending])
    assert (verdict.status, verdict.machine_fault) == (status, status in ("skipped", "unjudged"))


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["compiler", "cache"])
def test_a_missing_compiler_and_an_unwritable_cache_are_the_machines_fault(tmp_path, monkeypatch, broken):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if broken == "compiler":
        monkeypatch.setenv("CXX", "absent++")
    else:
        (tmp_path / "fuselab").mkdir()
        (tmp_path / "fuselab/candidates").touch()  # permissions would not stop root
    verdict = check(tmp_path, LINEAR, {"a": L(top=f"{BUILD}load_inline('k', '')")}, "trace=false")["a"].verdict
    assert verdict.machine_fault and verdict.cause_kind == "machine" and broken in verdict.cause


UNGUARDED = """
import os, threading
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Limits
from fuselab.runtime.roles import Role, WorkerId

def work():
    with Pool(Limits(60, 60), os.getpid, []) as pool:
        print(pool.call(WorkerId(Role.JUDGE), abs, -7))

print("started")
threading.Thread(target=work).start()
"""


def test_workers_start_from_any_thread_of_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("started\n7\n", "")


def judge(name):
    return WorkerId(Role.JUDGE, name)


def test_a_pool_keeps_nothing_of_the_workers_that_have_ended():
    with remote.new_pool(Limits(60, 60)) as pool:
        server = psutil.Process(pool.call(judge("first"), os.getppid))
        pool.reach(Moment.TURN_ENDED)
        before = psutil.Process().num_fds(), server.num_fds()
        for number in range(5):
            pool.call(judge(f"worker {number}"), print, "hello")
            with pytest.raises(Failure):
                pool.call(judge("dying"), os._exit, 3)
        pool.reach(Moment.TURN_ENDED)
        assert psutil.Process().num_fds() <= before[0]
        eventually(lambda: server.num_fds() <= before[1], 10)  # it closes a worker's line after its last answer
        assert not server.children() and not any(pool.scratch.iterdir())


def test_a_worker_is_paused_between_its_tasks():
    with remote.new_pool(Limits(60, 60)) as pool:
        worker, deadline = psutil.Process(pool.call(judge("one"), os.getpid)), time.monotonic() + 10
        while worker.status() != psutil.STATUS_STOPPED:
            assert time.monotonic() < deadline
        assert pool.call(judge("one"), os.getpid) == worker.pid


@pytest.mark.parametrize(
    ("message", "summary"),
    [
        ("TypeError: f() takes:\n    1. (x: Tensor)\n\nInvoked with: 3", "TypeError: f() takes: 1. (x: Tensor)"),
        ("ValueError: too large.\nMore advice.", "ValueError: too large"),
    ],
)
def test_a_summary_does_not_stop_at_a_colon(message, summary):
    assert diagnostics.summary(message) == summary
