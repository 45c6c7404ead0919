"""The records as one flat table: the columns of results.csv, and what analysis and MLflow are given."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import BASELINE
from fuselab.store.folder import write_atomically
from fuselab.store.records import Manifest, Row, Sweep
from fuselab.store.speedups import speedup
from fuselab.verdicts import Status, TheirStatus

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
    "backward", "fails_on", "own_kernel_share", "their_status",
]
# fmt: on
USERS_TEXT = ["workload", "variant", "cause", "notes", "run"]
COUNTS = [*SIZES, *NUMBERS, "peak_memory_bytes", "samples"]
NUMERIC = [*SIZES, *NUMBERS, *MEASURES, *SUSTAINED, "own_kernel_share"]
ENDINGS_THERE: dict[Status, TheirStatus] = {"build_failed": "COMPILE_ERROR", "timeout": "TIMEOUT"}
# With these statuses, only running a benchmark's own test could tell whether it passes.
MAY_PASS_THEIR_TEST = ("correct", "wrong", "skipped", "unjudged", "invalid")

Line = dict[str, Any]  # by column


def _kernelbench(row: Row) -> str | None:
    """Gives the verdict of the benchmark's own test. A candidate that does not build or run fails there too."""
    verdict = row.verdict
    if verdict.evaluation:
        return "pass" if verdict.evaluation.status == "PASSED" else "fail"
    if verdict.passes_allclose is not None:
        return "pass" if verdict.passes_allclose else "fail"
    fails_anywhere = verdict.status not in MAY_PASS_THEIR_TEST and not verdict.machine_fault
    return "fail" if row.family == "candidate" and fails_anywhere else None


def their_status(row: Row, manifest: Manifest) -> TheirStatus | None:
    """Gives a solution's status in its own benchmark. Where that test did not run to its end, our status tells why."""
    if not manifest.bench or manifest.bench.benchmark == "KernelBench" or row.family != "candidate":
        return None
    if row.verdict.evaluation:
        return row.verdict.evaluation.status
    if not _kernelbench(row):
        return None
    if row.verdict.status == "invalid" and manifest.bench.benchmark == "flashinfer-bench":
        return "COMPILE_ERROR"  # it counts an import as a build
    return ENDINGS_THERE.get(row.verdict.status, "RUNTIME_ERROR")


def caught_build_note(row: Row) -> str:
    """Words the failed build that a candidate caught."""
    return f"A build failed, and it caught the error: {row.verdict.caught_build}."


def notes_on_its_kernels(row: Row) -> list[str]:
    """Says if a candidate's result may be PyTorch's work and not its own."""
    notes = []
    if row.verdict.caught_build:
        notes.append(caught_build_note(row))
    if row.own_kernel is False:
        notes.append("It ran no kernel of its own, only PyTorch's operators.")
    return notes


def failed_probes(rows: Iterable[Row]) -> list[str]:
    """Lists the probes that fail in any of a candidate's rows, each once."""
    return list(dict.fromkeys(probe for row in rows for probe in row.verdict.failed_probes))


def notes_on_failed_probes(row: Row) -> list[str]:
    """Words each probe that a candidate fails, unless that is its cause already."""
    failed = [probe for probe in row.verdict.probes if probe.outcome == "failed"]
    if row.verdict.status == "wrong" and row.verdict.cause_kind.split("+")[0] == "probe":
        failed = failed[1:]
    return [f"It fails the probe {probe.probe} ({probe.trial}). {probe.reason}" for probe in failed]


def _notes(row: Row) -> str:
    notes = [*notes_on_failed_probes(row), *notes_on_its_kernels(row), *row.verdict.notes]
    if row.timing:
        notes += [*row.timing.notes, *row.timing.doubts]
    if row.timing and row.timing.disturbed:
        notes.insert(0, f"Its timing was disturbed. {row.timing.disturbed}")
    return " ".join(notes)


def _identity_columns(row: Row, manifest: Manifest) -> Line:
    line: Line = {
        "workload": row.workload,
        "variant": row.variant,
        "device": row.device or manifest.machine.device,
        "family": row.family,
        "precision": row.precision,
        "shape": str(row.shape),
        "backward": "yes" if row.backward else "no",
    }
    line |= {size: getattr(row.shape, size) for size in SIZES}
    if manifest.command == "bench":
        bench = manifest.its_bench
        line["level"], line["problem"] = bench.problems[row.workload]
        if attempt := bench.attempts.get(row.variant):
            line |= {"run": attempt.run, "sample": attempt.sample}
    return line


def _verdict_columns(row: Row) -> Line:
    verdict = row.verdict
    line: Line = {
        "status": verdict.status,
        "cause": verdict.cause,
        "cause_kind": verdict.kind,
        "meets": verdict.meets,
        "fails_on": "+".join(verdict.failed_probes),
        "kernelbench": _kernelbench(row),
        "own_kernel": {True: "yes", False: "no", None: None}[row.own_kernel],
        "own_kernel_share": row.own_kernel_share,
        "notes": _notes(row),
    }
    if check := verdict.shown_check:
        line |= {"rel_error": check.error.norm, "max_abs_error": check.max_abs_error}
    return line


def _measured_columns(row: Row, eager: Row | None) -> Line:
    line: Line = {}
    if row.footprint:
        line["peak_memory_bytes"] = row.footprint.peak_bytes
    timing = row.timing
    if not timing:
        return line
    line["latency_ms"], line["latency_low_ms"], line["latency_high_ms"] = row.latency
    line |= {"launch_ms": timing.launch_ms, "samples": len(timing.samples_ms)}
    if effect := speedup(row, eager):
        line["speedup"] = effect.value
    if timing.throttled is not None:
        line["throttled"] = ", ".join(timing.throttled) or "no"
    if timing.disturbed:
        line["disturbed"] = timing.disturbed
    if held := timing.sustained:
        line["sustained_ms"] = held.median_ms
        line["sustained_clock_mhz"] = held.clock_mhz
        line["sustained_power_w"] = held.power_w
    return line


def _lines(sweep: Sweep) -> list[Line]:
    """Makes one line for each row, in the rows' order. A line lacks the columns that do not apply to it."""
    eagers = {(row.workload, str(row.shape)): row for row in sweep.rows if row.variant == BASELINE}
    lines = []
    for row in sweep.rows:
        eager = eagers.get((row.workload, str(row.shape)))
        line = _identity_columns(row, sweep.manifest) | _verdict_columns(row) | _measured_columns(row, eager)
        lines.append(line | {"their_status": their_status(row, sweep.manifest)})
    return lines


def table(sweep: Sweep) -> pd.DataFrame:
    """Makes the flat table, with one line for each row, in the rows' order."""
    return pd.DataFrame(_lines(sweep), columns=COLUMNS).astype(dict.fromkeys(NUMERIC, float))


def _with_whole_counts(lines: pd.DataFrame) -> pd.DataFrame:
    """Makes the counts integers. They are floats until here, so that a missing one can be NaN."""
    return lines.astype({name: "Int64" for name in COUNTS if name in lines})


def write_csv(path: Path, lines: pd.DataFrame) -> None:
    """Writes a table as CSV. Users' text that a spreadsheet would run as a formula gets a quote before it."""
    lines = _with_whole_counts(lines)
    for name in lines.columns.intersection(USERS_TEXT):
        lines[name] = lines[name].replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    write_atomically(path, lines.to_csv(index=False, float_format="%.6g"))


def _json_value(value: Any) -> Any:
    """Gives None for what is empty in a CSV, and for an infinite error, for which JSON has no number."""
    return None if pd.isna(value) or value in ("", math.inf) else value


def for_json(lines: pd.DataFrame) -> list[dict[Any, Any]]:
    """Turns a table, such as a bench's scores, into dicts that are keyed as its CSV."""
    records = _with_whole_counts(lines).to_dict("records")
    return [{key: _json_value(value) for key, value in record.items()} for record in records]


def rows_for_json(sweep: Sweep) -> list[Line]:
    """Turns a sweep's rows into dicts that are keyed as its CSV. It makes no table, which would take 20 ms."""
    return [{name: _json_value(line.get(name)) for name in COLUMNS} for line in _lines(sweep)]
