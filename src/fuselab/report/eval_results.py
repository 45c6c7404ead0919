"""Writes each run's eval_results.json, with our verdicts, in the form that KernelBench's analysis script reads."""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from fuselab.store.folder import SweepFolder, write_atomically
from fuselab.store.records import Row, Sweep

NOT_TIMED = -1.0  # KernelBench's mark on a failed attempt. Its script would take it for a correct one's time
NEVER_RAN = ("build_failed", "invalid", "skipped")


def _entry(row: Row, sample: int, hardware: str) -> dict[str, Any]:
    """Times are in milliseconds."""
    verdict, statistics = row.verdict, {}
    metadata = {"hardware": hardware, "device": row.device, "shape": str(row.shape), "status": verdict.status}
    metadata |= {"cause_kind": verdict.kind, "cause": verdict.cause} if verdict.status != "correct" else {}
    if row.timing and row.timing.disturbed:
        metadata["disturbed"] = row.timing.disturbed
    elif row.timing:
        times = np.array(row.timing.samples_ms)
        statistics = {"mean": times.mean(), "std": times.std(), "min": times.min(), "max": times.max()}
        statistics |= {"median": np.median(times), "num_trials": len(times)}
    return {
        "sample_id": sample,
        "compiled": verdict.status not in NEVER_RAN or bool(verdict.passes_allclose),
        "correctness": verdict.status == "correct",
        "metadata": metadata,
        "runtime": statistics.get("median", math.nan if verdict.status == "correct" else NOT_TIMED),
        "runtime_stats": statistics,
    }


def write(folder: SweepFolder, sweep: Sweep) -> None:
    """The file's keys are problem numbers alone, so a run of several levels gets a folder for each."""
    bench = sweep.manifest.bench
    assert bench is not None
    chosen: dict[str, Row] = {}  # of several sizes, the first that fails, or else the largest
    for row in sweep.rows:
        if row.variant in bench.attempts and chosen.get(row.variant, row).verdict.status == "correct":
            chosen[row.variant] = row
        elif row.variant in bench.attempts:
            chosen.setdefault(row.variant, row)
    places = {name: (a.run, *bench.problems[a.workload], a.sample) for name, a in bench.attempts.items()}
    found: dict[str, dict[int, dict[str, list[dict[str, Any]]]]] = defaultdict(lambda: defaultdict(dict))
    for name in sorted(chosen, key=places.__getitem__):
        run, level, problem, sample = places[name]
        found[run][level].setdefault(str(problem), []).append(_entry(chosen[name], sample, sweep.manifest.machine.name))
    for run in bench.runs:  # it may have gained a level, or lost its attempts
        for stale in list((folder.eval_results / run).rglob("eval_results.json")):
            stale.unlink()
    for run, levels in found.items():
        whole = folder.eval_results / run / "eval_results.json"
        for level, problems in levels.items():
            file = whole.parent / f"level{level}" / whole.name if len(levels) > 1 else whole
            write_atomically(file, json.dumps(problems, indent=1) + "\n")
