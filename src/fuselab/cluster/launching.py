"""Runs a multirun's jobs through submitit. They all write into one sweep folder."""

import os
import re
import subprocess
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import submitit
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from fuselab.cluster.job import Job
from fuselab.cluster.multirun import Jobs
from fuselab.plan.experiment import Experiment
from fuselab.spec.errors import UsageError
from fuselab.store.folder import SweepFolder

LOCAL_AT_ONCE = 16  # those that wait for a device each hold some memory
POLL_S = {"local": 0.5, "slurm": 10}
PATIENCE_S = 1800  # with a squeue that fails


class _JobFailure(NamedTuple):
    text: str
    refusal: bool  # bad usage, which the job found only when it saw its machine


def _executor(kind: str, settings: dict[str, Any], folder: SweepFolder) -> Any:
    requeues = {"slurm_max_num_timeout": settings.pop("max_num_timeout")} if kind == "slurm" else {}
    try:
        executor = submitit.AutoExecutor(folder.jobs.absolute(), kind, **requeues)
    except RuntimeError as error:
        raise UsageError(f"cannot use {kind}: {error}") from None
    common = BaseQueueConf.__dataclass_fields__
    executor.update_parameters(**{key if key in common else f"{kind}_{key}": value for key, value in settings.items()})
    return executor


def _failure_of(job: Any, name: str) -> _JobFailure | None:
    why = "it was killed"
    if job.paths.result_pickle.exists():
        try:
            return _JobFailure(refusal, True) if (refusal := job.result()) else None
        except UncompletedJobError as error:
            why = ["it raised an error", *re.findall(r"^[\w.]+(?:Error|Exception)\b.*", str(error), re.MULTILINE)][-1]
    return _JobFailure(f"the job for {name} failed: {why}; see {job.paths.stderr}", False)


@dataclass
class _Queue:
    """Slurm is asked through squeue. submitit asks sacct, and on a cluster without accounting would wait for ever."""

    failing_since: float | None = None

    def _listed(self) -> list[str] | None:
        """Without --all it hides some partitions' jobs, and SQUEUE_PARTITION and the like would hide others."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        command = ["squeue", "--all", "--me", "--array", "--noheader", "--format=%i"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError) as error:
            if self.failing_since is None:
                said = (isinstance(error, subprocess.CalledProcessError) and error.stderr.strip()) or str(error)
                print(f"squeue fails, and is tried for {PATIENCE_S // 60} minutes: {said.splitlines()[0]}", flush=True)
                self.failing_since = time.monotonic()
            return None
        self.failing_since = None
        return done.stdout.split()

    def ended(self, jobs: Collection[Any]) -> list[Any]:
        if (listed := self._listed()) is None:
            return [job for job in jobs if job.paths.result_pickle.exists()]
        return [job for job in jobs if job.job_id not in listed]

    @property
    def lost(self) -> bool:
        return self.failing_since is not None and time.monotonic() - self.failing_since >= PATIENCE_S


def _watch(executor: Any, kind: str, jobs: dict[str, Job]) -> list[_JobFailure]:
    """Hydra's plugin would stop waiting at the first job that fails, so this drives submitit itself."""
    waiting, failures, queue = list(jobs), [], _Queue()
    running: dict[Any, str] = {}
    try:
        while waiting or running:
            room = len(waiting) if kind == "slurm" else LOCAL_AT_ONCE - len(running)
            batch, waiting = waiting[:room], waiting[room:]
            if batch:
                running.update(zip(executor.submit_array([jobs[name] for name in batch]), batch, strict=True))
            ended = queue.ended(running) if kind == "slurm" else [job for job in running if job.done()]
            time.sleep(POLL_S[kind])  # which also lets a network file system show their results
            for job in ended:
                name = running.pop(job)
                if failure := _failure_of(job, name):
                    failures.append(failure)
                how = "failed" if failure else "is done"
                print(f"Job {job.job_id} ({name}) {how}; {len(waiting) + len(running)} left", flush=True)
            if queue.lost:  # they are not cancelled, since they may well be running
                failures += (_JobFailure(f"squeue fails, so job {job.job_id} may go on", False) for job in running)
                running.clear()
    except (FailedSubmissionError, FailedJobError) as error:
        raise UsageError(f"cannot submit the jobs: {str(error).strip().splitlines()[0]}") from None
    finally:
        for job in running:
            job.cancel(check=False)
    return failures


def run(sweep: Experiment, planned: Jobs) -> list[str]:
    """Waits for all the jobs, and returns a sentence for each that failed. The caller holds the folder's lock."""
    kind = planned.kind
    folder, parent = sweep.folder, os.getpid() if kind == "local" else None
    portable, gpus = replace(sweep, folder=SweepFolder(folder.path.absolute())), os.environ.get("CUDA_VISIBLE_DEVICES")
    jobs = {name: Job(portable, share, parent, gpus) for name, share in planned.shares.items()}
    executor = _executor(kind, dict(planned.settings), folder)
    print(f"{len(jobs)} {kind} jobs write into {folder.path}; their logs are in {folder.jobs}", flush=True)
    failures = _watch(executor, kind, jobs)
    if not folder.manifest.exists() or sum(failure.refusal for failure in failures) == len(jobs):
        raise UsageError(failures[0].text)
    return list(dict.fromkeys(failure.text for failure in failures))
