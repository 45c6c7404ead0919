"""A worker's own side: it runs the tasks that it is sent, and describes the exceptions that end them."""

import faulthandler
import linecache
import mmap
import os
import resource
import site
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from fuselab.runtime import heartbeat
from fuselab.runtime.heartbeat import Activity, Heartbeat
from fuselab.spec.errors import UsageError
from fuselab.spec.files import Source
from fuselab.verdicts.endings import Ending, Halt

MESSAGE_CHARACTERS = 2**20  # of an exception's message, that the main process gets
SHOWN_CHARACTERS = 1000  # of it, at the end of a traceback
STDOUT, STDERR = 1, 2  # descriptors
PACKAGE = str(Path(__file__).parents[1]) + os.sep
LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), *site.getsitepackages(), "<frozen ")


@dataclass(frozen=True)
class Raised:
    """An exception, as much of it as the main process needs to place the blame."""

    message: str
    traceback: str
    in_harness: bool  # in fuselab's own work, and not in a variant's
    source: Source | None  # the user's file that was running
    missing_file: str = ""  # a relative path that was not found
    lacks_a_gpu: bool = False  # torch was to build CUDA code, and found no GPU to build it for


class Start(NamedTuple):
    """A worker's first message: the main process's state, since the fork server's own may be older."""

    environment: dict[str, str]
    search_path: list[str]
    folder: Path


class Done(NamedTuple):
    """A task returned."""

    result: Any


class Refused(NamedTuple):
    """A task raised a UsageError."""

    message: str


Answer = Done | Refused | Ending | Raised  # to one task. An Ending is that of a Halt


def is_users(file: str) -> bool:
    """True for a file that is neither fuselab's, nor Python's, nor an installed package's."""
    return not file.startswith((PACKAGE, *LIBRARIES))


def _is_in_harness(files: Sequence[str]) -> bool:
    """True if an exception with those files on its stack came from fuselab's own work, and not from a variant's."""
    if heartbeat.current.activity == Activity.HARNESS:
        return True
    # The experiment for races also copies tensors during a watched call.
    callers = [file for file in files if file.startswith(PACKAGE) or is_users(file)]
    return callers[-1] == f"{PACKAGE}judge/stateful.py"


def _missing_file(error: BaseException) -> str:
    """The path that was not found, relative to the working folder, if it lies in that."""
    if not (isinstance(error, FileNotFoundError) and error.filename):
        return ""
    path = Path(str(error.filename))
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else ""


def _described(error: BaseException) -> Raised:
    """Describes an exception. Where a variant is to blame, the traceback has only the frames of the user's code."""
    described = traceback.TracebackException.from_exception(error)
    stack = described.stack
    files = [frame.filename for frame in stack]
    innermost_function = stack[-1].name
    in_harness = _is_in_harness(files)
    if not in_harness:
        stack[:] = [frame for frame in stack if is_users(frame.filename)]
    frames = "".join(["Traceback (most recent call last):\n", *stack.format()]) if stack else ""
    users_file = next(filter(is_users, reversed(files)), None)
    return Raised(
        message=f"{type(error).__name__}: {described}"[:MESSAGE_CHARACTERS],
        traceback=frames + "".join(described.format_exception_only())[:SHOWN_CHARACTERS],
        in_harness=in_harness,
        source=Source(users_file, "".join(linecache.getlines(users_file))) if users_file else None,
        missing_file=_missing_file(error),
        lacks_a_gpu=isinstance(error, IndexError) and innermost_function == "_get_cuda_arch_flags",
    )


def _answer(pipe: Connection) -> None:
    """Receives one task, runs it, and sends the answer."""
    task = pipe.recv()
    try:
        pipe.send(Done(task()))  # a result that cannot be pickled raises here too
    except UsageError as error:
        pipe.send(Refused(str(error)))
    except Halt as halt:
        detail = _described(halt.__cause__).traceback if halt.__cause__ else halt.ending.detail
        pipe.send(replace(halt.ending, detail=detail))
    except Exception as error:
        pipe.send(_described(error))


def _adopt(start: Start) -> None:
    sys.path[:] = start.search_path
    os.environ.clear()
    os.environ.update(start.environment)
    os.chdir(start.folder)


def serve(tasks: int, output: int, shared: int) -> None:
    """Answers tasks until the worker is ended.

    The arguments are descriptors: of the connection, of the pipe for what it prints, and of its heartbeat.
    """
    os.dup2(output, STDOUT)
    os.dup2(output, STDERR)
    heartbeat.current = Heartbeat.from_buffer(mmap.mmap(shared, 0))
    heartbeat.current.pid = os.getpid()
    os.close(output)
    os.close(shared)
    os.set_inheritable(tasks, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)  # so that a segmentation fault has a line too
    pipe = Connection(tasks)
    _adopt(pipe.recv())
    set_up = pipe.recv()  # only now can its module be imported
    set_up()
    while True:
        _answer(pipe)
