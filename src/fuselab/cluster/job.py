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
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class LocalParent:
    """The command that started a job on its own machine."""

    pid: int
    visible_gpus: str | None  # its CUDA_VISIBLE_DEVICES

    @classmethod
    def this_process(cls) -> "LocalParent":
        return cls(os.getpid(), os.environ.get(VISIBLE_GPUS))

    def follow(self) -> None:
        """Gives this process the parent's GPUs, which submitit hides from a local job, and ends it with the parent."""
        if self.visible_gpus is None:
            os.environ.pop(VISIBLE_GPUS, None)
        else:
            os.environ[VISIBLE_GPUS] = self.visible_gpus
        threading.Thread(target=self._die_when_it_ends, daemon=True).start()

    def _die_when_it_ends(self) -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_S)
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Job:
    """Measures one share of an experiment when it is called."""

    experiment: Experiment
    share: Config
    parent: LocalParent | None  # None on a cluster

    def __call__(self) -> str | None:
        """Measures the share's missing rows. Returns the message of a UsageError, if one stopped it."""
        if self.parent:
            self.parent.follow()
        try:
            with cache.in_use(self.share.cache_gib):
                filling.fill_share(self.experiment, self.share)
        except UsageError as error:
            return str(error)
        return None

    def checkpoint(self) -> DelayedSubmission:
        """Has submitit queue the job again after a pre-emption or a time limit. It then measures what is missing."""
        return DelayedSubmission(self)
