"""Writes the views of a sweep folder: results.csv, and report.html as one file that needs no network."""

import math
import shlex

import jinja2
import pandas as pd

from fuselab import results
from fuselab.analysis import overview
from fuselab.records import Sweep, SweepFolder, write_atomically
from fuselab.report import figures


def _number(value: float, layout: str, unit: str = "") -> str:
    return "" if math.isnan(value) else format(value, layout) + unit


def _three_digits(value: float, unit: str = "") -> str:
    return _number(value, ",.0f" if value >= 100 else "#.3g", unit)


def _section(rows: pd.DataFrame) -> dict[str, object]:
    return {
        "ranking": overview.ranking(rows).to_dict("records"),
        "winners": overview.winners(rows),
        "figures": figures.for_workload(rows),
    }


def render(sweep: Sweep) -> str:
    table, manifest = results.table(sweep), sweep.manifest
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fuselab.templates", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "three_digits": _three_digits}
    lines = [
        line | {"detail": row.verdict.detail} for row, line in zip(sweep.rows, table.to_dict("records"), strict=True)
    ]
    witnesses = {name: str(declared.witness) for name, declared in manifest.variants.items() if declared.witness}
    return environment.get_template("report.html").render(
        manifest=manifest,
        command=shlex.join(["fuselab", "sweep", *manifest.overrides]),
        lines=lines,
        witnessed=[line for line in lines if line["shape"] == witnesses.get(line["variant"])],
        skips=table[table.status == "skipped"].groupby("cause", sort=False).variant.unique().to_dict(),
        throttled=int((table.throttled.notna() & (table.throttled != "no")).sum()),
        surprises=overview.surprises(table, manifest),
        sections={name: _section(rows) for name, rows in table.groupby("workload", sort=False)},
        colours=figures.FAMILY_COLOURS,
    )


def write(folder: SweepFolder, sweep: Sweep) -> None:
    results.write_csv(folder, sweep)
    write_atomically(folder.report, render(sweep))
