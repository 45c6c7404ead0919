"""Every command in the manual gets through make, the parser, the configuration and the planner, as it is printed.

It is stopped where the slow work would begin. The tests of `pipelines` and `tracking` run each command to its end.
"""

import argparse
import contextlib
import functools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from attempts import LINEAR, put
from fuselab import cli
from fuselab.pipelines import stages
from fuselab.plan.planner import Planner
from fuselab.profiling import counters
from fuselab.report import views
from fuselab.tracking import runs, server
from made_up import CPU
from manual import PAGES, ROOT, commands_in

OLD_SWEEP = ROOT / "tests/release/format_1/sweep"
MODEL = ROOT / "examples/models/classifier.py"
# What the reader brings, by the names that the manual has for it.
STAND_INS = {
    "examples": ROOT / "examples",
    **dict.fromkeys(("REFERENCE.py", "reference.py"), ROOT / "examples/gemm_sigmoid/reference.py"),
    **dict.fromkeys(("CANDIDATE", "attempts"), ROOT / "examples/gemm_sigmoid/candidates"),
    "attempt.py": ROOT / "examples/gemm_sigmoid/candidates/torch_in_place.py",
    **dict.fromkeys(("MODEL.py", "models/one.py", "level2/one.py", "bf16/one.py"), MODEL),
    **dict.fromkeys(("PROBLEMS", "problems"), ROOT / "examples/bench/problems"),
    **dict.fromkeys(("RUN", "run"), ROOT / "examples/bench/runs/first"),
}
FOLDERS = ("DIR", "OLD", "NEW", "before", "after", "sweep")  # that an earlier command would have written
# For a command that is only named, and for the words of a synopsis.
LEAST_ARGUMENTS = {"check": ["REFERENCE.py"], "bench": ["PROBLEMS", "RUN"], "compare": ["OLD", "NEW"]}
LEAST_ARGUMENTS |= {name: ["DIR"] for name in ("repeat", "report", "profile", "log")}
PLACEHOLDERS = {"[OVERRIDE...]": "", "ARGS='...'": "", "[DIR=...]": "DIR=DIR", "COMMAND": "check", "$HF_HOME": "."}
COMMANDS = sorted({command for page in PAGES for command in commands_in(page)})


class Accepted(Exception):
    """A command has come to its slow work."""


def accept(*_, **__):
    raise Accepted


class ThisProcess:
    """Stands for a pool. Each new worker would take seconds to import what a model's sizes need."""

    def call(self, _, task, *args, **kwargs):
        return task(*args, **kwargs)

    def each(self, work, items, _):
        return ((item, work(item)) for item in items)

    def reach(self, _):
        """There is no worker to retire."""


def plan_and_accept(launch):
    planned = Planner(launch.experiment, CPU, ThisProcess()).cases()
    assert any(one.variants for one in planned)
    raise Accepted


def words_of(command):
    """Splits a command as a shell would, less its variables, and with all that a synopsis leaves open filled in."""
    for placeholder, example in PLACEHOLDERS.items():
        command = command.replace(placeholder, example)
    command = re.sub(r"(?<= )\[(\S+)\]", r"\1", command).replace("...", "")
    words = []
    for word in shlex.split(re.sub(r"^([A-Z_]+=\S+ )+", "", command)):
        words += sorted(map(str, Path().glob(word))) if word.endswith("/*") else [word]
    return words


def run_fuselab(words):
    given = [word for word in words[1:] if "=" not in word and not word.startswith("-")]
    if not given:
        words = [words[0], *LEAST_ARGUMENTS.get(words[0], []), *words[1:]]
    try:
        assert cli.main(words) == 0
    except SystemExit as stop:  # as after --help
        assert stop.code == 0


@functools.cache
def benchmark():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return runpy.run_path(str(ROOT / "benchmarks/drop_in.py"))["main"]


def run_benchmark(words):
    parse = argparse.ArgumentParser.parse_args
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", lambda parser: accept(parse(parser, words)))
        benchmark()()


def run_python(words):
    match words:
        case ["-P", "-m", "fuselab", *rest]:
            run_fuselab(rest)
        case ["benchmarks/drop_in.py", *rest]:
            run_benchmark(rest)
        case _:  # the tests, the linters and other scripts
            assert all((ROOT / word).exists() for word in words if word.endswith(".py"))


def run_make(words):
    """Runs make for real, with a Python that only prints its arguments, and then takes each such command on."""
    Path("python").write_text("#!/bin/sh\nprintf '%s\\t' python \"$@\"; echo\n")
    Path("python").chmod(0o755)
    command = ["make", "--silent", "--file", ROOT / "Makefile", "DIR=DIR", *words, "PYTHON=./python"]
    readers = {"PATH": os.environ["PATH"]}  # without the variables of a make that runs these tests
    printed = subprocess.run(command, env=readers, capture_output=True, text=True, check=True).stdout
    for line in printed.splitlines():
        if line.startswith("python\t"):
            run_python(line.split("\t")[1:-1])


def check_pip(words):
    """The files and the packages must be the project's. Installing needs a network; .ci/wheel does that."""
    locked = re.findall(r"^([\w.-]+)==", (ROOT / "constraints.txt").read_text().lower(), re.M)
    unnamed = re.sub(r"(-w|-d|--target|--python-version) \S+|-c constraints.txt", "", " ".join(words[1:])).split()
    assert {word for word in unnamed if re.fullmatch(r"[a-z][\w-]*", word)} <= set(locked)


def check_conda(words):
    assert words[:3] == ["env", "create", "-f"] and (ROOT / words[3]).exists()


PROGRAMS = {"fuselab": run_fuselab, "make": run_make, "python": run_python, "pip": check_pip, "conda": check_conda}


@pytest.fixture
def run(tmp_path, monkeypatch, no_grad):
    """Gives a function that runs a command in a reader's folder, up to its slow work."""
    monkeypatch.chdir(tmp_path)
    for name in ("path", "argv"):  # running a user's file changes them
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    put(tmp_path, {"model.py": f"num_groups = 4\n{LINEAR.reference}"})
    for name, target in STAND_INS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(target)
    monkeypatch.setattr(stages, "measure", plan_and_accept)
    for owner, name in ((views, "write"), (runs, "Logger"), (counters, "collect"), (server, "require_servable")):
        monkeypatch.setattr(owner, name, accept)

    def run_one(command):
        for name in FOLDERS:
            if not re.search(rf"out={name}\b", command):
                shutil.copytree(OLD_SWEEP, name)
        program, *words = words_of(command)
        with contextlib.suppress(Accepted):
            PROGRAMS[program](words)

    return run_one


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_of_the_manual_is_accepted(run, command):
    run(command)


@pytest.mark.parametrize(
    "stale",
    [
        "fuselab sweep variants=[gone]",
        "fuselab check examples/gone.py",
        "fuselab check REFERENCE.py shrunk=true",
        "fuselab sweep model.py mode=eval gone=8",
        "fuselab gone",
        "make gone",
        "make sweep ARGS='experiment=gone'",
        "make benchmark ARGS='--only gone'",
        "make test ARGS=tests/gone.py",
        "pip download gone",
    ],
)
def test_a_stale_command_is_not(run, stale):
    with pytest.raises((AssertionError, SystemExit, subprocess.CalledProcessError)):
        run(stale)


def test_every_command_and_every_target_of_make_that_has_help_is_among_them():
    targets = re.findall(r"^(\w+):.*##", (ROOT / "Makefile").read_text(), re.M)
    wanted = {f"fuselab {name}" for name in cli.COMMANDS} | {f"make {name}" for name in targets}
    assert wanted <= {" ".join(command.split()[:2]) for command in COMMANDS}
