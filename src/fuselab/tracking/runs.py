"""Keeps a store's MLflow runs up to date with one sweep. On a server it needs only the right to edit."""

import hashlib
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from fuselab.build.cache import lock_file
from fuselab.spec.config import Tracking
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Manifest, MlflowRuns, Row, Sweep
from fuselab.tracking import entries, store, view
from fuselab.tracking.entries import SUMMARY, Entry

PAGE = 1000  # MLflow runs in one answer to a search
COMPLETE = ("FINISHED", "FAILED")  # an MLflow run's status is set last, so any other was interrupted
SUPERSEDED = "superseded"  # the `kind` of an MLflow run that another has replaced, where it may not be deleted
CHECKSUM_TAG = "mlflow.fuselab.checksum"  # MLflow's interface hides a tag whose name starts as its own do


class _Logged(NamedTuple):
    """The MLflow run that holds an entry."""

    run_id: str
    digest: str | None  # None while it is incomplete


def _checksum(path: Path) -> str:
    """Checksums a file, or the names and contents of the files in a folder."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    found = hashlib.sha256()
    for file in files:
        found.update(bytes(file.relative_to(path)) + file.read_bytes())
    return found.hexdigest()[:16]


class Logger:
    """Logs each part of one sweep once, however often it is asked and whoever logged before.

    The MLflow run of a row that was measured again is updated, and so is the summary. `label` tells sweeps apart.
    """

    def __init__(self, tracking: Tracking, manifest: Manifest, label: str = "") -> None:
        self.added = 0  # these two count MLflow runs
        self.updated = 0
        self._tracking = tracking
        self._manifest = manifest
        self._label = label or manifest.id[:8]
        self._logged: dict[str, _Logged] | None = None  # None unless it is known to be what the store holds
        self._last_writer = lock_file(f"log-{hashlib.sha256(manifest.id.encode()).hexdigest()[:16]}")

    @contextmanager
    def _opened(self) -> Iterator[dict[str, _Logged]]:
        """Opens the store, and gives the sweep's MLflow runs by their entries' keys.

        The store is searched only at first, after a failure, and if another logger has written since.
        """
        with FileLock(f"{self._last_writer}.lock"), store.opened(self._tracking) as (client, experiment):
            self._client: MlflowClient = client
            self._experiment = experiment
            logged = self._logged
            self._logged = None
            this_writer = f"{os.getpid()} {id(self)}"
            if logged is None or self._last_writer.read_text() != this_writer:
                self._last_writer.write_text(this_writer)
                view.save(client, experiment)
                logged = self._search()
            yield logged
            self._logged = logged

    def _every_run(self) -> Iterator[Run]:
        of_this_sweep = f"tags.sweep = '{self._manifest.id}'"
        token = None
        while True:
            page = self._client.search_runs([self._experiment], of_this_sweep, max_results=PAGE, page_token=token)
            yield from page
            token = page.token
            if not token:
                return

    def _search(self) -> dict[str, _Logged]:
        logged = {}
        for run in self._every_run():
            tags = run.data.tags
            if tags.get("kind") != SUPERSEDED:
                digest = tags.get("digest") if run.info.status in COMPLETE else None
                logged[tags["row"]] = _Logged(run.info.run_id, digest)
        return logged

    def _reopen(self, run_id: str, entry: Entry) -> bool:
        """Readies an MLflow run to take the entry, and returns whether it can. If not, it is set aside.

        MLflow can neither change a parameter nor remove a metric.
        """
        old = self._client.get_run(run_id).data
        if not (old.params.items() <= entry.params.items() and old.metrics.keys() <= entry.metrics.keys()):
            self._set_aside(run_id, entry.name)
            return False
        self._client.update_run(run_id, "RUNNING", entry.name)
        for tag in (*entries.TAGS, entries.DESCRIPTION):
            if tag in old.tags and tag not in entry.tags:
                self._client.delete_tag(run_id, tag)
        return True

    def _set_aside(self, run_id: str, name: str) -> None:
        """Marks an MLflow run as superseded, and moves it to the deleted ones where the server allows that."""
        self._client.set_tag(run_id, "kind", SUPERSEDED)
        self._client.update_run(run_id, "KILLED", f"{SUPERSEDED}: {name}")
        try:
            self._client.delete_run(run_id)
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":
                raise

    def _fill(self, run_id: str, entry: Entry) -> None:
        tags = entry.tags | {"label": self._label, "machine": self._manifest.machine.name, "digest": entry.digest}
        now_ms = int(time.time() * 1000)  # of two values of a metric, the later one counts
        self._client.log_batch(
            run_id,
            metrics=[Metric(key, value, timestamp=now_ms, step=0) for key, value in entry.metrics.items()],
            params=[Param(key, value) for key, value in entry.params.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )

    def _log(self, logged: dict[str, _Logged], entry: Entry) -> None:
        """Adds or updates an entry's MLflow run, unless that holds it already."""
        old = logged.get(entry.key)
        if old and old.digest == entry.digest:
            return
        started_ms = int(self._manifest.started.timestamp() * 1000)
        if entry.key != SUMMARY:  # the table lists the latest first, so each row starts a millisecond before the last
            started_ms -= 1 + len(logged)
        if old and self._reopen(old.run_id, entry):
            run_id = old.run_id
            self.updated += 1
        else:
            identity = {"sweep": self._manifest.id, "row": entry.key}
            run_id = self._client.create_run(self._experiment, started_ms, identity, entry.name).info.run_id
            self.added += 1
        self._fill(run_id, entry)
        self._client.set_terminated(run_id, "FAILED" if entry.failed else "FINISHED", started_ms)
        logged[entry.key] = _Logged(run_id, entry.digest)

    def log_rows(self, rows: Sequence[Row]) -> MlflowRuns:
        """Logs those rows, and returns where they are."""
        with self._opened() as logged:
            for entry in entries.of_rows(self._manifest, rows):
                self._log(logged, entry)
        ids = {row.key: logged[row.key].run_id for row in rows}
        return MlflowRuns(address=store.web_address(self._tracking), experiment=self._experiment, ids=ids)

    def _set_aside_deleted(self, logged: dict[str, _Logged], attempts: Collection[str]) -> None:
        for key in list(logged):
            _, _, variant = key.rpartition("/")
            if variant in attempts:
                self._set_aside(logged.pop(key).run_id, key)

    def _upload_changed(self, run_id: str, paths: Sequence[Path]) -> list[str]:
        tags = self._client.get_run(run_id).data.tags
        uploaded = []
        for path in paths:
            tag = f"{CHECKSUM_TAG}.{path.name}"
            checksum = _checksum(path)
            if tags.get(tag) == checksum:
                continue
            if path.is_dir():
                self._client.log_artifacts(run_id, str(path), path.name)
            else:
                self._client.log_artifact(run_id, str(path))
            self._client.set_tag(run_id, tag, checksum)
            uploaded.append(path.name)
        return uploaded

    def log_summary(self, folder: SweepFolder, sweep: Sweep) -> list[str]:
        """Logs the summary, and uploads the files that have changed since they were last logged.

        It also sets aside the rows of a bench's deleted attempts. Returns the names of the files.
        """
        with self._opened() as logged:
            if sweep.manifest.command == "bench":
                self._set_aside_deleted(logged, set(sweep.manifest.its_bench.deleted))
            self._log(logged, entries.of_sweep(sweep, self._label))
            return self._upload_changed(logged[SUMMARY].run_id, entries.files_of(folder))
