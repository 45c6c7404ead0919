"""The main process's handle on one worker: it sends a task, keeps the time limits, and ends the worker."""

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path
from typing import Any

from fuselab.runtime.blame import Failure, LastState
from fuselab.runtime.forkserver import ForkServer, search_path
from fuselab.runtime.heartbeat import Activity, Heartbeat
from fuselab.runtime.serving import Answer, Done, Raised, Refused, Start
from fuselab.spec.errors import UsageError
from fuselab.verdicts.endings import TimedOut

__all__ = ["Failure", "Limits", "Worker"]

POLL_S = 0.1
EXIT_S = 60  # for a worker that was killed to be gone
EXIT_CODE_S = 5  # for the exit code of one whose pipe has closed
EXIT_CODE_BYTES = 16
HARNESS_S = 900  # the least time limit on a step of fuselab's own work
KEPT_OUTPUT_BYTES = 2**20  # the end of what a task prints. It is kept in memory, so no variant can fill a disk with it


@dataclass(frozen=True)
class Limits:
    """The time limits on one call of a variant, and on building it."""

    call_s: float
    build_s: float


class Worker:
    """One worker process, which starts when this is made."""

    def __init__(
        self,
        server: ForkServer,
        limits: Limits,
        scratch: Path,
        environment: Mapping[str, str],
        set_up: Callable[[], None],
    ) -> None:
        self.limits = limits
        self.scratch = scratch
        self.environment = dict(environment)
        self.alive = True
        self._stopping = threading.Lock()
        self._exit_code: int | None = None
        self._printed = bytearray()
        self._first_messages = [Start(self.environment, search_path(), Path.cwd()), set_up]
        self._pipe, their_pipe = connection.Pipe()
        self._output, their_output = connection.Pipe(duplex=False)
        os.set_blocking(self._output.fileno(), False)
        with their_pipe, their_output, tempfile.TemporaryFile(dir=scratch, buffering=0) as shared:
            shared.write(bytes(ctypes.sizeof(Heartbeat)))
            self.heartbeat = Heartbeat.from_buffer(mmap.mmap(shared.fileno(), 0))
            self._line = server.fork(scratch, [their_pipe.fileno(), their_output.fileno(), shared.fileno()])

    def call(self, task: Callable[[], Any]) -> Any:
        """Runs the task in the worker and returns its result, or raises Failure."""
        self.heartbeat.post(Activity.HARNESS)
        self._signal(signal.SIGCONT)
        try:
            for message in (*self._first_messages, task):
                self._pipe.send(message)
            self._first_messages = []
            self._await_answer()
            answer: Answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            connection.wait([self._line], EXIT_CODE_S)  # the pipe closes a moment before the exit code is there
            state = self._end()
            raise state.died(self._exit_code) from None
        if isinstance(answer, Refused):
            raise UsageError(answer.message)
        if isinstance(answer, Raised):
            raise self._end().raised(answer)
        if not isinstance(answer, Done):
            raise self._end().failure(answer)
        self._signal(signal.SIGSTOP)  # or a thread that a variant left running would disturb the timing of others
        self._read_output()
        self._printed.clear()
        return answer.result

    def stop(self) -> None:
        """Returns once the worker and all that it started are dead. Another thread may be in `call` meanwhile."""
        with self._stopping:
            if self.alive:
                self.alive = False
                with contextlib.suppress(OSError, ValueError):
                    self._line.shutdown(socket.SHUT_WR)
                    self._line.settimeout(EXIT_S)
                    self._exit_code = int(self._line.recv(EXIT_CODE_BYTES))

    def close(self) -> None:
        """Ends the worker, and frees this process's descriptors for it."""
        self.stop()
        for end in (self._pipe, self._output, self._line):
            end.close()
        self.heartbeat = Heartbeat.from_buffer_copy(self.heartbeat)  # unmaps the shared one

    def _signal(self, number: signal.Signals) -> None:
        """Signals the worker's process group, unless it has ended. Its id may be another's by then."""
        if self.heartbeat.pid and not connection.wait([self._line], timeout=0):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.heartbeat.pid, number)

    def _read_output(self) -> bool:
        """Keeps what the worker has printed, and returns whether it may print more."""
        try:
            chunk = os.read(self._output.fileno(), KEPT_OUTPUT_BYTES)
        except BlockingIOError:
            return True
        self._printed += chunk
        del self._printed[:-KEPT_OUTPUT_BYTES]
        return bool(chunk)

    def _await_answer(self) -> None:
        """Waits until the pipe can be read. It raises EOFError if the worker dies, and Failure at a time limit."""
        watched: list[Any] = [self._pipe, self._line, self._output]
        while True:
            ready = connection.wait(watched, POLL_S)
            if self._pipe in ready:
                return
            if self._line in ready:
                raise EOFError
            if self._output in ready and not self._read_output():
                watched.remove(self._output)
            if overrun := self._overrun():
                raise self._end().failure(overrun)

    def _overrun(self) -> TimedOut | None:
        """Returns the time limit that the worker has passed, if it has. Time in a compiler has a limit of its own."""
        state, limits = self.heartbeat, self.limits
        allowed = {
            Activity.CALL: TimedOut("call", limits.call_s),
            Activity.BUILD: TimedOut("build", limits.build_s),
            Activity.HARNESS: TimedOut("harness", max(limits.build_s, HARNESS_S)),
        }
        limit = allowed[state.activity]
        building_s = state.building_s  # read before `since`, which the worker writes first
        if building_s > limits.build_s:
            return allowed[Activity.BUILD]
        return limit if time.monotonic() - state.since - building_s > limit.limit_s else None

    def _end(self) -> LastState:
        """Ends the worker, and returns what is known of it."""
        self.stop()
        self._read_output()
        return LastState(
            activity=self.heartbeat.activity,
            variant=self.heartbeat.variant.decode(errors="replace"),
            printed=self._printed.decode(errors="replace"),
            scratch=self.scratch,
            environment=self.environment,
        )
