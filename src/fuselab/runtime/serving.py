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
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from fuselab.runtime import heartbeat
from fuselab.runtime.heartbeat import Activity, Heartbeat
from fuselab.spec.errors import UsageError
from fuselab.spec.files import Source
from fuselab.verdicts.endings import Halt

MESSAGE_CHARACTERS, SHOWN_CHARACTERS = 2**20, 1000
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


def is_users(file: str) -> bool:
    return not file.startswith((PACKAGE, *LIBRARIES))


def _described(error: BaseException) -> Raised:
    """Where a variant is to blame, the traceback has only the frames of the user's own code."""
    told = traceback.TracebackException.from_exception(error)
    files = [frame.filename for frame in told.stack]
    innermost = told.stack[-1].name
    callers = [file for file in files if file.startswith(PACKAGE) or is_users(file)]
    # The experiment for races also copies tensors during a watched call.
    in_harness = heartbeat.current.activity == Activity.HARNESS or callers[-1] == f"{PACKAGE}judge/stateful.py"
    if not in_harness:
        told.stack[:] = [frame for frame in told.stack if is_users(frame.filename)]
    frames = "".join(["Traceback (most recent call last):\n", *told.stack.format()]) if told.stack else ""
    own = next(filter(is_users, reversed(files)), None)
    missing = Path(str(error.filename)) if isinstance(error, FileNotFoundError) and error.filename else None
    return Raised(
        f"{type(error).__name__}: {told}"[:MESSAGE_CHARACTERS],
        frames + "".join(told.format_exception_only())[:SHOWN_CHARACTERS],
        in_harness,
        Source(own, "".join(linecache.getlines(own))) if own else None,
        os.path.relpath(missing) if missing and missing.absolute().is_relative_to(Path.cwd()) else "",
        isinstance(error, IndexError) and innermost == "_get_cuda_arch_flags",
    )


def _answer(pipe: Connection) -> None:
    task = pipe.recv()
    try:
        pipe.send(("done", task()))
    except UsageError as error:
        pipe.send(("refused", str(error)))
    except Halt as halt:
        detail = _described(halt.__cause__).traceback if halt.__cause__ else halt.ending.detail
        pipe.send(("halted", replace(halt.ending, detail=detail)))
    except Exception as error:
        pipe.send(("raised", _described(error)))


def serve(tasks: int, output: int, shared: int) -> None:
    """The arguments are descriptors: of the connection, of the pipe for what it prints, and of its heartbeat."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    heartbeat.current = Heartbeat.from_buffer(mmap.mmap(shared, 0))
    heartbeat.current.pid = os.getpid()
    os.close(output)
    os.close(shared)
    os.set_inheritable(tasks, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)  # so that a segmentation fault has a line too
    pipe = Connection(tasks)
    environment, sys.path[:], folder = pipe.recv()  # the server's own may be older
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    pipe.recv()()
    while True:
        _answer(pipe)
