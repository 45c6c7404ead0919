"""The records as one flat table: the columns of results.csv, and what analysis and MLflow are given."""

from typing import Any

import pandas as pd

from fuselab.measure.statistics import estimate
from fuselab.records import Row, Sweep, SweepFolder, write_atomically
from fuselab.workloads import Shape

SIZES = list(Shape._fields)
MEASURES = [
    "rel_error", "max_abs_error", "latency_ms", "latency_low_ms", "latency_high_ms", "speedup",
    "launch_ms", "peak_memory_bytes", "samples",
]  # fmt: skip
COLUMNS = [
    "workload",
    "variant",
    "device",
    *SIZES,
    "family",
    "precision",
    "status",
    "cause",
    *MEASURES,
    "throttled",
    "notes",
]


def _flatten(row: Row) -> dict[str, Any]:
    verdict, timing = row.verdict, row.timing
    flat = row.model_dump(include={"workload", "variant", "family", "precision"}) | row.shape._asdict()
    flat |= {"status": verdict.status, "cause": verdict.cause}
    flat["notes"] = " ".join(verdict.notes + (timing.notes if timing else ()))
    if verdict.checks:  # the check that failed, or else the output on the timed input
        check = next((check for check in verdict.checks if not check.passed), verdict.checks[0])
        flat |= {"rel_error": check.loss.norm, "max_abs_error": check.max_abs_error}
    if timing:
        flat |= dict(zip(("latency_ms", "latency_low_ms", "latency_high_ms"), estimate(timing.samples_ms), strict=True))
        flat |= {"launch_ms": timing.launch_ms, "samples": len(timing.samples_ms)}
        flat["throttled"] = None if timing.throttled is None else ", ".join(timing.throttled) or "no"
    if row.footprint:
        flat["peak_memory_bytes"] = row.footprint.peak_bytes
    return flat


def table(sweep: Sweep) -> pd.DataFrame:
    """One line a row, in the rows' order. It has a `shape` column beside those of the CSV."""
    lines: list[dict[str, Any]] = [
        _flatten(row) | {"device": sweep.manifest.machine.device, "shape": str(row.shape)} for row in sweep.rows
    ]
    eager = {(line["workload"], line["shape"]): line.get("latency_ms") for line in lines if line["variant"] == "eager"}
    for line in lines:
        if "latency_ms" in line and (reference := eager.get((line["workload"], line["shape"]))):
            line["speedup"] = reference / line["latency_ms"]
    return pd.DataFrame(lines, columns=[*COLUMNS, "shape"]).astype(dict.fromkeys(MEASURES, float))


def write_csv(folder: SweepFolder, sweep: Sweep) -> None:
    counts = table(sweep)[COLUMNS].astype({"peak_memory_bytes": "Int64", "samples": "Int64"})
    write_atomically(folder.csv, counts.to_csv(index=False, float_format="%.6g"))
