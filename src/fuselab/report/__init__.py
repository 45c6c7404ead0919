"""Writes the views of a sweep folder: results.csv, figure.svg, and report.html as one file that needs no network."""

import shlex
from typing import Any

import jinja2
import pandas as pd

from fuselab import results
from fuselab.analysis import explain, kernels, landscape, overview, study
from fuselab.analysis.beliefs import beliefs
from fuselab.analysis.study import Place
from fuselab.records import Sweep, SweepFolder, write_atomically
from fuselab.report import canvas, figures, sizes


def _blank_if_missing(show: Any) -> Any:
    return lambda value, *more: "" if value is None or pd.isna(value) else show(value, *more)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fuselab.templates", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "digits": _blank_if_missing(lambda value, unit="", per=1: study.digits(value / per) + unit),
        "duration": _blank_if_missing(study.duration),
        "show": _blank_if_missing(lambda value, layout="": format(value, layout)),
    }
    environment.globals["colours"] = canvas.FAMILY_COLOURS
    return environment


def _chapter(sweep: Sweep, places: list[Place], focus: Place, rows: pd.DataFrame) -> dict[str, Any]:
    """The findings and figures of one workload that has timed rows."""
    ceilings, gpu = sweep.evidence.ceilings, sweep.manifest.machine.capability is not None
    predictions = [found for place in places if (found := explain.prediction(place, ceilings, gpu))]
    return {
        "focus": focus,
        "headline": landscape.headline(focus),
        "reason": explain.beyond_fp32(sweep, focus, focus.best()),
        "overall": landscape.overall(places),
        "squares": explain.squares(focus),
        "gemm_share": explain.on_gemm_share(focus),
        "time_by_kernel": figures.time_by_kernel(focus),
        "kernels": [(row, kernels.facts(sweep, row)) for row in focus.rows.values()],
        "roofline": sizes.roofline(places, ceilings),
        "ladder": explain.ladder(sweep, focus),
        "predictions": predictions,
        "on_predictions": explain.on_predictions(predictions),
        "tuned": explain.tuned(sweep, focus),
        "manual_wins": landscape.manual_wins(places),
        "across_sizes": [
            *sizes.maps(places),
            *(sizes.scaling(places, size) for size in range(3)),
            sizes.speedups(rows),
        ],
        "ranking": overview.ranking(rows).to_dict("records"),
        "on_front": landscape.on_front(focus),
        "accuracy": [figures.accuracy(focus), sizes.errors(places)],
    }


def _lines(sweep: Sweep, table: pd.DataFrame, warnings: dict[str, str]) -> list[dict[str, Any]]:
    runs = sweep.runs
    link = f"{runs.address}/#/experiments/{runs.experiment}/runs/" if runs.address.startswith("http") else ""
    return [
        {**line, "row": row, "warning": warnings.get(row.key, ""), "run": runs.ids.get(row.key), "link": link}  # type: ignore[dict-item]
        for row, line in zip(sweep.rows, table.to_dict("records"), strict=True)
    ]


def render(sweep: Sweep) -> tuple[str, canvas.Picture | None]:
    """The page, and its main figure."""
    table, manifest, places = results.table(sweep), sweep.manifest, study.places(sweep)
    by_workload = {str(name): rows for name, rows in table.groupby("workload", sort=False)}
    warnings, chapters = kernels.under_floor(sweep), {}
    with canvas.style():
        for name, rows in by_workload.items():
            own = [place for place in places if place.workload == name]
            if focus := study.focus(own):
                chapters[name] = _chapter(sweep, own, focus, rows)
        main = figures.answer([c["focus"] for c in chapters.values()], manifest.machine.name) if chapters else None
        verdicts = {name: sizes.verdicts(rows) for name, rows in by_workload.items()}
        failures = [
            (row, row.verdict.autopsy and figures.error_map(row.verdict.autopsy, row.shape))
            for row in overview.failures(sweep)
        ]
    page = (
        _environment()
        .get_template("report.html")
        .render(
            sweep=sweep,
            command=shlex.join(["fuselab", "sweep", *manifest.overrides]),
            main=main,
            chapters=chapters,
            why=explain.title([square for chapter in chapters.values() for square in chapter["squares"]]),
            verdicts=verdicts,
            failures=failures,
            beliefs=beliefs(sweep, places),
            surprises=overview.surprises(table, manifest) + [f"{key}: {text}" for key, text in warnings.items()],
            throttled=int((table.throttled.notna() & (table.throttled != "no")).sum()),
            skips=table[table.status == "skipped"].groupby("cause", sort=False).variant.unique().to_dict(),
            lines=_lines(sweep, table, warnings),
        )
    )
    return page, main


def write(folder: SweepFolder, sweep: Sweep) -> None:
    results.write_csv(folder, sweep)
    page, main = render(sweep)
    write_atomically(folder.report, page)
    if main:
        write_atomically(folder.figure, main.svg)
