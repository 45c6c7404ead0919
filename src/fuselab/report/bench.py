"""Writes the views of a bench: results.csv, scores.csv, each run's eval_results.json, figure.svg and report.html."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fuselab.analysis import bench as findings
from fuselab.analysis import candidates, scores
from fuselab.analysis.bench import Scored
from fuselab.analysis.overview import NO_VERDICT
from fuselab.report import canvas, eval_results, markup, page
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Bench, Sweep

RUN_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
MOST_PANELS, LONGEST_LABEL, POINTS = 4, 32, 400
LARGEST_P = 10
MARKS = {"faster": "▲", "correct": "✓", "wrong": "✗", "failed": "!", "open": "?"}  # readable without the colours


def _curves(found: Scored, bench: Bench) -> canvas.Picture | None:
    attempts = found.attempts
    if attempts.speedup.isna().all():
        return None
    counts = scores.problem_counts(bench)
    panels = {f"level {level}": (attempts[attempts.level == level], count) for level, count in counts.items()}
    if len(panels) > MOST_PANELS:
        panels = {"all levels": (attempts, found.problems)}
    reach = min(LARGEST_P, max(2.2, 1.1 * attempts.speedup.max()))
    thresholds = np.linspace(0, reach, POINTS).tolist()

    def draw(width: float) -> Figure:
        down, across = (1, len(panels)) if width == canvas.WIDE else (len(panels), 1)
        columns = 4 if width == canvas.WIDE else 1
        height = 2.5 * down + 0.2 * math.ceil(len(bench.runs) / columns)
        figure, every = canvas.canvas(height, down, across, width, sharey=True)
        for axes, (title, (own, problems)) in zip(every, panels.items(), strict=True):
            looks = itertools.cycle(itertools.product(("-", "--", ":"), RUN_COLOURS))
            for run, (dashes, colour) in zip(bench.runs, looks, strict=False):
                curve = scores.fast_curve(own[own.run == run], problems, thresholds)
                label = f" {canvas.shortened(run, LONGEST_LABEL)}"  # a label that starts with _ would be hidden
                axes.step(thresholds, curve, dashes, where="post", color=colour, lw=1.8, label=label)
            axes.axvline(1, color=canvas.QUIET, lw=0.8, dashes=(3, 3))
            axes.set(xlim=(0, reach), ylim=(-0.02, 1.02), xlabel="p: speed-up over eager")
            axes.set_title(
                f"{title}, {findings.counted(problems, 'problem')}", loc="left", fontweight="bold", fontsize=9
            )
        every[0].set_ylabel("fast_p")
        every[0].yaxis.set_major_formatter(PercentFormatter(1))
        canvas.legend(figure, every[0].get_legend_handles_labels()[0], columns)
        return figure

    caption = (
        "fast_p is the share of a problem's attempts that are correct and over p times as fast as PyTorch eager, "
        "averaged over the problems."
    )
    return canvas.in_both_widths(draw, caption)


def _look(attempt: dict[Any, Any]) -> str:
    if attempt["correct"]:
        return "faster" if attempt["speedup"] > 1 else "correct"
    if attempt["status"] in (*NO_VERDICT, "missing"):
        return "open"
    return "wrong" if attempt["status"] == "wrong" else "failed"


def _listed(attempts: pd.DataFrame) -> list[dict[Any, Any]]:
    return attempts.reset_index(names="variant").to_dict("records")


def _grid(attempts: pd.DataFrame, bench: Bench) -> dict[str, dict[str, list[dict[Any, Any]]]]:
    """By problem and then by run, the samples in order."""
    names: dict[tuple[int, int], str] = {
        problem: name for name, problem in sorted(bench.problems.items(), key=lambda item: item[1])
    }
    grid: dict[str, dict[str, list[dict[Any, Any]]]] = {
        name: {run: [] for run in bench.runs} for name in names.values()
    }
    for attempt in _listed(attempts.sort_values("sample")):
        grid[names[attempt["level"], attempt["problem"]]][attempt["run"]].append(attempt | {"look": _look(attempt)})
    return grid


def write(folder: SweepFolder, sweep: Sweep, table: pd.DataFrame) -> Scored:
    manifest, bench = sweep.manifest, sweep.manifest.bench
    assert bench is not None
    found = findings.scored(table, manifest)
    attempts = found.attempts
    results.write_csv(folder, table)
    results.write_table(folder.scores, found.scores)
    eval_results.write(folder, sweep)
    with canvas.style():
        main = _curves(found, bench)
    anchors = {name: f"attempt-{number}" for number, name in enumerate(bench.attempts)}
    # At several sizes, an attempt's link leads to its first failure.
    decisive = {one.row.variant: one.row.key for one in candidates.outcomes(sweep.rows)}
    content = page.shared(sweep, table, ["bench", bench.folder, *bench.runs.values()]) | {
        "question": "How many of these kernels are right, and fast?",
        "findings": [],
        "main": main,
        "answer": findings.headline(found),
        "caveats": findings.caveats(attempts),
        "scores": found.scores.to_dict("records"),
        "largest_k": len(found.scores.dropna(axis=1).filter(like="pass_at_").columns),
        "kinds": findings.failures_by_kind(attempts).to_dict("index"),
        "examples": findings.examples_by_kind(attempts).to_dict("index"),
        "grid": _grid(attempts, bench),
        "marks": MARKS,
        "there_only": _listed(findings.passed_there_only(attempts)),
        "here_only": _listed(findings.passed_here_only(attempts)),
        "without_a_kernel": _listed(findings.without_a_kernel(attempts)),
        "unknown_kernel": _listed(findings.with_an_unknown_kernel(attempts)),
        "caught_builds": {
            row.variant: results.caught_build_note(row) for row in sweep.rows if row.verdict.caught_build
        },
        "precisions": list(table.precision.unique()) or [manifest.config["precision"]],
        "undecidable": findings.undecidable(table).to_dict("records"),
        "anchors": {name: anchors[name] if name in decisive else "all" for name in anchors},
        "targets": {key: anchors[name] for name, key in decisive.items()},
    }
    page.save(folder, markup.environment().get_template("bench.html").render(content), main)
    return found
