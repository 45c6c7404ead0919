"""A process that imports torch once, forks each worker from itself, and ends whatever a worker leaves behind.

multiprocessing's fork server would run the user's main script again in each worker, and loses track of a worker's
detached children.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from fuselab.runtime import serving

PR_SET_PDEATHSIG = 1  # these two are as in prctl(2)
PR_SET_CHILD_SUBREAPER = 36
MOST_DESCRIPTORS = 8
MOST_REQUEST_BYTES = 2**13
NUMBER_BYTES = 16  # of a message on a line
WAKE_UP_BYTES = 4096  # that are read at once. Each stands for a signal
# The server and its workers leave Ctrl-C, SIGTERM and submitit's warning, SIGUSR2, to the main process. A scheduler
# sends them to every process, and a worker that died of one would be recorded as a crash.
BOOTSTRAP = f"""
import json, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
control, sys.path[:], preload = json.loads(sys.argv[1])
from {__name__} import _Server
_Server(control).run(preload)
"""


def _prctl(option: int, value: int) -> None:
    unused = ctypes.c_ulong(0)
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), unused, unused, unused)


def _exit_code(stop: SystemExit) -> int:
    """Gives the status with which Python would exit."""
    if isinstance(stop.code, int):
        return stop.code % 256
    return 0 if stop.code is None else 1


class _Server:
    """The server's own side.

    For each worker it has a `line` to the process that asked for it. That gets the worker's process id on it, shuts it
    to end the worker, and then gets the exit code. A worker may ask for workers too, which end with it.
    """

    def __init__(self, control: int) -> None:
        self.control = socket.socket(fileno=control)
        self.woken, self.waker = socket.socketpair()
        self.selector = selectors.PollSelector()
        self.lines: dict[int, socket.socket] = {}  # by process id
        self.owners: dict[int, int] = {}  # by process id, that of the process that asked for it
        self.scratches: set[Path] = set()

    def run(self, preload: Sequence[str]) -> NoReturn:
        """Imports those modules, and then serves until the main process is gone."""
        gc.disable()  # the imports leave next to no garbage
        for name in preload:
            with contextlib.suppress(Exception):  # the first task that needs it reports the error
                importlib.import_module(name)
        gc.freeze()  # a worker's collections would visit, and so copy, every page that the imports filled
        gc.enable()
        _prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become this process's children, however they were detached
        self.waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.waker.fileno())
        for source in (self.control, self.woken):
            self.selector.register(source, selectors.EVENT_READ)
        while True:
            key, _ = self.selector.select()[0]
            if key.fileobj is self.control:
                self._take_request()
            elif key.fileobj is self.woken:  # a child has ended
                self.woken.recv(WAKE_UP_BYTES)
                self._reap()
            else:  # a worker's line has been shut
                self.selector.unregister(key.fileobj)
                for pid in self._with_its_own(key.data):
                    os.kill(pid, signal.SIGKILL)

    def _with_its_own(self, worker: int) -> list[int]:
        """Lists a worker, and those that it asked for."""
        return [worker, *(pid for pid, owner in self.owners.items() if owner == worker)]

    def _shut_down(self) -> NoReturn:
        """Kills every child, and removes the pools' folders."""
        self.lines.clear()
        self._end_strays()
        for folder in self.scratches:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    def _take_request(self) -> None:
        """Notes a pool's folder, and forks a worker if a line comes with it, and what `serving.serve` takes."""
        request, descriptors, _, _ = socket.recv_fds(self.control, MOST_REQUEST_BYTES, MOST_DESCRIPTORS)
        if not request:  # the main process is done, or dead
            self._shut_down()
        owner, scratch = json.loads(request)
        self.scratches = {folder for folder in self.scratches if folder.exists()}
        self.scratches.add(Path(scratch))
        if descriptors:
            self._fork(owner, *descriptors)

    def _fork(self, owner: int, line: int, *given: int) -> None:
        pid = os.fork()
        if pid == 0:
            self._become_worker(line, given)
        for descriptor in given:
            os.close(descriptor)
        self.lines[pid] = socket.socket(fileno=line)
        self.owners[pid] = owner
        self.selector.register(self.lines[pid], selectors.EVENT_READ, pid)
        with contextlib.suppress(OSError):
            self.lines[pid].send(str(pid).encode())

    def _become_worker(self, line: int, given: Sequence[int]) -> NoReturn:
        """Drops all that belongs to the server, and serves as a worker, in a process group of its own."""
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(line)
            for inherited in (self.control, self.woken, self.waker, *self.lines.values()):
                inherited.close()
            os.setsid()
            _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            _prctl(PR_SET_CHILD_SUBREAPER, 1)  # its orphans are not strays while it lives
            serving.serve(*given)
        except SystemExit as stop:
            code = _exit_code(stop)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _forget(self, worker: int) -> socket.socket:
        """Kills a worker's process group, and returns its line."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGKILL)
        del self.owners[worker]
        line = self.lines.pop(worker)
        with contextlib.suppress(KeyError):
            self.selector.unregister(line)
        return line

    def _reap(self) -> None:
        """Kills whatever each ended worker left behind, and then sends its exit code."""
        for pid in list(self.lines):
            ended, status = os.waitpid(pid, os.WNOHANG) if pid in self.lines else (0, 0)
            if not ended:
                continue
            with contextlib.ExitStack() as lines:
                line, *_ = [lines.enter_context(self._forget(one)) for one in self._with_its_own(pid)]
                self._end_strays()
                with contextlib.suppress(OSError):
                    line.send(str(os.waitstatus_to_exitcode(status)).encode())

    def _end_strays(self) -> None:
        """Kills every child that is no worker. Its own children then become this process's, and are next."""
        while strays := [child.pid for child in psutil.Process().children() if child.pid not in self.lines]:
            for pid in strays:
                os.kill(pid, signal.SIGKILL)
            for pid in strays:
                os.waitpid(pid, 0)


def search_path() -> list[str]:
    """Returns `sys.path` in a form that holds in any working folder."""
    return [str(Path(entry).absolute()) for entry in sys.path]


class Forker:
    """A way to ask a server for workers."""

    def __init__(self, control: socket.socket) -> None:
        self.control = control

    def _request(self, scratch: Path, descriptors: Sequence[int]) -> None:
        socket.send_fds(self.control, [json.dumps([os.getpid(), str(scratch)]).encode()], descriptors)

    def look_after(self, scratch: Path) -> None:
        """Has the server remove that folder, should the main process be killed."""
        self._request(scratch, [])

    def fork(self, scratch: Path, descriptors: Sequence[int]) -> socket.socket:
        """Starts `serving.serve` on those descriptors, and returns the worker's line. `scratch` is looked after."""
        line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._request(scratch, [theirs.fileno(), *descriptors])
        return line


class ForkServer(Forker):
    """The main process's handle on a server. Any thread may use it."""

    def __init__(self, preload: Sequence[str], environment: Mapping[str, str] | None) -> None:
        self.preload = preload
        self.environment = environment
        self.users = 0
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            settings = json.dumps([theirs.fileno(), search_path(), list(self.preload)])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", BOOTSTRAP, settings],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=self.environment,
                start_new_session=True,
            )

    def _request(self, scratch: Path, descriptors: Sequence[int]) -> None:
        """As any forker's, but it starts the server again if something has killed it."""
        with self._lock:
            try:
                super()._request(scratch, descriptors)
            except ConnectionError:
                self.close()
                self._start()
                super()._request(scratch, descriptors)

    def close(self) -> None:
        """Ends the server, and waits until it has cleared up."""
        self.control.close()
        if not self.users:  # it has nothing to clear up, and may still be importing
            self._process.kill()
        self._process.wait()


_servers: dict[object, ForkServer] = {}
_servers_lock = threading.Lock()
os.register_at_fork(after_in_child=_servers.clear)


@contextlib.contextmanager
def shared(preload: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[ForkServer]:
    """Gives a server that has those modules imported. It stays afterwards, so that the next pool starts at once.

    A worker can read the environment that its server started with. By default that is this process's.
    """
    key = (*preload, environment is None)
    with _servers_lock:
        if key not in _servers:
            _servers[key] = ForkServer(preload, environment)
        server = _servers[key]
        server.users += 1
    try:
        yield server
    finally:
        with _servers_lock:
            server.users -= 1


@atexit.register
def stop() -> None:
    """Ends the servers that no pool is using. Any other ends by itself once this process is gone."""
    with _servers_lock:
        unused = [key for key, server in _servers.items() if not server.users]
        for key in unused:
            _servers.pop(key).close()
