"""Renders report.html, as one self-contained file."""

import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from fuselab.analysis import kernels
from fuselab.report import bench, canvas, check, markup
from fuselab.report import sweep as sweep_report
from fuselab.report.links import start_of_links
from fuselab.report.wording import on_kernels
from fuselab.spec.terms import Command
from fuselab.store.records import Manifest, Sweep

# Each gives the variables of the command's own template. Among them are `question`, `answer` and `main`.
CONTENTS: dict[Command, Callable[[Sweep, pd.DataFrame], dict[str, Any]]] = {
    "sweep": sweep_report.content,
    "check": check.content,
    "bench": bench.content,
}


class Page(NamedTuple):
    """A report, and its main figure."""

    html: str
    figure: canvas.Picture | None


def _command_line(manifest: Manifest) -> str:
    match manifest.command:
        case "sweep":
            paths = manifest.models
        case "check":
            paths = manifest.files
        case "bench":
            paths = (manifest.its_bench.folder, *manifest.its_bench.runs.values())
    return shlex.join(["fuselab", manifest.command, *paths, *manifest.overrides])


def render(sweep: Sweep, table: pd.DataFrame) -> Page:
    """Renders the report of any command, given its records and their flat table."""
    command = sweep.manifest.command
    with canvas.style():
        own = CONTENTS[command](sweep, table)
    warnings = {key: on_kernels.under_floor(found) for key, found in kernels.under_floor(sweep).items()}
    lines = zip(sweep.rows, table.to_dict("records"), strict=True)
    skipped = table[table.status == "skipped"]
    shared = {
        "sweep": sweep,
        "kind": command,
        "command": _command_line(sweep.manifest),
        "unexpected": [*own.get("unexpected", []), *(f"{key}: {text}" for key, text in warnings.items())],
        "lines": [line | {"row": row, "warning": warnings.get(row.key, "")} for row, line in lines],
        "mlflow_runs_at": start_of_links(sweep.mlflow_runs),
        "throttled": int((table.throttled.notna() & (table.throttled != "no")).sum()),
        "disturbed": int(table.disturbed.count()),
        "skips": skipped.groupby("cause", sort=False).variant.unique().to_dict(),
    }
    html = markup.environment().get_template(f"{command}.html").render(own | shared)
    return Page(html, own["main"])
