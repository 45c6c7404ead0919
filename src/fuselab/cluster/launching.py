"""Runs a multirun's jobs through submitit. They all write into one sweep folder."""

import os
import re
import subprocess
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import submitit
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from fuselab.cluster.job import Job, LocalParent
from fuselab.cluster.multirun import ClusterKind, Jobs
from fuselab.plan.experiment import Experiment
from fuselab.spec.errors import UsageError
from fuselab.store.folder import SweepFolder

LOCAL_AT_ONCE = 16  # those that wait for a device each hold some memory
POLL_S = {"local": 0.5, "slurm": 10}
PATIENCE_S = 1800  # with a squeue that fails
SQUEUE_TIMEOUT_S = 60
EXCEPTION_LINE = re.compile(r"^[\w.]+(?:Error|Exception)\b.*", re.MULTILINE)  # in a traceback


class _JobFailure(NamedTuple):
    text: str
    is_refusal: bool = False  # bad usage, which the job found only when it saw its machine


def _executor(kind: ClusterKind, settings: Mapping[str, Any], folder: SweepFolder) -> Any:
    """Makes submitit's executor from the settings of Hydra's plugin, as that plugin would."""
    parameters = dict(settings)
    options = {"slurm_max_num_timeout": parameters.pop("max_num_timeout")} if kind == "slurm" else {}
    try:
        executor = submitit.AutoExecutor(folder.jobs.absolute(), kind, **options)
    except RuntimeError as error:
        raise UsageError(f"cannot use {kind}: {error}") from None
    of_every_kind = BaseQueueConf.__dataclass_fields__
    named = {key if key in of_every_kind else f"{kind}_{key}": value for key, value in parameters.items()}
    executor.update_parameters(**named)
    return executor


def _failure_of(job: Any, name: str) -> _JobFailure | None:
    """Finds out why a job that has ended failed, if it did."""
    if not job.paths.result_pickle.exists():
        why = "it was killed"
    else:
        try:
            refusal = job.result()
        except UncompletedJobError as error:
            exceptions = EXCEPTION_LINE.findall(str(error))
            why = exceptions[-1] if exceptions else "it raised an error"
        else:
            return _JobFailure(refusal, is_refusal=True) if refusal else None
    return _JobFailure(f"the job for {name} failed: {why}; see {job.paths.stderr}")


def _first_line(error: Exception) -> str:
    """Of what a failed program printed, or else of the error itself."""
    printed = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else ""
    return (printed or str(error)).splitlines()[0]


@dataclass
class _SlurmQueue:
    """Asks squeue which jobs have ended. submitit asks sacct, and would wait for ever where accounting is off."""

    failing_since: float | None = None

    def _listed(self) -> list[str] | None:
        """Lists the ids of the user's jobs. None if squeue fails."""
        # Without --all it hides some partitions' jobs, and SQUEUE_PARTITION and the like would hide others.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        command = ["squeue", "--all", "--me", "--array", "--noheader", "--format=%i"]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=environment, timeout=SQUEUE_TIMEOUT_S, check=True
            )
        except (OSError, subprocess.SubprocessError) as error:
            if self.failing_since is None:
                print(f"squeue fails, and is tried for {PATIENCE_S // 60} minutes: {_first_line(error)}", flush=True)
                self.failing_since = time.monotonic()
            return None
        self.failing_since = None
        return done.stdout.split()

    def ended(self, jobs: Collection[Any]) -> list[Any]:
        """Picks out the jobs that have ended. While squeue fails, those are the ones that have left a result."""
        listed = self._listed()
        if listed is None:
            return [job for job in jobs if job.paths.result_pickle.exists()]
        return [job for job in jobs if job.job_id not in listed]

    @property
    def is_lost(self) -> bool:
        """True if squeue has failed for too long to go on waiting."""
        return self.failing_since is not None and time.monotonic() - self.failing_since >= PATIENCE_S


def _watch(executor: Any, kind: ClusterKind, jobs: Mapping[str, Job]) -> list[_JobFailure]:
    """Submits the jobs, and waits for all of them. Hydra's plugin would stop waiting at the first that fails."""
    waiting = list(jobs)
    running: dict[Any, str] = {}  # the names, by submitit's jobs
    failures = []
    queue = _SlurmQueue()
    try:
        while waiting or running:
            room = len(waiting) if kind == "slurm" else LOCAL_AT_ONCE - len(running)
            names, waiting = waiting[:room], waiting[room:]
            if names:
                submitted = executor.submit_array([jobs[name] for name in names])
                running.update(zip(submitted, names, strict=True))
            ended = queue.ended(running) if kind == "slurm" else [job for job in running if job.done()]
            time.sleep(POLL_S[kind])  # which also lets a network file system show their results
            for job in ended:
                name = running.pop(job)
                failure = _failure_of(job, name)
                if failure:
                    failures.append(failure)
                how = "failed" if failure else "is done"
                print(f"Job {job.job_id} ({name}) {how}; {len(waiting) + len(running)} left", flush=True)
            if queue.is_lost:  # they are not cancelled, since they may well be running
                failures += [_JobFailure(f"squeue fails, so job {job.job_id} may go on") for job in running]
                running.clear()
    except (FailedSubmissionError, FailedJobError) as error:
        raise UsageError(f"cannot submit the jobs: {str(error).strip().splitlines()[0]}") from None
    finally:
        for job in running:
            job.cancel(check=False)
    return failures


def run(experiment: Experiment, planned: Jobs) -> list[str]:
    """Runs all the jobs, and returns a sentence for each that failed. The caller holds the folder's lock."""
    folder = experiment.folder
    portable = replace(experiment, folder=SweepFolder(folder.path.absolute()))  # a job may start in another folder
    parent = LocalParent.this_process() if planned.kind == "local" else None
    jobs = {name: Job(portable, share, parent) for name, share in planned.shares.items()}
    executor = _executor(planned.kind, planned.settings, folder)
    print(f"{len(jobs)} {planned.kind} jobs write into {folder.path}; their logs are in {folder.jobs}", flush=True)
    failures = _watch(executor, planned.kind, jobs)
    all_refused = sum(failure.is_refusal for failure in failures) == len(jobs)
    if all_refused or not folder.manifest.exists():
        raise UsageError(failures[0].text)
    return list(dict.fromkeys(failure.text for failure in failures))
