"""Writes each run's trace files, in the form that SOL-ExecBench and flashinfer-bench write and read."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from fuselab.spec.workloads import listed_number
from fuselab.store import results, speedups
from fuselab.store.folder import SweepFolder, write_atomically
from fuselab.store.records import Manifest, Row, Sweep
from fuselab.verdicts import Evaluation, TheirStatus

FOLDER = "traces"
WITH_ERRORS = ("PASSED", "INCORRECT_NUMERICAL")  # their schemas allow `correctness` only with these
# flashinfer-bench has fewer statuses.
IN_FLASHINFER: dict[TheirStatus, TheirStatus] = {"INVALID_REFERENCE": "RUNTIME_ERROR"}


def _correctness(evaluation: Evaluation, manifest: Manifest) -> dict[str, Any]:
    errors = {"max_relative_error": evaluation.max_relative_error, "max_absolute_error": evaluation.max_absolute_error}
    if manifest.its_bench.benchmark == "SOL-ExecBench":
        return errors | {"has_nan": evaluation.has_nan, "has_inf": evaluation.has_inf}
    if evaluation.has_nan or evaluation.has_inf:
        return dict.fromkeys(errors, "Infinity" if evaluation.has_inf else "NaN")
    return errors


def _performance(row: Row) -> dict[str, float]:
    """Gives the medians. Zeros, their schemas' default, stand for a time that is missing or not to be trusted."""
    is_timed = bool(row.timing and not row.timing.disturbed)
    latency = row.latency.median if is_timed else 0.0
    baseline = speedups.baseline_latency(row) if is_timed else None
    reference = baseline.median if baseline else 0.0
    speedup = reference / latency if latency else 0.0
    return {"latency_ms": latency, "reference_latency_ms": reference, "speedup_factor": speedup}


def _trace(row: Row, status: TheirStatus, manifest: Manifest) -> dict[str, Any]:
    bench, machine, verdict = manifest.its_bench, manifest.machine, row.verdict
    problem = bench.written[row.workload]
    log = [f"fuselab: {verdict.status}. {verdict.cause}".strip(), verdict.detail]
    evaluation = {
        "status": IN_FLASHINFER.get(status, status) if bench.benchmark == "flashinfer-bench" else status,
        "environment": {"hardware": machine.name, "libs": machine.versions},
        "timestamp": manifest.started.isoformat(),
        "log": "\n".join(filter(None, log)),
        "correctness": _correctness(verdict.evaluation, manifest)
        if verdict.evaluation and status in WITH_ERRORS
        else None,
        "performance": _performance(row) if status == "PASSED" else None,
    }
    return {
        "definition": problem.definition,
        "workload": json.loads(problem.workloads[listed_number(row.shape)]),
        "solution": bench.attempts[row.variant].solution,
        "evaluation": evaluation,
    }


def write(folder: SweepFolder, sweep: Sweep) -> None:
    """Writes a file for each run and problem, with a line for each row on which their test has a verdict."""
    manifest = sweep.manifest
    bench = manifest.its_bench
    for run in bench.runs:  # it may have lost its solutions of a problem
        for stale in list((folder.eval_results / run / FOLDER).glob("*.jsonl")):
            stale.unlink()
    lines: dict[Path, list[str]] = defaultdict(list)
    for row in sweep.rows:
        if status := results.their_status(row, manifest):
            path = folder.eval_results / bench.attempts[row.variant].run / FOLDER / f"{row.workload}.jsonl"
            lines[path].append(json.dumps(_trace(row, status, manifest)) + "\n")
    for path, own in lines.items():
        write_atomically(path, "".join(own))
