"""The records as one flat table: the columns of results.csv, and what analysis and MLflow are given."""

import math
from pathlib import Path
from typing import Any

import pandas as pd

from fuselab.measure.statistics import estimate
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import BASELINE
from fuselab.store.folder import SweepFolder, write_atomically
from fuselab.store.records import Bench, Row, Sweep

SIZES = list(Gemm._fields)
NUMBERS = ["level", "problem", "sample"]  # in a bench
# fmt: off
MEASURES = [
    "rel_error", "max_abs_error", "latency_ms", "latency_low_ms", "latency_high_ms", "speedup",
    "launch_ms", "peak_memory_bytes", "samples",
]
SUSTAINED = ["sustained_ms", "sustained_clock_mhz", "sustained_power_w"]
COLUMNS = [
    "workload", "variant", "device", *SIZES, "family", "precision", "status", "cause", *MEASURES, "throttled", "notes",
    "shape", "meets", "kernelbench", "own_kernel", "cause_kind", "run", *NUMBERS, *SUSTAINED, "disturbed",
]
# fmt: on
USERS_TEXT = ["workload", "variant", "cause", "notes", "run"]
COUNTS = [*SIZES, *NUMBERS, "peak_memory_bytes", "samples"]


def _kernelbench(row: Row) -> str | None:
    """A candidate that does not build or run fails there too."""
    passes = row.verdict.passes_allclose
    tried = row.verdict.status not in ("skipped", "unjudged", "invalid") and not row.verdict.machine_fault
    if passes is None and row.family == "candidate" and tried:
        passes = False
    return None if passes is None else "pass" if passes else "fail"


def caught_build_note(row: Row) -> str:
    return f"A build failed, and it caught the error: {row.verdict.caught_build}."


def notes_on_its_kernels(row: Row) -> list[str]:
    """Says if a candidate's result may be PyTorch's work and not its own."""
    notes = []
    if row.verdict.caught_build:
        notes.append(caught_build_note(row))
    if row.own_kernel is False:
        notes.append("It ran no kernel of its own, only PyTorch's operators.")
    return notes


def _flatten(row: Row) -> dict[str, Any]:
    verdict, timing = row.verdict, row.timing
    own_kernel = row.own_kernel
    flat = row.model_dump(include={"workload", "variant", "family", "precision"})
    flat |= {size: getattr(row.shape, size) for size in SIZES} | {"shape": str(row.shape)}
    flat |= {"status": verdict.status, "cause": verdict.cause, "meets": verdict.meets, "kernelbench": _kernelbench(row)}
    flat["cause_kind"] = verdict.kind
    flat["own_kernel"] = None if own_kernel is None else "yes" if own_kernel else "no"
    notes = [*notes_on_its_kernels(row), *verdict.notes, *((*timing.notes, *timing.doubts) if timing else ())]
    if timing and timing.disturbed:
        flat["disturbed"] = timing.disturbed
        notes.insert(0, f"Its timing was disturbed. {timing.disturbed}")
    flat["notes"] = " ".join(notes)
    if check := verdict.shown_check:
        flat |= {"rel_error": check.error.norm, "max_abs_error": check.max_abs_error}
    if timing:
        flat |= dict(zip(("latency_ms", "latency_low_ms", "latency_high_ms"), estimate(timing.samples_ms), strict=True))
        flat |= {"launch_ms": timing.launch_ms, "samples": len(timing.samples_ms)}
        flat["throttled"] = None if timing.throttled is None else ", ".join(timing.throttled) or "no"
    if timing and (held := timing.sustained):
        flat |= dict(zip(SUSTAINED, (held.median_ms, held.clock_mhz, held.power_w), strict=True))
    if row.footprint:
        flat["peak_memory_bytes"] = row.footprint.peak_bytes
    return flat


def _place(row: Row, bench: Bench | None) -> dict[str, Any]:
    if not bench:
        return {}
    attempt, (level, problem) = bench.attempts.get(row.variant), bench.problems[row.workload]
    return {"level": level, "problem": problem} | ({"run": attempt.run, "sample": attempt.sample} if attempt else {})


def table(sweep: Sweep) -> pd.DataFrame:
    """One line a row, in the rows' order. A speed-up is over the eager that was interleaved with the row, if any."""
    device, bench = sweep.manifest.machine.device, sweep.manifest.bench
    lines: list[dict[str, Any]] = [
        _flatten(row) | {"device": row.device or device} | _place(row, bench) for row in sweep.rows
    ]
    eager = {(line["workload"], line["shape"]): line.get("latency_ms") for line in lines if line["variant"] == BASELINE}
    for row, line in zip(sweep.rows, lines, strict=True):
        if row.timing:
            paired = row.timing.baseline_ms
            if reference := estimate(paired).median if paired else eager.get((line["workload"], line["shape"])):
                line["speedup"] = reference / line["latency_ms"]
    return pd.DataFrame(lines, columns=COLUMNS).astype(dict.fromkeys(SIZES + NUMBERS + MEASURES + SUSTAINED, float))


def _with_counts(lines: pd.DataFrame) -> pd.DataFrame:
    return lines.astype({name: "Int64" for name in COUNTS if name in lines})


def write_table(path: Path, lines: pd.DataFrame) -> None:
    lines = _with_counts(lines)
    for name in lines.columns.intersection(USERS_TEXT):  # a spreadsheet would run text that starts as a formula does
        lines[name] = lines[name].replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    write_atomically(path, lines.to_csv(index=False, float_format="%.6g"))


def write_csv(folder: SweepFolder, lines: pd.DataFrame) -> None:
    write_table(folder.csv, lines)


def for_json(lines: pd.DataFrame) -> list[dict[Any, Any]]:
    """Keyed as the CSV. What is empty there is None, and so is an infinite error, for which JSON has no number."""

    def plain(value: Any) -> Any:
        return None if pd.isna(value) or value in ("", math.inf) else value

    return [{key: plain(value) for key, value in line.items()} for line in _with_counts(lines).to_dict("records")]
