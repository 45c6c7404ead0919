"""Keeps a store's MLflow runs up to date with one sweep. On a server it needs only the right to edit."""

import hashlib
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, get_args

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from fuselab.build.cache import lock_file
from fuselab.spec.config import Tracking
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Manifest, MlflowRuns, Row, Sweep
from fuselab.text import printable
from fuselab.tracking import contents, descriptions, entries, store, view
from fuselab.tracking.entries import SUMMARY, Entry

COMPLETE = get_args(entries.RunStatus)  # an MLflow run's status is set last, so any other was interrupted
SUPERSEDED = "superseded"  # the `kind` of an MLflow run that another has replaced, where it may not be deleted
CHECKSUM_TAG = "mlflow.fuselab.checksum"  # MLflow's interface hides a tag whose name starts as its own do
OWN_TAGS = (*entries.TAGS, "kind", "command", "sweep", "row", "label", "machine", "digest")


class _Logged(NamedTuple):
    """The MLflow run that holds an entry."""

    run_id: str
    digest: str | None  # None while it is incomplete
    label: str | None


def _can_take(run: Run, entry: Entry) -> bool:
    """True if an MLflow run can be made to hold the entry. MLflow can neither change a parameter nor drop a metric."""
    return run.data.params.items() <= entry.params.items() and run.data.metrics.keys() <= entry.metrics.keys()


def _peoples_tags(run: Run) -> dict[str, str]:
    """Picks out an MLflow run's description, and the tags that neither fuselab nor MLflow gave it."""
    tags = run.data.tags
    added = [key for key in tags if key not in OWN_TAGS and not key.startswith("mlflow.")]
    return {key: tags[key] for key in (*added, descriptions.DESCRIPTION, descriptions.OWN_PART) if key in tags}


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
        self.added = 0  # these three count MLflow runs
        self.updated = 0
        self.relabelled = 0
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
                self._relabel_rows(logged)
            yield logged
            self._logged = logged

    def _search(self) -> dict[str, _Logged]:
        logged = {}
        for run in contents.search(self._client, self._experiment, f"tags.sweep = '{self._manifest.id}'"):
            tags = run.data.tags
            if tags.get("kind") != SUPERSEDED:
                digest = tags.get("digest") if run.info.status in COMPLETE else None
                logged[tags["row"]] = _Logged(run.info.run_id, digest, tags.get("label"))
        return logged

    def _relabel_rows(self, logged: dict[str, _Logged]) -> None:
        """Gives the rows of a folder that was renamed its new name. The summary follows when it is logged."""
        for key, old in logged.items():
            if key != SUMMARY and old.digest and old.label != self._label:
                self._client.set_tag(old.run_id, "label", self._label)
                logged[key] = old._replace(label=self._label)
                self.relabelled += 1

    def _set_aside(self, run_id: str, name: str) -> None:
        """Marks an MLflow run as superseded, and moves it to the deleted ones where the server allows that."""
        self._client.set_tag(run_id, "kind", SUPERSEDED)
        self._client.update_run(run_id, "KILLED", entries.fitted(f"{SUPERSEDED}: {name}"))
        try:
            self._client.delete_run(run_id)
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":
                raise

    def _run_for(self, entry: Entry, old_id: str | None, started_ms: int) -> Run:
        """Reopens the entry's MLflow run, or makes a new one, which takes over what people added to the old."""
        tags = {"sweep": self._manifest.id, "row": entry.key}
        if old_id:
            old = self._client.get_run(old_id)
            if _can_take(old, entry):
                self._client.update_run(old_id, "RUNNING", entry.name)
                self.updated += 1
                return old
            self._set_aside(old_id, entry.name)
            tags |= _peoples_tags(old)
        self.added += 1
        return self._client.create_run(self._experiment, started_ms, tags, entry.name)

    def _fill(self, run: Run, entry: Entry) -> None:
        """Writes the entry into an MLflow run, less the metrics that it has already, which would get a second point."""
        run_id = run.info.run_id
        tags = dict.fromkeys(entries.TAGS, "") | entry.tags | descriptions.tags_for(entry.description, run.data.tags)
        tags |= {"label": self._label, "machine": self._manifest.machine.name, "digest": entry.digest}
        metrics = {key: value for key, value in entry.metrics.items() if run.data.metrics.get(key) != value}
        now_ms = int(time.time() * 1000)  # of two values of a metric, the later one counts
        self._client.log_batch(
            run_id,
            metrics=[Metric(key, value, timestamp=now_ms, step=0) for key, value in metrics.items()],
            params=[Param(key, value) for key, value in entry.params.items()],
            tags=[RunTag(key, value) for key, value in tags.items() if value],
        )
        for key, value in tags.items():
            if not value and key in run.data.tags:
                self._client.delete_tag(run_id, key)

    def _log(self, logged: dict[str, _Logged], entry: Entry) -> None:
        """Adds or updates an entry's MLflow run, unless that holds it already."""
        old = logged.get(entry.key)
        if old and (old.digest, old.label) == (entry.digest, self._label):
            return
        started_ms = int(self._manifest.started.timestamp() * 1000)
        if entry.key != SUMMARY:  # the table lists the latest first, so each row starts a millisecond before the last
            started_ms -= 1 + len(logged)
        run = self._run_for(entry, old.run_id if old else None, started_ms)
        self._fill(run, entry)
        self._client.set_terminated(run.info.run_id, entry.status, started_ms)
        logged[entry.key] = _Logged(run.info.run_id, entry.digest, self._label)

    def log_rows(self, rows: Sequence[Row]) -> MlflowRuns:
        """Logs those rows, and returns where they are."""
        with self._opened() as logged:
            for entry in entries.of_rows(self._manifest, rows):
                self._log(logged, entry)
            address = store.web_address(self._tracking, self._client, self._experiment)
        ids = {row.key: logged[row.key].run_id for row in rows}
        return MlflowRuns(address=address, experiment=self._experiment, ids=ids)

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
            run_id = logged[SUMMARY].run_id
            if not store.is_server(self._tracking):
                self._client.set_tag(run_id, contents.FOLDER_TAG, printable(str(folder.path.resolve())))
            return self._upload_changed(run_id, entries.files_of(folder))
