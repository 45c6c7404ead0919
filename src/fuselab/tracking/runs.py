"""Keeps a store's runs up to date with one sweep. It needs no right on a server but that to edit."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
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
from fuselab.store.records import Manifest, Row, Runs, Sweep
from fuselab.tracking import entries, store, view
from fuselab.tracking.entries import SUMMARY, Entry

PAGE = 1000  # runs in one answer to a search
COMPLETE = ("FINISHED", "FAILED")  # a run's status is set last, so any other was interrupted
SUPERSEDED = "superseded"  # the `kind` of a run that another has replaced, where it may not be deleted


class _Logged(NamedTuple):
    run: str
    digest: str | None  # None while it is incomplete


def _checksum(path: Path) -> str:
    found = hashlib.sha256()
    for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        found.update(bytes(file.relative_to(path)) + file.read_bytes())
    return found.hexdigest()[:16]


class Logger:
    """Logs each part of one sweep once, however often it is asked and whoever logged before.

    The run of a row that was measured again is updated, and so is the summary. `label` tells sweeps apart.
    """

    def __init__(self, tracking: Tracking, manifest: Manifest, label: str = "") -> None:
        self.tracking, self.manifest, self.label = tracking, manifest, label or manifest.id[:8]
        self.added = self.updated = 0
        self._logged: dict[str, _Logged] | None = None
        self._last_writer = lock_file(f"log-{hashlib.sha256(manifest.id.encode()).hexdigest()[:16]}")

    @contextmanager
    def _opened(self) -> Iterator[dict[str, _Logged]]:
        """Yields the runs of this sweep. The store is searched only if another logger has written since."""
        with FileLock(f"{self._last_writer}.lock"), store.opened(self.tracking) as (client, self._experiment):
            self._client: MlflowClient = client
            logged, self._logged = self._logged, None  # after a failure too
            mine = f"{os.getpid()} {id(self)}"
            if logged is None or self._last_writer.read_text() != mine:
                self._last_writer.write_text(mine)
                view.save(client, self._experiment)
                logged = {
                    run.data.tags["row"]: _Logged(
                        run.info.run_id, run.data.tags.get("digest") if run.info.status in COMPLETE else None
                    )
                    for run in self._existing()
                    if run.data.tags.get("kind") != SUPERSEDED
                }
            yield logged
            self._logged = logged

    def _existing(self) -> Iterator[Run]:
        token, mine = None, f"tags.sweep = '{self.manifest.id}'"
        while True:
            page = self._client.search_runs([self._experiment], mine, max_results=PAGE, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _reopened(self, run: str, entry: Entry) -> bool:
        """MLflow can neither change a parameter nor remove a metric. A run that would need that is set aside."""
        client, old = self._client, self._client.get_run(run).data
        if old.params.items() <= entry.params.items() and old.metrics.keys() <= entry.metrics.keys():
            client.update_run(run, "RUNNING", entry.name)
            for tag in old.tags.keys() & {*entries.TAGS, entries.DESCRIPTION} - entry.tags.keys():
                client.delete_tag(run, tag)
            return True
        self._set_aside(run, entry.name)
        return False

    def _set_aside(self, run: str, name: str) -> None:
        """Marks a run as superseded, and moves it to the deleted ones where the server allows that."""
        self._client.set_tag(run, "kind", SUPERSEDED)
        self._client.update_run(run, "KILLED", f"{SUPERSEDED}: {name}")
        try:
            self._client.delete_run(run)
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":
                raise

    def _log(self, logged: dict[str, _Logged], entry: Entry) -> None:
        old, client, manifest = logged.get(entry.key), self._client, self.manifest
        if old and old.digest == entry.digest:
            return
        # The table lists the latest first, so each row starts a millisecond before the last, under its summary.
        started = int(manifest.started.timestamp() * 1000) - (0 if entry.key == SUMMARY else 1 + len(logged))
        identity = {"sweep": manifest.id, "row": entry.key}
        if old and self._reopened(old.run, entry):
            run, self.updated = old.run, self.updated + 1
        else:
            run = client.create_run(self._experiment, started, identity, entry.name).info.run_id
            self.added += 1
        tags = entry.tags | {"label": self.label, "machine": manifest.machine.name, "digest": entry.digest}
        now = int(time.time() * 1000)  # of two values of a metric, the later one counts
        client.log_batch(
            run,
            [Metric(key, value, now, 0) for key, value in entry.metrics.items()],
            [Param(*pair) for pair in entry.params.items()],
            [RunTag(*pair) for pair in tags.items()],
        )
        client.set_terminated(run, "FAILED" if entry.failed else "FINISHED", started)
        logged[entry.key] = _Logged(run, entry.digest)

    def log_rows(self, rows: Sequence[Row]) -> Runs:
        with self._opened() as logged:
            for entry in entries.of_rows(self.manifest, rows):
                self._log(logged, entry)
        ids = {row.key: logged[row.key].run for row in rows}
        return Runs(address=store.web_address(self.tracking), experiment=self._experiment, ids=ids)

    def log_summary(self, folder: SweepFolder, sweep: Sweep) -> list[str]:
        """Uploads the files that have changed since they were last logged, and returns their names."""
        with self._opened() as logged:
            deleted = set(sweep.manifest.bench.deleted) if sweep.manifest.bench else set()
            for key in [key for key in logged if key.rpartition("/")[2] in deleted]:
                self._set_aside(logged.pop(key).run, key)
            self._log(logged, entries.of_sweep(sweep, self.label))
            client, run, uploaded = self._client, logged[SUMMARY].run, []
            tags = client.get_run(run).data.tags
            for path in entries.files_of(folder):
                # MLflow's interface hides a tag whose name starts as its own do.
                if tags.get(tag := f"mlflow.fuselab.checksum.{path.name}") != (checksum := _checksum(path)):
                    if path.is_dir():
                        client.log_artifacts(run, str(path), path.name)
                    else:
                        client.log_artifact(run, str(path))
                    client.set_tag(run, tag, checksum)
                    uploaded.append(path.name)
        return uploaded
