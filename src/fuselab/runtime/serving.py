"""A worker's own side: it runs the tasks that it is sent, and describes the exceptions that end them."""

import faulthandler
import linecache
import mmap
import os
import resource
import site
import socket
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    lacks_a_variable: bool = False  # of the environment


class Start(NamedTuple):
    """A worker's first message: its owner's state, since the fork server's own may be older."""

    environment: dict[str, str]
    search_path: list[str]
    folder: Path
    encode: Callable[["Answer"], bytes]  # for the way back


class Task(NamedTuple):
    """A function to call. Descriptors follow the message, and it is given those."""

    function: Callable[..., Any]
    descriptors: int = 0


@dataclass(frozen=True)
class Done:
    """A task returned."""

    result: Any


@dataclass(frozen=True)
class Refused:
    """A task raised a UsageError."""

    message: str


@dataclass(frozen=True)
class WantsQuiet:
    """A task asks for the command's builds to be paused, or lets them go on. It waits for a reply."""

    wanted: bool


Answer = Done | Refused | Ending | Raised  # to one task. An Ending is that of a Halt


_pipe: Connection | None = None  # to this process's owner, if it is a worker


def _ask_for_quiet(*, wanted: bool) -> None:
    if _pipe:
        _pipe.send(WantsQuiet(wanted))
        _pipe.recv()


@contextmanager
def quiet() -> Iterator[None]:
    """Has the command's builds paused within the block. A sandbox cannot ask for that."""
    _ask_for_quiet(wanted=True)
    try:
        yield
    finally:
        _ask_for_quiet(wanted=False)


def is_users(file: str) -> bool:
    """True for a file that is neither fuselab's, nor Python's, nor an installed package's."""
    return not file.startswith((PACKAGE, *LIBRARIES))


def _is_in_harness(files: Sequence[str]) -> bool:
    """True if an exception with those files on its stack came from fuselab's own work, and not from a variant's."""
    if heartbeat.current.activity == Activity.HARNESS:
        return True
    # The experiment for races also copies tensors during a watched call.
    callers = [file for file in files if file.startswith(PACKAGE) or is_users(file)]
    return callers[-1] == f"{PACKAGE}judge/local_rig.py"


def _missing_file(error: BaseException) -> str:
    """The path that was not found, relative to the working folder, if it lies in that."""
    if not (isinstance(error, FileNotFoundError) and error.filename):
        return ""
    path = Path(str(error.filename))
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else ""


def lacks_a_variable(error: BaseException) -> bool:
    """True if the error comes from looking up an environment variable that is not set."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, KeyError) and frames[-1].filename == "<frozen os>"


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
        lacks_a_variable=lacks_a_variable(error),
    )


def _answer(pipe: Connection, encode: Callable[[Answer], bytes]) -> None:
    """Receives one task, runs it, and sends the answer."""
    task: Task = pipe.recv()
    descriptors: list[int] = []
    if task.descriptors:
        with socket.socket(fileno=os.dup(pipe.fileno())) as carrier:
            _, descriptors, _, _ = socket.recv_fds(carrier, 1, task.descriptors, socket.MSG_CMSG_CLOEXEC)
    try:
        answer = encode(Done(task.function(*descriptors)))  # a result that cannot be encoded raises here too
    except UsageError as error:
        answer = encode(Refused(str(error)))
    except Halt as halt:
        detail = _described(halt.__cause__).traceback if halt.__cause__ else halt.ending.detail
        answer = encode(replace(halt.ending, detail=detail))
    except Exception as error:
        answer = encode(_described(error))
    pipe.send_bytes(answer)


def _adopt(start: Start) -> None:
    sys.path[:] = start.search_path
    os.environ.clear()
    os.environ.update(start.environment)
    os.chdir(start.folder)
    tempfile.tempdir = None  # it follows the environment again


def serve(tasks: int, output: int, shared: int) -> None:
    """Answers tasks until the worker is ended.

    The arguments are descriptors: of the connection, of the pipe for what it prints, and of its heartbeat.
    """
    global _pipe
    os.dup2(output, STDOUT)
    os.dup2(output, STDERR)
    heartbeat.current = Heartbeat.from_buffer(mmap.mmap(shared, 0))
    os.close(output)
    os.close(shared)
    os.set_inheritable(tasks, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)  # so that a segmentation fault has a line too
    pipe = _pipe = Connection(tasks)
    start: Start = pipe.recv()
    _adopt(start)
    while True:
        _answer(pipe, start.encode)
