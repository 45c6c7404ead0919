"""The handle on one worker: it sends a task, keeps the time limits, and ends the worker."""

import contextlib
import ctypes
import mmap
import os
import pickle
import select
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuselab.runtime.blame import Failure, LastState
from fuselab.runtime.forkserver import NUMBER_BYTES, Forker, search_path
from fuselab.runtime.heartbeat import Activity, Heartbeat
from fuselab.runtime.serving import Answer, Done, Raised, Refused, Start, Task, WantsQuiet
from fuselab.sealed import sealed_memory
from fuselab.spec.errors import UsageError
from fuselab.verdicts.endings import Ending, Garbled, TimedOut

__all__ = ["Failure", "Hold", "Limits", "Worker"]

POLL_MS = 100
EXIT_S = 60  # for a worker that was killed to be gone
EXIT_CODE_MS = 5000  # for the exit code of one whose connection has closed
HARNESS_S = 900  # the least time limit on a step of fuselab's own work
KEPT_OUTPUT_BYTES = 2**20  # the end of what a task prints. It is kept in memory, so no variant can fill a disk with it
READ_BYTES = 2**16
LENGTH = struct.Struct("!I")  # before each message, as multiprocessing writes it
Hold = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class Limits:
    """The time limits on one call of a variant, and on building it."""

    call_s: float
    build_s: float


def _readable(descriptors: Sequence[int], timeout_ms: int) -> set[int]:
    """Waits until some of the descriptors can be read or are closed, and returns those."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(timeout_ms)}


class Worker:
    """One worker process, which starts when this is made. It runs only fuselab's code and references."""

    longest_answer = 2**31 - 1  # bytes
    encode: Callable[[Answer], bytes] = staticmethod(pickle.dumps)

    def __init__(self, forker: Forker, limits: Limits, scratch: Path, environment: Mapping[str, str]) -> None:
        self.limits = limits
        self.scratch = scratch
        self.environment = dict(environment)
        self.alive = True
        self._state = threading.RLock()
        self._exit_code: int | None = None
        self._printed = bytearray()
        self._paused_at: float | None = None
        self._paused_s = 0.0  # in this task
        self._unanswered = 0  # tasks whose answers nobody waits for
        self._channel, their_channel = socket.socketpair()
        self._channel.settimeout(limits.build_s)  # for a worker that does not read what it is sent
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        shared = sealed_memory(ctypes.sizeof(Heartbeat))
        try:
            self.heartbeat = Heartbeat.from_buffer(mmap.mmap(shared, 0))
            self._line = forker.fork(scratch, [their_channel.fileno(), their_output, shared])
        finally:
            their_channel.close()
            os.close(their_output)
            os.close(shared)
        self.pid = int(self._line.recv(NUMBER_BYTES) or 0)  # it is 0 if the server has died
        with contextlib.suppress(ConnectionError):  # the first call finds that out
            self._send(Start(self.environment, search_path(), Path.cwd(), self.encode))

    def prepare(self, task: Callable[..., object], descriptors: Sequence[int] = ()) -> None:
        """Starts a task, and does not wait for it. If it fails, the next call does."""
        with contextlib.suppress(ConnectionError):
            self._send_task(task, descriptors)
        self._unanswered += 1

    def call(self, task: Callable[[], Any], quiet: Hold = contextlib.nullcontext) -> Any:
        """Runs the task in the worker and returns its result, or raises Failure.

        `quiet` is held for as long as the task asks for that.
        """
        with contextlib.ExitStack() as held:

            def decode(message: bytes) -> Answer:
                while isinstance(answer := pickle.loads(message), WantsQuiet):
                    held.close()
                    if answer.wanted:
                        held.enter_context(quiet())
                    self._send(None)
                    message = self._receive()
                return answer

            return self._result_of(self._exchange(task, (), decode))

    def _send(self, message: object) -> None:
        data = pickle.dumps(message)
        self._channel.sendall(LENGTH.pack(len(data)) + data)

    def _send_task(self, task: Callable[..., object], descriptors: Sequence[int]) -> None:
        self._send(Task(task, len(descriptors)))
        if descriptors:
            socket.send_fds(self._channel, [b"\0"], descriptors)

    def _begin(self) -> None:
        """Starts the clocks for one task, and lets the worker run."""
        self.heartbeat.post(Activity.HARNESS)
        with self._state:
            self._paused_s = 0.0
            if self._paused_at is None:
                self._signal(signal.SIGCONT)

    def _exchange(
        self, task: Callable[..., Any], descriptors: Sequence[int], decode: Callable[[bytes], Answer]
    ) -> Answer:
        """Sends a task, and returns its answer. It raises Failure if there is none."""
        self._begin()
        try:
            while self._unanswered:
                self._unanswered -= 1
                self._take_prepared(self._receive())
            self._send_task(task, descriptors)
            answer = decode(self._receive())
        except (EOFError, ConnectionError):
            _readable([self._line.fileno()], EXIT_CODE_MS)  # the channel closes a moment before the exit code is there
            state = self._end()
            raise state.died(self._exit_code) from None
        except TimeoutError:
            raise self._end().failure(TimedOut("build", self.limits.build_s)) from None
        self._signal(signal.SIGSTOP)  # or a thread that a variant left running would disturb the timing of others
        return answer

    def _take_prepared(self, message: bytes) -> None:
        """Reads the answer to a task of `prepare`."""
        self._result_of(pickle.loads(message))

    def _result_of(self, answer: Answer) -> Any:
        if isinstance(answer, Refused):
            raise UsageError(answer.message)
        if isinstance(answer, Raised):
            raise self._end().raised(answer)
        if not isinstance(answer, Done):
            raise self._end().failure(answer)
        self._read_output()
        self._printed.clear()
        return answer.result

    def pause(self) -> None:
        """Stops the worker, and its clocks, until `resume`. Another thread may be in `call` meanwhile."""
        with self._state:
            self._paused_at = self._paused_at or time.monotonic()
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Undoes `pause`."""
        with self._state:
            if self._paused_at is not None:
                self._paused_s += time.monotonic() - self._paused_at
                self._paused_at = None
                self._signal(signal.SIGCONT)

    def kill(self) -> None:
        """Has the worker ended, and does not wait for that."""
        with self._state, contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        """Returns once the worker and all that it started are dead. Another thread may be in `call` meanwhile."""
        with self._state:
            if self.alive:
                self.alive = False
                self.kill()
                with contextlib.suppress(OSError, ValueError):
                    self._line.settimeout(EXIT_S)
                    self._exit_code = int(self._line.recv(NUMBER_BYTES))

    def close(self) -> None:
        """Ends the worker, and frees this process's descriptors for it."""
        self.stop()
        self._channel.close()
        self._line.close()
        os.close(self._output)
        self.heartbeat = Heartbeat.from_buffer_copy(self.heartbeat)  # unmaps the shared one

    def _signal(self, number: signal.Signals) -> None:
        """Signals the worker's process group, unless it has ended. Its id may be another's by then."""
        with self._state:
            if self.alive and self.pid and not _readable([self._line.fileno()], 0):
                for send in (os.kill, os.killpg):  # a new worker may not have its group yet
                    with contextlib.suppress(ProcessLookupError):
                        send(self.pid, number)

    def _read_output(self) -> bool:
        """Keeps what the worker has printed, and returns whether it may print more."""
        try:
            chunk = os.read(self._output, READ_BYTES)
        except BlockingIOError:
            return True
        self._printed += chunk
        del self._printed[:-KEPT_OUTPUT_BYTES]
        return bool(chunk)

    def _read(self, count: int) -> bytes:
        """Reads that many bytes from the channel. It raises EOFError if the worker dies, and Failure at a limit."""
        channel, line = self._channel.fileno(), self._line.fileno()
        watched = [channel, line, self._output]
        data = bytearray()
        while len(data) < count:
            ready = _readable(watched, POLL_MS)
            if channel in ready and (chunk := self._channel.recv(min(READ_BYTES, count - len(data)))):
                data += chunk
            elif channel in ready or line in ready:
                raise EOFError
            if self._output in ready and not self._read_output():
                watched.remove(self._output)
            if overrun := self._overrun():
                raise self._end().failure(overrun)
        return bytes(data)

    def _receive(self) -> bytes:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        if length > self.longest_answer:
            raise self._end().failure(Garbled())
        return self._read(length)

    def _clock(self) -> float:
        """The monotonic time, less this task's pauses."""
        with self._state:
            return (self._paused_at or time.monotonic()) - self._paused_s

    def _overrun(self) -> Ending | None:
        """Returns the limit that the worker has passed, if it has. Time in a compiler has a limit of its own."""
        state, limits = self.heartbeat, self.limits
        if state.activity == Activity.WAITING:
            return None
        allowed = {
            Activity.BUILD: TimedOut("build", limits.build_s),
            Activity.HARNESS: TimedOut("harness", max(limits.build_s, HARNESS_S)),
        }
        limit = allowed.get(state.activity, TimedOut("call", limits.call_s))
        building_s = state.building_s  # read before `since`, which the worker writes first
        if building_s - self._paused_s > limits.build_s:
            return allowed[Activity.BUILD]
        return limit if self._clock() - state.since - building_s > limit.limit_s else None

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
