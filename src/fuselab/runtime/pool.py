"""Workers by their ids. An id keeps its process while that stays healthy, so a row need not start a CUDA context."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from fuselab.runtime import forkserver
from fuselab.runtime.process import Failure, Hold, Limits, Worker
from fuselab.runtime.roles import RETIRED_AT, Moment, WorkerId
from fuselab.runtime.sandbox import Terms, opening, rights
from fuselab.runtime.sandbox.process import Grounds, Occupant, Sandbox
from fuselab.verdicts.endings import Halt

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
W = TypeVar("W", bound=Worker)


class Pool:
    """Runs tasks in workers. Leaving its `with` block, for whatever reason, ends them all and removes `scratch`."""

    def __init__(
        self, limits: Limits, set_up: Callable[[], None], preload: Sequence[str], terms: Terms | None = None
    ) -> None:
        """Each new worker has the modules of `preload` imported, and first calls `set_up`.

        With `terms`, its sandboxes and those of its workers are confined.
        """
        self.limits = limits
        self.set_up = set_up
        self.preload = preload
        self.terms = terms
        self.max_idle = 2
        self.environment = dict(os.environ)  # of the workers that start from now on
        self.toolchain = ""  # as in `Grounds`
        self.quiet: Hold = nullcontext  # keeps the command's builds from running. A task can ask for it
        self.step: Hold = nullcontext  # wraps all that may use the device: a task, and the retiring of workers
        self._idle: dict[WorkerId, Worker] = {}
        self._busy: set[Worker] = set()
        self._branches: set[Pool] = set()
        self._lock = threading.RLock()
        self._pauses = 0
        self._closed = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            environment = rights.needed_variables(self.environment) if self.terms else None
            self._server = stack.enter_context(forkserver.shared(self.preload, environment))
            self.scratch = Path(tempfile.mkdtemp(prefix="fuselab-"))
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self._server.look_after(self.scratch)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self.cancel()

    @contextmanager
    def branch(self) -> Iterator["Pool"]:
        """Gives a pool like this one, which shares no worker with it, and is cancelled with it."""
        pool = Pool(self.limits, self.set_up, self.preload, self.terms)
        pool.max_idle = self.max_idle
        pool.environment = self.environment
        pool.toolchain = self.toolchain
        pool.quiet = self.quiet
        with pool:
            with self._lock:
                self.require_open()
                self._branches.add(pool)
            try:
                yield pool
            finally:
                with self._lock:
                    self._branches.discard(pool)

    def cancel(self) -> None:
        """Ends every worker. The calls that are under way, and all later ones, raise CancelledError."""
        with self._lock:
            self._closed = True
            busy = list(self._busy)
            branches = list(self._branches)
        for branch in branches:
            branch.cancel()
        for worker in busy:
            worker.stop()  # the thread that called it closes it
        self._retire(lambda _: True)

    def require_open(self) -> None:
        """Raises CancelledError if it has been cancelled."""
        if self._closed:
            raise CancelledError

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the workers that are at work, and any that start, within the block. That time counts for no limit."""
        with self._lock:
            self._pauses += 1
            for worker in self._busy if self._pauses == 1 else ():
                worker.pause()
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                for worker in self._busy if self._pauses == 0 else ():
                    worker.resume()

    @property
    def _grounds(self) -> Grounds:
        return Grounds(self.limits, self.scratch, self.environment, self.terms, self.toolchain)

    def _new_worker(self) -> Worker:
        worker = Worker(self._server, self.limits, self.scratch, self.environment)
        worker.prepare(partial(opening.allow, self._grounds), [self._server.control.fileno()])
        worker.prepare(self.set_up)
        return worker

    def _use(self, worker: W, work: Callable[[W], R]) -> R:
        """Has a worker do something, as a busy one. It is stopped if that fails."""
        try:
            with self._lock:
                self.require_open()
                self._busy.add(worker)
                if self._pauses:
                    worker.pause()
                else:  # a pause may have reached it as its last task ended
                    worker.resume()
            return work(worker)
        except BaseException as error:
            worker.stop()  # after Ctrl-C it is still at work
            if isinstance(error, Failure) and self._closed:  # the pool ended it, so the failure is not the task's
                raise CancelledError from None
            raise
        finally:
            with self._lock:
                self._busy.discard(worker)

    def call(self, who: WorkerId, task: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs `task` in that worker, and returns its result or raises Failure."""
        with self.step():
            with self._lock:
                self.require_open()
                idle = self._idle.pop(who, None)
            worker = idle or self._new_worker()
            try:
                return self._use(worker, lambda worker: worker.call(partial(task, *args, **kwargs), self.quiet))
            finally:
                self._release(who, worker)

    def call_in_sandbox(self, occupant: Occupant, returns: Any, task: Callable[[], R], extra_s: float = 0) -> R:
        """Runs a task that `returns` that type in a sandbox of its own. It raises Failure if there is no result."""
        with self.step():
            self.require_open()
            sandbox = Sandbox(self._server, self._grounds, occupant)
            try:
                return self._use(sandbox, lambda sandbox: sandbox.run(returns, task, extra_s=extra_s))
            except Failure:
                raise
            except Halt as halt:
                raise Failure(halt.ending) from None
            finally:
                sandbox.close()

    def _release(self, who: WorkerId, worker: Worker) -> None:
        """Keeps a worker for its next task if there is room, and otherwise ends it.

        Workers are used in a cycle, so evicting the least recently used would remove the very one that is needed next.
        """
        may_stay = worker.alive and who.role not in RETIRED_AT[Moment.TASK_ENDED]
        with self._lock:
            if may_stay and not self._closed and len(self._idle) < self.max_idle and who not in self._idle:
                self._idle[who] = worker
                return
        worker.close()

    def _retire(self, is_due: Callable[[WorkerId], bool]) -> None:
        with self._lock:
            workers = [self._idle.pop(who) for who in list(self._idle) if is_due(who)]
        for worker in workers:
            worker.kill()  # all at once, since a CUDA context takes a while to end
        for worker in workers:
            worker.close()

    def reach(self, moment: Moment, concerning: WorkerId | None = None) -> None:
        """Ends the idle workers that `roles.RETIRED_AT` retires at that moment, or just the one that it concerns."""
        with self.step():
            self._retire(lambda who: who.role in RETIRED_AT[moment] and concerning in (None, who))

    def each(self, work: Callable[[T], R], items: Iterable[T], at_once: int) -> Generator[tuple[T, R]]:
        """Runs `work`, which calls workers, on `at_once` items at a time, and yields results as they come."""
        with ThreadPoolExecutor(at_once) as threads:
            try:
                futures = {threads.submit(work, item): item for item in items}
                for future in as_completed(futures):
                    yield futures.pop(future), future.result()
            except BaseException:
                self.cancel()  # or leaving the executor would wait for the workers to finish
                raise
