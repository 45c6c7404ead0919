"""Writes the views of a sweep or a check: results.csv, figure.svg, and report.html as one self-contained file."""

import shlex
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fuselab.analysis import kernels, overview
from fuselab.report import canvas, check, figures, markup
from fuselab.report import sweep as sweep_report
from fuselab.store import results
from fuselab.store.folder import SweepFolder, write_atomically
from fuselab.store.records import Sweep

MOST_ERROR_MAPS = 40


def shared(sweep: Sweep, table: pd.DataFrame, arguments: Sequence[str]) -> dict[str, Any]:
    """What page.html needs, for every kind of report. `arguments` are the command's, without its overrides."""
    runs, warnings = sweep.runs, kernels.under_floor(sweep)
    lines = zip(sweep.rows, table.to_dict("records"), strict=True)
    return {
        "sweep": sweep,
        "kind": arguments[0],
        "command": shlex.join(["fuselab", *arguments, *sweep.manifest.overrides]),
        "lines": [{**line, "row": row, "warning": warnings.get(row.key, "")} for row, line in lines],
        "runs_at": f"{runs.address}/#/experiments/{runs.experiment}/runs/" if runs.address.startswith("http") else "",
        "warnings": warnings,
        "throttled": int((table.throttled.notna() & (table.throttled != "no")).sum()),
        "disturbed": int(table.disturbed.count()),
        "skips": table[table.status == "skipped"].groupby("cause", sort=False).variant.unique().to_dict(),
    }


def render(sweep: Sweep, table: pd.DataFrame) -> tuple[str, canvas.Picture | None]:
    """The page, and its main figure. `table` is that of `results`."""
    manifest = sweep.manifest
    kind = manifest.command
    report = {"check": check, "sweep": sweep_report}[kind]
    with canvas.style():
        content = report.content(sweep, table)
        failures = [
            (
                row,
                figures.error_map(row.verdict.diagnosis)
                if row.verdict.diagnosis and number < MOST_ERROR_MAPS
                else None,
            )
            for number, row in enumerate(overview.failures(sweep))
        ]
    content |= shared(sweep, table, [kind, *manifest.files, *manifest.models])
    return markup.environment().get_template(f"{kind}.html").render(content, failures=failures), content["main"]


def save(folder: SweepFolder, page: str, main: canvas.Picture | None) -> None:
    write_atomically(folder.report, page)
    if main:
        write_atomically(folder.figure, main.svg)
    else:
        folder.figure.unlink(missing_ok=True)  # it would show rows that have since changed


def write(folder: SweepFolder, sweep: Sweep, table: pd.DataFrame | None = None) -> None:
    table = results.table(sweep) if table is None else table
    results.write_csv(folder, table)
    save(folder, *render(sweep, table))
