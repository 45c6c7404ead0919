"""Workers by name. A name keeps its process while that stays healthy, which saves starting a CUDA context a row."""

import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Self, TypeVar

from fuselab.workers.process import Failure, Limits, Worker, start_server

T = TypeVar("T")
R = TypeVar("R")


class Pool:
    """Leaving its `with` block, for whatever reason, ends every worker and removes `scratch`."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.max_idle = 2
        self.environment = dict(os.environ)  # of the workers that start from now on
        self._idle: dict[str, Worker] = {}
        self._busy: set[Worker] = set()
        self._lock, self._closed, self._numbers = threading.Lock(), False, itertools.count()

    def __enter__(self) -> Self:
        start_server()
        self.scratch = Path(tempfile.mkdtemp(prefix="fuselab-"))
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            workers = [*self._idle.values(), *self._busy]
        for worker in workers:
            worker.stop()

    def call(self, name: str, task: str, *arguments: Any) -> Any:
        with self._lock:
            if self._closed:
                raise CancelledError
            worker = self._idle.pop(name, None)
            worker = worker or Worker(self.limits, self.scratch / f"worker-{next(self._numbers)}.log", self.environment)
            self._busy.add(worker)
        try:
            result = worker.call(task, *arguments)
        except Failure:
            self._release(name, worker)
            if self._closed:  # it was we who ended it, which is no result
                raise CancelledError from None
            raise
        self._release(name, worker)
        return result

    def _release(self, name: str, worker: Worker) -> None:
        # Names come round in a cycle, so evicting the oldest would evict exactly the one that is needed next.
        with self._lock:
            self._busy.discard(worker)
            if worker.alive and len(self._idle) < self.max_idle and name not in self._idle:
                self._idle[name] = worker
                return
        worker.stop()

    def retire(self, prefix: str) -> None:
        """Ends the idle workers whose names start with `prefix`."""
        with self._lock:
            workers = [self._idle.pop(name) for name in list(self._idle) if name.startswith(prefix)]
        for worker in workers:
            worker.stop()

    def each(self, work: Callable[[T], R], items: Iterable[T], jobs: int) -> Generator[tuple[T, R]]:
        """Runs `work`, which calls workers, on `jobs` items at a time, and yields results as they come."""
        with ThreadPoolExecutor(jobs) as threads:
            try:
                futures = {threads.submit(work, item): item for item in items}
                for future in as_completed(futures):
                    yield futures[future], future.result()
            except BaseException:
                self._close()  # or leaving the executor would wait for the workers to finish
                raise
