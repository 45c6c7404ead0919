"""The `fuselab` command."""

import argparse
import contextlib
import gc
import importlib
import json
import os
import re
import shlex
import signal
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from fuselab import __version__
from fuselab.spec import keys
from fuselab.spec.errors import INTERRUPTED, UsageError, nearest, without_password

BAD_USAGE = 2  # the exit status
HELP_WIDTH = 100
LIKENESS_OF_A_KEY = 0.75  # an option that is this much like a key is taken for a misspelling of it
OVERRIDE_START = re.compile(r"[+~]*[\w.]+=")
OBJECTS_A_COLLECTION = 50_000  # at Python's 700, a third of the time of the imports goes to the garbage collector


class _Argument(NamedTuple):
    """A positional argument."""

    name: str
    shown: str
    meaning: str
    nargs: str | None = None
    is_one_path: bool = True  # or else the command sorts it, and the words after it, into paths and overrides


@dataclass(frozen=True, kw_only=True)
class _Command:
    """What a command takes. The module of its name in `pipelines` runs it."""

    purpose: str
    arguments: Sequence[_Argument] = ()
    overrides: Sequence[keys.Key] = ()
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
                is_one_path=False,
            )
        ],
        overrides=keys.OF_SWEEP,
        has_jobs=True,
    ),
    "check": _Command(
        purpose="say which of your kernels are right, why the others are not, and which are fast; it runs their code",
        arguments=[
            _Argument("reference", "REFERENCE.py", "with Model, get_inputs and get_init_inputs"),
            _Argument(
                "candidate",
                "CANDIDATE",
                "a file with ModelNew, or a folder of them; give any number",
                nargs="?",
                is_one_path=False,
            ),
        ],
        overrides=keys.OF_CHECK,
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
                "run",
                "RUN",
                "a folder of level_L_problem_P_sample_S_kernel.py or of solutions; give any number",
                is_one_path=False,
            ),
        ],
        overrides=keys.OF_BENCH,
        has_jobs=True,
        has_json=True,
    ),
    "repeat": _Command(
        purpose="run a sweep, a check or a bench again as its folder records it, into a new one",
        arguments=[FOLDER],
        overrides=keys.OF_REPEAT,
    ),
    "compare": _Command(
        purpose="say which rows are faster or slower in NEW; exit 1 on a regression, and 3 if one cannot be ruled out",
        arguments=[_Argument("old", "OLD", "a sweep folder"), _Argument("new", "NEW", "another")],
        overrides=keys.OF_COMPARE,
        has_json=True,
    ),
    "report": _Command(
        purpose="rebuild results.csv and report.html from a sweep folder",
        arguments=[FOLDER],
    ),
    "profile": _Command(
        purpose="add Nsight Compute's counters to a sweep folder made on this GPU",
        arguments=[FOLDER],
        overrides=keys.OF_PROFILE,
    ),
    "log": _Command(
        purpose="log a sweep folder to MLflow; a second time adds nothing",
        arguments=[FOLDER],
        overrides=keys.TRACKING,
    ),
    "ui": _Command(
        purpose="serve MLflow on loopback and print a link to the runs",
        overrides=keys.TRACKING,
    ),
}


def _add_arguments(parser: argparse.ArgumentParser, command: _Command) -> None:
    for argument in command.arguments:
        parser.add_argument(argument.name, metavar=argument.shown, help=argument.meaning, nargs=argument.nargs)
    if command.overrides:
        parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="key=value, as listed below")
    if command.has_jobs:
        meaning = "make a job of each value in key=a,b; hydra/launcher=submitit_local or submitit_slurm runs them"
        parser.add_argument("-m", "--multirun", action="store_true", help=meaning)
    if command.has_json:
        meaning = "print one JSON object, whose `rows` are keyed as the CSV; all else goes to standard error"
        # It holds the real standard output, from before `main` redirects that.
        parser.add_argument("--json", dest="json_to", action="store_const", const=sys.stdout, help=meaning)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fuselab", description="Which kernels are right, which are fast, and why.")
    parser.add_argument("--version", action="version", version=f"fuselab {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.purpose,
            description=textwrap.fill(command.purpose, HELP_WIDTH),
            epilog=f"overrides, each with an example:\n{keys.listing(command.overrides)}"
            if command.overrides
            else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        _add_arguments(subparser, command)
    return parser


def _as_override(option: str, following: Sequence[str]) -> str | None:
    """Rewrites `--key value`, `--key=value` or a switch as an override. None if it is not like any key."""
    known = {key.name: key for command in COMMANDS.values() for key in command.overrides}
    typed, _, value = option.lstrip("-").partition("=")
    typed = typed.replace("-", "_")
    next_word = following[0] if following and not following[0].startswith("--") else ""
    by_last_part = {name.rpartition(".")[2]: name for name in known}
    spellings = by_last_part | {name: name for name in known}
    name = spellings.get(nearest(typed.removeprefix("no_"), spellings, LIKENESS_OF_A_KEY) or "")
    if name is None:  # it may be a size in the user's file
        size = value or next_word
        return f"{typed}={size}" if size.isdigit() else None
    if value:
        return f"{name}={value}"
    if known[name].is_switch and next_word not in ("true", "false", "auto"):
        return f"{name}={'false' if typed.startswith('no_') else 'true'}"
    return f"{name}={next_word or known[name].example}"


def _unknown_option(name: str, option: str, words: Sequence[str]) -> UsageError:
    """Makes the error for an option that the command lacks, with the override to write if there is one."""
    following = words[words.index(option) + 1 :] if option in words else []
    override = _as_override(option, following) if COMMANDS[name].overrides else None
    if override:
        return UsageError(f"there is no option {option}; settings are overrides, so write {shlex.quote(override)}")
    return UsageError(f"there is no option {option}; `fuselab {name} --help` lists what it takes")


def _looks_like_an_override(word: str) -> bool:
    return bool(OVERRIDE_START.match(word)) and not os.path.lexists(word)


def _refuse_misplaced_override(arguments: argparse.Namespace, words: Sequence[str]) -> None:
    """Refuses an override that stands where a path must."""
    for argument in COMMANDS[arguments.command].arguments:
        if not argument.is_one_path or not _looks_like_an_override(getattr(arguments, argument.name)):
            continue
        in_order = sorted(words, key=_looks_like_an_override)
        if in_order == list(words):
            raise UsageError(f"{argument.shown} is missing: give it before the overrides")
        raise UsageError(f"the arguments are swapped, for overrides come last: fuselab {shlex.join(in_order)}")


def _refuse_late_command(words: Sequence[str]) -> None:
    """Refuses a command's name that follows its arguments."""
    name = next((word for word in words if word in COMMANDS), None)
    if name and words[0] != name and not words[0].startswith("-"):
        others = list(words)
        others.remove(name)
        raise UsageError(
            f"the arguments are swapped, for the command comes first: fuselab {shlex.join([name, *others])}"
        )


def _take_left_over(arguments: argparse.Namespace, left_over: Sequence[str], words: Sequence[str]) -> None:
    """Adds the overrides that follow an option, which argparse leaves over, and refuses anything else."""
    for word in left_over:
        if word.startswith("-"):
            raise _unknown_option(arguments.command, word, words)
        if "overrides" not in arguments:
            raise UsageError(f"`fuselab {arguments.command}` takes nothing more, but was given {word}")
        arguments.overrides.append(word)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status.

    That is 0 as expected, 1 a finding, 2 bad usage, 3 a comparison that could not tell, and 130 interrupted.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    json_to = None
    try:
        _refuse_late_command(words)
        arguments, left_over = _parser().parse_known_args(words)
        json_to = getattr(arguments, "json_to", None)
        _take_left_over(arguments, left_over, words)
        _refuse_misplaced_override(arguments, words)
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
