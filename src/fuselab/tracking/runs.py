"""Logs a sweep: one top-level run a row, and one that sums it up."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from fuselab import results
from fuselab.config import Tracking
from fuselab.records import Manifest, Row, Runs, Sweep, SweepFolder
from fuselab.tracking import store

SUMMARY = "summary"
LONGEST_VALUE = 5000  # MLflow's limits on a parameter and a tag are a little above this


class Logger:
    """Logs each part of one sweep once, however often it is asked and whoever logged before."""

    def __init__(self, tracking: Tracking, manifest: Manifest) -> None:
        self.tracking, self.manifest = tracking, manifest
        self.added = 0
        self._ids: dict[str, str] | None = None

    @contextmanager
    def _opened(self) -> Iterator[dict[str, str]]:
        """Yields the runs that are logged whole. One that an interruption left open is deleted, to be logged again."""
        with store.opened(self.tracking) as (client, self._experiment):
            self._client: MlflowClient = client
            ids, self._ids = self._ids, None  # after a failure the store is asked again
            if ids is None:
                ids = {}
                for run in list(self._existing()):
                    if run.info.status == "FINISHED":
                        ids[run.data.tags["row"]] = run.info.run_id
                    else:
                        client.delete_run(run.info.run_id)
            yield ids
            self._ids = ids

    def _existing(self) -> Iterator[Run]:
        token, mine = None, f"tags.sweep = '{self.manifest.id}'"
        while True:
            page = self._client.search_runs([self._experiment], mine, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _log(
        self,
        key: str,
        name: str,
        tags: Mapping[str, Any],
        params: Mapping[str, Any],
        metrics: Mapping[str, float],
        artifacts: Sequence[Path] = (),
    ) -> str:
        client, now = self._client, int(time.time() * 1000)  # the summary is logged last, so it is listed first
        tags = {tag: str(value)[:LONGEST_VALUE] for tag, value in tags.items() if pd.notna(value) and value != ""}
        run = client.create_run(self._experiment, now, {**tags, "sweep": self.manifest.id, "row": key}, name)
        client.log_batch(
            run.info.run_id,
            # MLflow would store infinity as 1.8e308, and NaN matches no filter.
            metrics=[Metric(metric, value, now, 0) for metric, value in metrics.items() if math.isfinite(value)],
            params=[Param(param, str(value)[:LONGEST_VALUE]) for param, value in params.items()],
        )
        for file in artifacts:
            if file.is_dir():
                client.log_artifacts(run.info.run_id, str(file), file.name)
            elif file.exists():
                client.log_artifact(run.info.run_id, str(file))
        client.set_terminated(run.info.run_id, end_time=now)
        self.added += 1
        return run.info.run_id

    def log_rows(self, rows: Sequence[Row]) -> Runs:
        """A shape's rows must come together, since their speed-ups need its eager row."""
        lines = results.table(Sweep(manifest=self.manifest, rows=list(rows))).to_dict("records")
        with self._opened() as ids:
            for row, line in zip(rows, lines, strict=True):
                ids[row.key] = ids.get(row.key) or self._log(
                    row.key,
                    f"{row.variant} {row.workload} {row.shape}",
                    tags={"kind": "measurement"}
                    | {key: line[key] for key in ("status", "cause", "throttled", "notes")},
                    params={
                        key: line[key] for key in ("workload", "variant", "family", "precision", "device", "shape")
                    },
                    metrics={key: line[key] for key in results.SIZES + results.MEASURES},  # parameters sort as text
                )
        return Runs(address=store.web_address(self.tracking), experiment=self._experiment, ids=ids)

    def log_summary(self, folder: SweepFolder, sweep: Sweep) -> None:
        manifest = self.manifest
        settings = pd.json_normalize({**manifest.config, "machine": manifest.machine.model_dump()}).iloc[0]
        statuses = pd.Series([row.verdict.status for row in sweep.rows]).value_counts()
        with self._opened() as ids:
            ids[SUMMARY] = ids.get(SUMMARY) or self._log(
                SUMMARY,
                f"summary {manifest.started:%Y-%m-%d %H:%M:%S} {manifest.machine.name}",
                tags={"kind": SUMMARY},
                params={
                    str(key).replace("c++", "cxx"): value for key, value in settings.items()
                },  # a key may have no +
                metrics={f"rows_{status}": count for status, count in statuses.items()},
                artifacts=[folder.manifest, folder.evidence, folder.counters, folder.csv, folder.report, folder.traces],
            )


class Follower:
    """Logs rows while the sweep goes on: in the background beside a GPU, but between two shapes where the CPU is timed.

    It gives up at the first error without a word. The pass at the end of the sweep catches up, or reports it.
    """

    def __init__(self, logger: Logger) -> None:
        self.logger, self.thread, self.failed = logger, ThreadPoolExecutor(1), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.thread.shutdown(cancel_futures=True)

    def _log(self, rows: Sequence[Row]) -> None:
        if not self.failed:
            self.failed = True
            self.logger.log_rows(rows)
            self.failed = False

    def add(self, rows: Sequence[Row]) -> None:
        logging: Future[None] = self.thread.submit(self._log, rows)
        if self.logger.manifest.machine.back_end == "cpu":
            logging.exception()
