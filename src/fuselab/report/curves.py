"""The figure that opens a bench's report: each run's fast_p against p."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fuselab.analysis import scores
from fuselab.report import canvas
from fuselab.report.notation import counted
from fuselab.store.records import Bench

RUN_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
RUN_DASHES = ("-", "--", ":")
MOST_PANELS = 4  # with more levels, one panel has them all
LONGEST_LABEL = 32
POINTS = 400
LEAST_REACH, MOST_REACH = 2.2, 10  # the largest p that is drawn


class _Panel(NamedTuple):
    title: str
    attempts: pd.DataFrame
    problems: int


def _panels(found: scores.Scored, bench: Bench) -> list[_Panel]:
    attempts = found.attempts
    counts = scores.problem_counts(bench)
    if len(counts) > MOST_PANELS:
        return [_Panel("all levels", attempts, found.problems)]
    return [_Panel(f"level {level}", attempts[attempts.level == level], count) for level, count in counts.items()]


def _plot(axes: Axes, panel: _Panel, runs: Sequence[str], reach: float) -> None:
    thresholds = np.linspace(0, reach, POINTS).tolist()
    looks = itertools.cycle(itertools.product(RUN_DASHES, RUN_COLOURS))
    for run, (dashes, colour) in zip(runs, looks, strict=False):
        curve = scores.fast_curve(panel.attempts[panel.attempts.run == run], panel.problems, thresholds)
        label = f" {canvas.shortened(run, LONGEST_LABEL)}"  # a label that starts with _ would be hidden
        axes.step(thresholds, curve, dashes, where="post", color=colour, lw=1.8, label=label)
        axes.plot(0, curve[0], "o", color=colour, ms=4, clip_on=False)
    axes.axvline(1, color=canvas.QUIET, lw=0.8, dashes=(3, 3))
    axes.set(xlim=(0, reach), ylim=(-0.02, 1.02), xlabel="p: speed-up over eager")
    axes.set_title(f"{panel.title}, {counted(panel.problems, 'problem')}", loc="left", fontweight="bold", fontsize=9)


def figure(found: scores.Scored, bench: Bench) -> canvas.Picture | None:
    """Draws a panel for each level, if any attempt has a speed-up."""
    if found.attempts.speedup.isna().all():
        return None
    panels = _panels(found, bench)
    reach = min(MOST_REACH, max(LEAST_REACH, 1.1 * found.attempts.speedup.max()))

    def draw(width: float) -> Figure:
        is_wide = width == canvas.WIDE
        down, across = (1, len(panels)) if is_wide else (len(panels), 1)
        legend_columns = 4 if is_wide else 1
        height = 2.5 * down + 0.2 * math.ceil(len(bench.runs) / legend_columns)
        drawn, every_axes = canvas.new_figure(height=height, width=width, rows=down, columns=across, sharey=True)
        for axes, panel in zip(every_axes, panels, strict=True):
            _plot(axes, panel, list(bench.runs), reach)
        first = every_axes[0]
        first.set_ylabel("fast_p")
        first.yaxis.set_major_formatter(PercentFormatter(1))
        handles, _ = first.get_legend_handles_labels()
        canvas.legend(drawn, handles, columns=legend_columns)
        return drawn

    caption = (
        "fast_p is the share of a problem's attempts that are correct and over p times as fast as PyTorch eager, "
        "averaged over the problems."
    )
    if (found.attempts.correct & found.attempts.speedup.isna()).any():
        caption += (
            " The dots are fast_0. A curve falls from there at once by the attempts that have no reliable timing."
        )
    return canvas.in_both_widths(draw, caption)
