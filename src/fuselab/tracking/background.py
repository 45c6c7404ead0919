"""Logs rows to MLflow while a sweep runs. A failure of the store loses no result, and is reported at the end."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Self

from fuselab.spec.config import Tracking
from fuselab.spec.errors import UsageError
from fuselab.store.folder import SweepFolder
from fuselab.store.records import MlflowRuns, Row, Sweep

if TYPE_CHECKING:
    from fuselab.tracking.runs import Logger

RETRY_AFTER_S = 600  # a store that failed is left alone this long, since each try can cost a time-out


class BackgroundLogger:
    """Logs one folder's rows from a thread of its own, for as long as its `with` block lasts."""

    def __init__(self, tracking: Tracking, folder: SweepFolder) -> None:
        self.failure: str | None = None  # why the store does not have the whole sweep
        self._tracking = tracking
        self._folder = folder
        self._thread = ThreadPoolExecutor(1)
        self._retry_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    @cached_property
    def _logger(self) -> "Logger":
        from fuselab.tracking.runs import Logger  # seconds of imports, which a refusal should not wait for

        return Logger(self._tracking, self._folder.read_manifest(), self._folder.label)

    def _attempt(self, log: Callable[[], object]) -> None:
        """Calls `log` and notes whether it failed, unless the store failed a short while ago."""
        if time.monotonic() < self._retry_at:
            return
        try:
            log()
            self.failure = None
        except UsageError as error:
            self.failure = str(error)
            self._retry_at = time.monotonic() + RETRY_AFTER_S

    def give_up(self, why: str) -> None:
        """Drops the rows that are waiting, and logs nothing more."""
        self._thread.shutdown(cancel_futures=True)
        self.failure = why
        self._retry_at = math.inf

    def add(self, rows: Sequence[Row]) -> None:
        """Logs rows in the background. On a CPU it waits for that, so that logging does not disturb a timing."""
        logging = self._thread.submit(self._attempt, lambda: self._logger.log_rows(rows))
        if rows[0].device == "cpu":
            logging.result()

    def catch_up(self, sweep: Sweep) -> Sweep:
        """Logs the rows that the store still lacks, and returns the sweep with each row's MLflow run."""
        self._thread.shutdown()
        self._attempt(lambda: self._folder.save(self._logger.log_rows(sweep.rows)))
        return sweep.model_copy(update={"mlflow_runs": self._folder.extra(MlflowRuns)})

    def log_summary(self, sweep: Sweep) -> None:
        """Logs the summary and the folder's files, if all the rows were logged."""
        if not self.failure:
            self._attempt(lambda: self._logger.log_summary(self._folder, sweep))
