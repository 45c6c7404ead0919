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
from fuselab.spec.errors import UsageError
from fuselab.verdicts.endings import TimedOut

__all__ = ["Failure", "Limits", "Worker"]

POLL_S, EXIT_S = 0.1, 60
HARNESS_S = 900
KEPT_OUTPUT_BYTES = 2**20  # the end of what a task prints. It is kept in memory, so no variant can fill a disk with it


@dataclass(frozen=True)
class Limits:
    call_s: float
    build_s: float


class Worker:
    def __init__(
        self,
        server: ForkServer,
        limits: Limits,
        scratch: Path,
        environment: Mapping[str, str],
        set_up: Callable[[], None],
    ) -> None:
        self.limits, self.scratch, self.environment = limits, scratch, dict(environment)
        self.alive, self._stopping = True, threading.Lock()
        self._exit_code: int | None = None
        self._printed = bytearray()
        self._first_messages = [(self.environment, search_path(), Path.cwd()), set_up]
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
            outcome, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            connection.wait([self._line], 5)  # the pipe closes a moment before the exit code is there
            raise self._end().died(self._exit_code) from None
        if outcome == "refused":
            raise UsageError(value)
        if outcome == "halted":
            raise self._end().failure(value)
        if outcome == "raised":
            raise self._end().raised(value)
        self._signal(signal.SIGSTOP)  # or a thread that a variant left running would disturb the timing of others
        self._read_output()
        self._printed.clear()
        return value

    def stop(self) -> None:
        """Returns once the worker and all that it started are dead. Another thread may be in `call` meanwhile."""
        with self._stopping:
            if self.alive:
                self.alive = False
                with contextlib.suppress(OSError, ValueError):
                    self._line.shutdown(socket.SHUT_WR)
                    self._line.settimeout(EXIT_S)
                    self._exit_code = int(self._line.recv(16))

    def close(self) -> None:
        self.stop()
        for end in (self._pipe, self._output, self._line):
            end.close()
        self.heartbeat = Heartbeat.from_buffer_copy(self.heartbeat)  # unmaps the shared one

    def _signal(self, number: signal.Signals) -> None:
        if self.heartbeat.pid and not connection.wait([self._line], 0):  # a dead worker's id may be another's by now
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.heartbeat.pid, number)

    def _read_output(self) -> bool:
        """Whether there may be more."""
        with contextlib.suppress(BlockingIOError):
            self._printed += (chunk := os.read(self._output.fileno(), KEPT_OUTPUT_BYTES))
            del self._printed[:-KEPT_OUTPUT_BYTES]
            return bool(chunk)
        return True

    def _await_answer(self) -> None:
        watched: list[Any] = [self._pipe, self._line, self._output]
        while self._pipe not in (ready := connection.wait(watched, POLL_S)):
            if self._line in ready:  # it is dead
                raise EOFError
            if ready and not self._read_output():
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
        self.stop()
        self._read_output()
        state, printed = self.heartbeat, self._printed.decode(errors="replace")
        return LastState(
            state.activity, state.variant.decode(errors="replace"), printed, self.scratch, self.environment
        )
