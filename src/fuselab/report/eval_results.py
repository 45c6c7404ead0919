"""Writes each run's eval_results.json, with our verdicts, in the form that KernelBench's analysis script reads."""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from fuselab.store.folder import SweepFolder, write_atomically
from fuselab.store.records import Row, Sweep

FILE_NAME = "eval_results.json"
NOT_TIMED = -1.0  # KernelBench's mark on a failed attempt. Its script would take it for a correct one's time
NEVER_RAN = ("build_failed", "invalid", "skipped")

Entry = dict[str, Any]
Problems = dict[str, list[Entry]]  # one file: by a problem's number, its samples


def _runtime_stats(row: Row) -> dict[str, Any]:
    """Sums up the samples in milliseconds. It is empty without a timing to rely on."""
    if not row.timing or row.timing.disturbed:
        return {}
    times = np.array(row.timing.samples_ms)
    return {
        "mean": times.mean(),
        "std": times.std(),
        "min": times.min(),
        "max": times.max(),
        "median": np.median(times),
        "num_trials": len(times),
    }


def _entry(row: Row, sample: int, hardware: str) -> Entry:
    verdict = row.verdict
    is_correct = verdict.status == "correct"
    metadata = {"hardware": hardware, "device": row.device, "shape": str(row.shape), "status": verdict.status}
    if not is_correct:
        metadata |= {"cause_kind": verdict.kind, "cause": verdict.cause}
    if row.timing and row.timing.disturbed:
        metadata["disturbed"] = row.timing.disturbed
    stats = _runtime_stats(row)
    return {
        "sample_id": sample,
        "compiled": verdict.status not in NEVER_RAN or bool(verdict.passes_allclose),
        "correctness": is_correct,
        "metadata": metadata,
        "runtime": stats.get("median", math.nan if is_correct else NOT_TIMED),
        "runtime_stats": stats,
    }


def _deciding_rows(sweep: Sweep) -> dict[str, Row]:
    """Chooses one row for each attempt: of several sizes, the first that is not correct, or else the largest."""
    attempts = sweep.manifest.its_bench.attempts
    chosen: dict[str, Row] = {}
    for row in sweep.rows:
        earlier = chosen.get(row.variant)
        if row.variant in attempts and (earlier is None or earlier.verdict.status == "correct"):
            chosen[row.variant] = row
    return chosen


def _by_run_and_level(sweep: Sweep) -> dict[str, dict[int, Problems]]:
    bench = sweep.manifest.its_bench
    rows = _deciding_rows(sweep)
    found: dict[str, dict[int, Problems]] = defaultdict(lambda: defaultdict(dict))
    for variant in sorted(rows, key=bench.place_of):
        place = bench.place_of(variant)
        samples = found[place.run][place.level].setdefault(str(place.problem), [])
        samples.append(_entry(rows[variant], place.sample, sweep.manifest.machine.name))
    return found


def write(folder: SweepFolder, sweep: Sweep) -> None:
    """Writes a bench's files. Their keys are problem numbers alone, so a run of several levels has one for each."""
    for run in sweep.manifest.its_bench.runs:  # it may have gained a level, or lost its attempts
        for stale in list((folder.eval_results / run).rglob(FILE_NAME)):
            stale.unlink()
    for run, levels in _by_run_and_level(sweep).items():
        for level, problems in levels.items():
            home = folder.eval_results / run
            if len(levels) > 1:
                home /= f"level{level}"
            write_atomically(home / FILE_NAME, json.dumps(problems, indent=1) + "\n")
