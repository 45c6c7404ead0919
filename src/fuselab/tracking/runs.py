"""Logs a sweep: one top-level run a row, and one that sums it up."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from fuselab import results
from fuselab.config import Tracking
from fuselab.records import Sweep, SweepFolder
from fuselab.tracking import store

SUMMARY = "summary"
LONGEST_VALUE = 5000  # MLflow's limits on a parameter and a tag are a little above this


class _Logger:
    def __init__(self, client: MlflowClient, experiment: str, sweep: Sweep) -> None:
        self.client, self.experiment, self.manifest = client, experiment, sweep.manifest
        self.time = int(sweep.manifest.started.timestamp() * 1000)

    def _existing(self) -> Iterator[Run]:
        token, mine = None, f"tags.sweep = '{self.manifest.id}'"
        while True:
            page = self.client.search_runs([self.experiment], mine, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def finished(self) -> set[str]:
        """The rows that are logged whole. A run that an interruption left open is deleted, to be logged again."""
        keys = set()
        for run in list(self._existing()):
            if run.info.status == "FINISHED":
                keys.add(run.data.tags["row"])
            else:
                self.client.delete_run(run.info.run_id)
        return keys

    def log(
        self,
        key: str,
        name: str,
        tags: Mapping[str, Any],
        params: Mapping[str, Any],
        metrics: Mapping[str, float],
        artifacts: Sequence[Path] = (),
    ) -> None:
        tags = {name: str(value)[:LONGEST_VALUE] for name, value in tags.items() if pd.notna(value) and value != ""}
        run = self.client.create_run(self.experiment, self.time, {**tags, "sweep": self.manifest.id, "row": key}, name)
        self.client.log_batch(
            run.info.run_id,
            # MLflow would store infinity as 1.8e308, and NaN matches no filter.
            metrics=[Metric(name, value, self.time, 0) for name, value in metrics.items() if math.isfinite(value)],
            params=[Param(name, str(value)[:LONGEST_VALUE]) for name, value in params.items()],
        )
        for file in artifacts:
            if file.is_dir():
                self.client.log_artifacts(run.info.run_id, str(file), file.name)
            elif file.exists():
                self.client.log_artifact(run.info.run_id, str(file))
        self.client.set_terminated(run.info.run_id, end_time=self.time)


def _dotted(nested: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).replace("+", "x"): value for key, value in pd.json_normalize(dict(nested)).iloc[0].items()}


def log_sweep(folder: SweepFolder, sweep: Sweep, tracking: Tracking) -> int:
    """Logs whatever is not there yet, and returns the number of runs added."""
    manifest, table = sweep.manifest, results.table(sweep)
    with store.opened(tracking) as (client, experiment):
        logger = _Logger(client, experiment, sweep)
        done = logger.finished()
        missing = [
            (row, line) for row, line in zip(sweep.rows, table.to_dict("records"), strict=True) if row.key not in done
        ]
        for row, line in missing:
            logger.log(
                row.key,
                f"{row.variant} {row.workload} {row.shape}",
                tags={"kind": "measurement"} | {name: line[name] for name in ("status", "cause", "throttled", "notes")},
                params={name: line[name] for name in ("workload", "variant", "family", "precision", "device", "shape")},
                metrics={name: line[name] for name in results.SIZES + results.MEASURES},  # parameters sort as text
            )
        if SUMMARY not in done:
            logger.log(
                SUMMARY,
                f"summary {manifest.started:%Y-%m-%d %H:%M:%S} {manifest.machine.name}",
                tags={"kind": SUMMARY},
                params=_dotted({**manifest.config, "machine": json.loads(manifest.machine.model_dump_json())}),
                metrics={f"rows_{status}": count for status, count in table.status.value_counts().items()},
                artifacts=[folder.manifest, folder.evidence, folder.counters, folder.csv, folder.report, folder.traces],
            )
    return len(missing) + (SUMMARY not in done)
