"""Workers by their ids. An id keeps its process while that stays healthy, so a row need not start a CUDA context."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import ParamSpec, Self, TypeVar

from fuselab.runtime import forkserver
from fuselab.runtime.process import Failure, Limits, Worker
from fuselab.runtime.roles import RETIRED_AT, Moment, WorkerId

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


class Pool:
    """Runs tasks in workers. Leaving its `with` block, for whatever reason, ends them all and removes `scratch`."""

    def __init__(self, limits: Limits, set_up: Callable[[], None], preload: Sequence[str]) -> None:
        """Each new worker has the modules of `preload` imported, and first calls `set_up`."""
        self.limits = limits
        self.set_up = set_up
        self.preload = preload
        self.max_idle = 2
        self.environment = dict(os.environ)  # of the workers that start from now on
        self._idle: dict[WorkerId, Worker] = {}
        self._busy: set[Worker] = set()
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._server = stack.enter_context(forkserver.shared(self.preload))
            self.scratch = Path(tempfile.mkdtemp(prefix="fuselab-"))
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self._close()

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            busy = list(self._busy)
        for worker in busy:
            worker.stop()  # the thread that called it closes it
        self._retire(lambda _: True)

    def call(self, who: WorkerId, task: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs `task` in that worker, and returns its result or raises Failure."""
        with self._lock:
            if self._closed:
                raise CancelledError
            worker = self._idle.pop(who, None)
            if not worker:
                worker = Worker(self._server, self.limits, self.scratch, self.environment, self.set_up)
            self._busy.add(worker)
        try:
            result = worker.call(partial(task, *args, **kwargs))
        except BaseException as error:
            worker.stop()  # after Ctrl-C it is still at work
            self._release(who, worker)
            if isinstance(error, Failure) and self._closed:  # the pool ended it, so the failure is not the task's
                raise CancelledError from None
            raise
        self._release(who, worker)
        return result

    def _release(self, who: WorkerId, worker: Worker) -> None:
        """Keeps a worker for its next task if there is room, and otherwise ends it.

        Workers are used in a cycle, so evicting the least recently used would remove the very one that is needed next.
        """
        may_stay = worker.alive and who.role not in RETIRED_AT[Moment.TASK_ENDED]
        with self._lock:
            self._busy.discard(worker)
            if may_stay and not self._closed and len(self._idle) < self.max_idle and who not in self._idle:
                self._idle[who] = worker
                return
        worker.close()

    def _retire(self, is_due: Callable[[WorkerId], bool]) -> None:
        with self._lock:
            workers = [self._idle.pop(who) for who in list(self._idle) if is_due(who)]
        for worker in workers:
            worker.close()

    def reach(self, moment: Moment, concerning: WorkerId | None = None) -> None:
        """Ends the idle workers that `roles.RETIRED_AT` retires at that moment, or just the one that it concerns."""
        self._retire(lambda who: who.role in RETIRED_AT[moment] and concerning in (None, who))

    def each(self, work: Callable[[T], R], items: Iterable[T], at_once: int) -> Generator[tuple[T, R]]:
        """Runs `work`, which calls workers, on `at_once` items at a time, and yields results as they come."""
        with ThreadPoolExecutor(at_once) as threads:
            try:
                futures = {threads.submit(work, item): item for item in items}
                for future in as_completed(futures):
                    yield futures.pop(future), future.result()
            except BaseException:
                self._close()  # or leaving the executor would wait for the workers to finish
                raise
