"""One job of a multirun, as submitit runs it. It loads neither MLflow nor the report."""

import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
from submitit.helpers import DelayedSubmission

from fuselab.build import cache
from fuselab.plan.experiment import Experiment
from fuselab.run import filling
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError

POLL_S = 0.5


@dataclass(frozen=True)
class Job:
    sweep: Experiment
    share: Config
    parent: int | None  # of a local job
    visible_gpus: str | None  # submitit hides them all from a local job

    def __call__(self) -> str | None:
        """Returns the message of a UsageError, if one stopped it."""
        if self.parent:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            os.environ.update({} if self.visible_gpus is None else {"CUDA_VISIBLE_DEVICES": self.visible_gpus})
            threading.Thread(target=self._follow_parent, daemon=True).start()
        try:
            with cache.in_use(self.share.cache_gib):
                filling.fill_share(self.sweep, self.share)
        except UsageError as error:
            return str(error)
        return None

    def _follow_parent(self) -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.parent)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_S)
        os.kill(os.getpid(), signal.SIGKILL)

    def checkpoint(self) -> DelayedSubmission:
        """After a pre-emption or a time limit, submitit queues it again, and it measures what is still missing."""
        return DelayedSubmission(self)
