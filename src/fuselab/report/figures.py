"""Figures of one shape: who won, where the time goes, what accuracy costs, and where an error lies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fuselab.analysis.kernels import own_times, time_in, trace_conflict
from fuselab.analysis.models import COMPARED, Standing
from fuselab.analysis.timings import CaseTimings, error
from fuselab.analysis.winners import pareto_front
from fuselab.measure.statistics import Estimate
from fuselab.report import canvas
from fuselab.report.canvas import FAMILY_COLOURS, INK, QUIET, WIDE, Picture, logarithmic, new_figure, shortened
from fuselab.report.notation import duration, listed, times
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row
from fuselab.store.speedups import baseline_latency, speedup
from fuselab.verdicts import Diagnosis, Precision

MOST_IN_A_COLUMN = 20  # models
MOST_SPACED_OUT = 10  # models in a column; more stand closer together
MAP_DECADES = 6  # of an error map's colours, on either side of the limit


def _face(row: Row, precision: Precision) -> str:
    """The colour inside a row's marker, which is hollow unless the row is in that precision."""
    return FAMILY_COLOURS[row.family] if row.precision == precision else "white"


def _note_on_hollow_dots(rows: Sequence[Row], precision: Precision) -> str:
    return f" Hollow dots are not {precision}." if any(row.precision != precision for row in rows) else ""


def _name_the_lines(axes: Axes, names: Sequence[str], width: float, lines: int) -> None:
    """Labels the y axis from the top down, with room for that many lines."""
    longest = 34 if width == WIDE else 24
    axes.set_yticks(range(len(names)), [shortened(name, longest) for name in names])
    axes.set_ylim(lines - 0.4, -0.6)


def _eager_beside(row: Row, case: CaseTimings) -> Estimate | None:
    return None if row.variant == BASELINE else baseline_latency(row, case.eager)


def _latency_label(row: Row, case: CaseTimings) -> str:
    took = duration(row.latency.median)
    eager = _eager_beside(row, case)
    effect = speedup(row, case.eager)
    return f"{took} against {duration(eager.median)}: {times(effect)}" if eager and effect else took


def _plot_latency(axes: Axes, place: int, row: Row, case: CaseTimings, precision: Precision) -> None:
    colour = FAMILY_COLOURS[row.family]
    axes.plot([row.latency.low, row.latency.high], [place, place], color=colour)
    axes.plot(row.latency.median, place, "o", color=colour, markerfacecolor=_face(row, precision), ms=7)
    if eager := _eager_beside(row, case):
        axes.plot(eager.median, place, "|", color=INK, ms=10)


def latencies(rows: Sequence[Row], case: CaseTimings, machine: str, precision: Precision) -> Picture:
    """Draws each row's latency beside that of the eager which its speed-up is over."""

    def draw(width: float) -> Figure:
        is_wide = width == WIDE
        line_height = 0.26 if is_wide else 0.55
        figure, (axes,) = new_figure(height=1.2 + line_height * len(rows), width=width)
        for place, row in enumerate(rows):
            _plot_latency(axes, place, row, case, precision)
            label = _latency_label(row, case)
            if is_wide:  # to the right of the plot
                axes.text(1.02, place, label, transform=axes.get_yaxis_transform(), va="center")
            else:  # above the dot, with the name
                label = f"{shortened(row.variant, 44)}\n{label}"
                axes.text(0.01, place - 0.17, label, transform=axes.get_yaxis_transform(), va="bottom")
        logarithmic(axes, "x", "latency (ms), on a log scale")
        if is_wide:
            _name_the_lines(axes, [row.variant for row in rows], width, len(rows))
        else:
            axes.set(yticks=[], ylim=(len(rows) - 0.6, -0.9))
        title = canvas.title(case._replace(precision=precision), str(case.shape), machine, width)
        figure.suptitle(title, x=0.005, ha="left", fontweight="bold", fontsize=9)
        canvas.legend(figure, canvas.family_keys(rows), columns=5 if is_wide else 3)
        return figure

    caption = "A dot is the median latency, and a line its 95% interval."
    if any(_eager_beside(row, case) for row in rows):
        caption += " A black tick is the eager that was timed in turn with that row, and the speed-up is over that one."
    return canvas.in_both_widths(draw, caption + _note_on_hollow_dots(rows, precision))


def _plot_standings(axes: Axes, standings: Sequence[Standing]) -> dict[str, Artist]:
    """Plots each family's gains, a model a line. Returns the legend's entries, by family."""
    keys: dict[str, Artist] = {}
    for family, marker in zip(COMPARED, "o^s", strict=True):
        places = [place for place, standing in enumerate(standings) if family in standing.gains]
        if places:
            gains = [standings[place].gains[family].value for place in places]
            look: dict[str, Any] = {"color": FAMILY_COLOURS[family], "label": canvas.family_label(family)}
            (keys[family],) = axes.plot(gains, places, marker, ms=6, **look)
    axes.axvline(1, color=INK, lw=0.8)
    return keys


def across_models(standings: Sequence[Standing], machine: str) -> Picture:
    """Draws each model's speed-ups over its best baseline."""
    types = listed(sorted({standing.case.precision for standing in standings}))

    def draw(width: float) -> Figure:
        columns = 2 if width == WIDE and len(standings) > MOST_IN_A_COLUMN else 1
        lines = math.ceil(len(standings) / columns)
        line_height = 0.17 if lines > MOST_SPACED_OUT else 0.3
        figure, panels = new_figure(height=1.0 + line_height * lines, width=width, columns=columns, sharex=True)
        keys: dict[str, Artist] = {}
        for column, axes in enumerate(panels):
            own = standings[column * lines : (column + 1) * lines]
            keys |= _plot_standings(axes, own)
            _name_the_lines(axes, [standing.case.workload for standing in own], width, lines)
        for axes in panels:
            logarithmic(axes, "x", "speed-up")
        figure.suptitle(f"{shortened(machine, 40)}, {types}", x=0.005, ha="left", fontweight="bold", fontsize=9)
        canvas.legend(figure, list(keys.values()), columns=3)
        return figure

    caption = "Speed-up over the best baseline, at each model's largest timed shape. Right of the line is faster."
    return canvas.in_both_widths(draw, caption)


def _stack_epilogue(axes: Axes, place: int, row: Row) -> None:
    """Draws a row's kernels other than its GEMM as bars, end to end."""
    start_us = 0.0
    for kernel, ms in own_times(row):
        if kernel.role == "epilogue":
            axes.barh(place, 1e3 * ms, left=start_us, color=FAMILY_COLOURS[row.family], edgecolor="white")
            start_us += 1e3 * ms


def time_by_kernel(case: CaseTimings) -> Picture | None:
    """Draws the time of each competing row's GEMM, and of each kernel after it. None without a trace to rely on."""
    traced = [row for row in case.competing if time_in(row, "gemm")]
    rows = [row for row in traced if not trace_conflict(row)]
    if not rows:
        return None

    def draw(width: float) -> Figure:
        down, across = (1, 2) if width == WIDE else (2, 1)
        height = down * (0.7 + 0.2 * len(rows))
        figure, (gemm, epilogue) = new_figure(height=height, width=width, rows=down, columns=across, sharey=True)
        for place, row in enumerate(rows):
            gemm.plot(time_in(row, "gemm"), place, "o", color=FAMILY_COLOURS[row.family], ms=7)
            _stack_epilogue(epilogue, place, row)
        logarithmic(gemm, "x", "the GEMM (ms)")
        _name_the_lines(gemm, [row.variant for row in rows], width, len(rows))
        epilogue.set_xlabel("each kernel after it (µs)")
        epilogue.grid(False, axis="y")
        return figure

    caption = f"Time by kernel at {case.shape}, from the profiler's trace. An epilogue inside a GEMM counts as GEMM."
    ran_on_a_gpu = any(kernel.blocks for row in rows for kernel, _ in own_times(row))
    if not ran_on_a_gpu:
        caption += " On a CPU the trace has whole operators, and not the loops that torch.compile writes."
    if set_aside := [row.variant for row in traced if trace_conflict(row)]:
        caption += f" Set aside, because trace and timing disagree: {listed(set_aside)}."
    return canvas.in_both_widths(draw, caption)


def accuracy(case: CaseTimings, precision: Precision) -> Picture | None:
    """Draws error against latency. A logarithmic axis has no place for a row without any error."""
    rows = [row for row in case.rows.values() if error(row) > 0]
    if len(rows) < 2:
        return None
    figure, (axes,) = new_figure(height=3.7)
    front = [row for row in pareto_front(case) if error(row) > 0]
    front_ms = [row.latency.median for row in front]
    axes.step(front_ms, [error(row) for row in front], "--", where="post", color=QUIET, lw=0.8)
    for row in sorted(rows, key=lambda row: row.variant == BASELINE):  # eager last, so that nothing covers it
        point = row.latency.median, error(row)
        axes.plot(*point, "o", ms=6, color=FAMILY_COLOURS[row.family], markerfacecolor=_face(row, precision))
    logarithmic(axes, "x", "latency (ms)")
    axes.margins(0.12)
    logarithmic(axes, "y", "error against float64")
    canvas.legend(figure, canvas.family_keys(rows), columns=3)
    named = [row for row in rows if row in front or row.variant == BASELINE]
    canvas.label_points(figure, axes, [(shortened(row.variant, 24), (row.latency.median, error(row))) for row in named])
    caption = (
        f"Error against latency at {case.shape}. Down and left is better, and the dashed line joins the best choices."
    )
    return canvas.picture(figure, caption + _note_on_hollow_dots(rows, precision))


def error_map(diagnosis: Diagnosis) -> Picture:
    """Draws where in a wrong tensor the error is over its limit."""
    figure, (axes,) = new_figure(height=2.3)
    rows, columns = diagnosis.size
    image = axes.imshow(
        np.array(diagnosis.error_map),
        cmap=sns.color_palette("vlag", as_cmap=True),
        vmin=-MAP_DECADES,
        vmax=MAP_DECADES,
        aspect="auto",
        extent=(0, columns, rows, 0),
        interpolation="none",
    )
    axes.set(xlabel="column (index)", ylabel="row (index)")
    axes.locator_params(integer=True)
    axes.grid(False)
    bar = figure.colorbar(image, label="error / limit")
    bar.set_ticks([-6, -3, 0, 3, 6], labels=["1e-6", "1e-3", "1", "1e3", "1e6"])
    key = "Red is over the limit." if np.max(diagnosis.error_map) > 0 else "No single element of it is over its limit."
    return canvas.picture(figure, f"The error in {diagnosis.tensor}, on the {diagnosis.trial} input. {key}")
