"""The `fuselab` command."""

import argparse
import contextlib
import gc
import importlib
import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from fuselab.spec.errors import INTERRUPTED, UsageError, without_password

BAD_USAGE = 2  # the exit status
OBJECTS_A_COLLECTION = 50_000  # at Python's 700, a third of the time of the imports goes to the garbage collector


class _Argument(NamedTuple):
    """A positional argument."""

    name: str
    shown: str
    meaning: str
    nargs: str | None = None


@dataclass(frozen=True, kw_only=True)
class _Command:
    """What a command takes. The module of its name in `pipelines` runs it."""

    purpose: str
    arguments: Sequence[_Argument] = ()
    example: str | None  # of its overrides; None if it takes none
    has_jobs: bool = False
    has_json: bool = False


FOLDER = _Argument("folder", "DIR", "a sweep folder")
COMMANDS = {
    "sweep": _Command(
        purpose="build, judge and time every variant of your models or the built-in ones; log to MLflow; "
        "write the report",
        arguments=[
            _Argument(
                "models",
                "MODEL.py",
                "a file with Model, get_inputs and get_init_inputs, or a folder of them",
                nargs="*",
            )
        ],
        example="experiment=smoke, 'variants=[eager,tuned]' or batch=[16,128]",
        has_jobs=True,
    ),
    "check": _Command(
        purpose="say which of your kernels are right, why the others are not, and which are fast; it runs their code",
        arguments=[
            _Argument("reference", "REFERENCE.py", "with Model, get_inputs and get_init_inputs"),
            _Argument(
                "candidate", "CANDIDATE", "a file with ModelNew, or a folder of them; give any number", nargs="?"
            ),
        ],
        example="timeout_s=10, precision=tf32, or a size of the reference: batch_size=[16,128]",
        has_jobs=True,
        has_json=True,
    ),
    "bench": _Command(
        purpose="score runs of generated kernels on the problems of KernelBench, SOL-ExecBench or flashinfer-bench, "
        "and say why attempts fail; it runs their code",
        arguments=[
            _Argument(
                "problems", "PROBLEMS", "a folder such as level1, one that holds such folders, or one of definitions"
            ),
            _Argument(
                "run", "RUN", "a folder of level_L_problem_P_sample_S_kernel.py or of solutions; give any number"
            ),
        ],
        example="problems=1-20, shrink=true, workloads=smallest or timed=false",
        has_jobs=True,
        has_json=True,
    ),
    "repeat": _Command(
        purpose="run a sweep, a check or a bench again as its folder records it, into a new one",
        arguments=[FOLDER],
        example="out=again",
    ),
    "compare": _Command(
        purpose="say which rows are faster or slower in NEW, and exit 1 on a regression",
        arguments=[_Argument("old", "OLD", "a sweep folder"), _Argument("new", "NEW", "another")],
        example="threshold=0.05",
        has_json=True,
    ),
    "report": _Command(
        purpose="rebuild results.csv and report.html from a sweep folder",
        arguments=[FOLDER],
        example=None,
    ),
    "profile": _Command(
        purpose="add Nsight Compute's counters to a sweep folder made on this GPU",
        arguments=[FOLDER],
        example="variants=[tuned]",
    ),
    "log": _Command(
        purpose="log a sweep folder to MLflow; a second time adds nothing",
        arguments=[FOLDER],
        example="tracking.uri=http://HOST:PORT",
    ),
    "ui": _Command(
        purpose="serve MLflow on loopback and print a link to the runs",
        example="tracking.port=5001",
    ),
}


def _add_arguments(parser: argparse.ArgumentParser, command: _Command) -> None:
    for argument in command.arguments:
        parser.add_argument(argument.name, metavar=argument.shown, help=argument.meaning, nargs=argument.nargs)
    if command.example:
        parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help=f"key=value, such as {command.example}")
    if command.has_jobs:
        meaning = "make a job of each value in key=a,b; hydra/launcher=submitit_local or submitit_slurm runs them"
        parser.add_argument("-m", "--multirun", action="store_true", help=meaning)
    if command.has_json:
        meaning = "print one JSON object, whose `rows` are keyed as the CSV; all else goes to standard error"
        # It holds the real standard output, from before `main` redirects that.
        parser.add_argument("--json", dest="json_to", action="store_const", const=sys.stdout, help=meaning)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="fuselab", description="Which kernels are right, which are fast, and why.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        _add_arguments(subparsers.add_parser(name, help=command.purpose, description=command.purpose), command)
    arguments, left_over = parser.parse_known_args(argv)
    if left_over:  # argparse leaves over the overrides that follow an option
        if "overrides" not in arguments or any(text.startswith("-") for text in left_over):
            parser.error(without_password(f"unrecognized arguments: {' '.join(left_over)}"))
        arguments.overrides += left_over
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 0 as expected, 1 a finding, 2 bad usage, 130 interrupted."""
    arguments = _parse(argv)
    json_to = getattr(arguments, "json_to", None)
    try:
        with contextlib.redirect_stdout(sys.stderr) if json_to else contextlib.nullcontext():
            pipeline = importlib.import_module(f"fuselab.pipelines.{arguments.command}")
            return pipeline.main(arguments)
    except (UsageError, OSError) as error:
        message = without_password(str(error))
        print(f"fuselab: {message}", file=sys.stderr)
        if json_to:
            print(json.dumps({"error": message, "rows": []}), file=json_to)
        return BAD_USAGE
    except KeyboardInterrupt:
        return INTERRUPTED


def run() -> None:
    """Runs the command line as a program: SIGTERM counts as Ctrl-C, and no process is left behind."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(OBJECTS_A_COLLECTION)
    status = main()
    # multiprocessing's own helpers would otherwise outlive the command by a moment.
    for helper in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            helper.kill()
    gc.freeze()  # or Python would search every object for cycles as it exits
    sys.exit(status)
