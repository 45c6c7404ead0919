"""Figures of one shape: who won, where the time goes, what accuracy costs, and where an error lies."""

import math
from collections.abc import Sequence

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fuselab.analysis.kernels import own_times, time_in, trace_conflict
from fuselab.analysis.models import COMPARED, Standing
from fuselab.analysis.timings import CaseTimings, duration, eager_beside, error, latency, listed, over_eager
from fuselab.analysis.winners import pareto_front
from fuselab.report import canvas as drawing
from fuselab.report.canvas import (
    FAMILY_COLOURS,
    INK,
    QUIET,
    WIDE,
    Picture,
    canvas,
    family_label,
    logarithmic,
    shortened,
)
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row
from fuselab.verdicts import Diagnosis

MOST_IN_A_COLUMN = 20  # models


def _face(row: Row, precision: str = "fp32") -> str:
    """A marker is hollow in another precision."""
    return FAMILY_COLOURS[row.family] if row.precision == precision else "white"


def _name_the_lines(axes: Axes, names: Sequence[str], width: float, lines: int = 0) -> None:
    axes.set_yticks(range(len(names)), [shortened(name, 34 if width == WIDE else 24) for name in names])
    axes.set_ylim((lines or len(names)) - 0.4, -0.6)


def _with_its_eager(row: Row, case: CaseTimings) -> str:
    took, eager, effect = duration(latency(row).median), eager_beside(row, case), over_eager(row, case)
    if row.variant == BASELINE or not (eager and effect):
        return took
    return f"{took} against {duration(eager.median)}: {effect.times}"


def latencies(rows: Sequence[Row], case: CaseTimings, machine: str, precision: str = "fp32") -> Picture:
    """Each row beside the eager that its speed-up is over."""

    def draw(width: float) -> Figure:
        wide = width == WIDE
        figure, (axes,) = canvas(1.2 + (0.26 if wide else 0.55) * len(rows), width=width)
        for place, row in enumerate(rows):
            (median, low, high), colour = latency(row), FAMILY_COLOURS[row.family]
            axes.plot([low, high], [place, place], color=colour)
            axes.plot(median, place, "o", color=colour, markerfacecolor=_face(row, precision), ms=7)
            if row.variant != BASELINE and (eager := eager_beside(row, case)):
                axes.plot(eager.median, place, "|", color=INK, ms=10)
            if wide:
                axes.text(1.02, place, _with_its_eager(row, case), transform=axes.get_yaxis_transform(), va="center")
            else:
                text = f"{shortened(row.variant, 44)}\n{_with_its_eager(row, case)}"
                axes.text(0.01, place - 0.17, text, transform=axes.get_yaxis_transform(), va="bottom")
        logarithmic(axes, "x", "latency (ms), on a log scale")
        if wide:
            _name_the_lines(axes, [row.variant for row in rows], width)
        else:
            axes.set(yticks=[], ylim=(len(rows) - 0.6, -0.9))
        parts = f"{shortened(case.workload, 20)} at {shortened(str(case.shape), 24)}", shortened(machine, 44)
        axes.set_title((", on " if wide else "\n").join(parts), loc="left", fontweight="bold", fontsize=9)
        drawing.legend(figure, drawing.family_keys(rows), 5 if wide else 3)
        return figure

    caption = "A dot is the median latency, and a line its 95% interval."
    if any(row.variant != BASELINE and eager_beside(row, case) for row in rows):
        caption += " A black tick is the eager that was timed in turn with that row, and the speed-up is over that one."
    if any(row.precision != precision for row in rows):
        caption += f" Hollow dots are not {precision}."
    return drawing.in_both_widths(draw, caption)


def across_models(standings: Sequence[Standing], machine: str) -> Picture:
    def draw(width: float) -> Figure:
        columns = 2 if width == WIDE and len(standings) > MOST_IN_A_COLUMN else 1
        lines = math.ceil(len(standings) / columns)
        figure, panels = canvas(1.0 + (0.17 if lines > 10 else 0.3) * lines, 1, columns, width, sharex=True)
        keys = {}
        for number, axes in enumerate(panels):
            own = standings[number * lines : (number + 1) * lines]
            for family, marker in zip(COMPARED, "o^s", strict=True):
                if points := [(one.gains[family].value, y) for y, one in enumerate(own) if family in one.gains]:
                    look = {"color": FAMILY_COLOURS[family], "label": family_label(family)}
                    (keys[family],) = axes.plot(*zip(*points, strict=True), marker, ms=6, **look)  # type: ignore[arg-type]
            axes.axvline(1, color=INK, lw=0.8)
            _name_the_lines(axes, [one.case.workload for one in own], width, lines)
        for axes in panels:
            logarithmic(axes, "x", "speed-up")
        figure.suptitle(f"{shortened(machine, 40)}, fp32", x=0.005, ha="left", fontweight="bold", fontsize=9)
        drawing.legend(figure, list(keys.values()), 3)
        return figure

    caption = "Speed-up over the best fp32 baseline, at each model's largest timed shape. Right of the line is faster."
    return drawing.in_both_widths(draw, caption)


def time_by_kernel(case: CaseTimings) -> Picture | None:
    traced = [row for row in case.rows.values() if row.precision == "fp32" and time_in(row, "gemm")]
    if not (rows := [row for row in traced if not trace_conflict(row)]):
        return None

    def draw(width: float) -> Figure:
        down, across = (1, 2) if width == WIDE else (2, 1)
        figure, (gemm, epilogue) = canvas(down * (0.7 + 0.2 * len(rows)), down, across, width, sharey=True)
        for position, row in enumerate(rows):
            colour, start = FAMILY_COLOURS[row.family], 0.0
            gemm.plot(time_in(row, "gemm"), position, "o", color=colour, ms=7)
            for kernel, ms in own_times(row):
                if kernel.role == "epilogue":
                    epilogue.barh(position, 1e3 * ms, left=start, color=colour, edgecolor="white")
                    start += 1e3 * ms
        logarithmic(gemm, "x", "the GEMM (ms)")
        _name_the_lines(gemm, [row.variant for row in rows], width)
        epilogue.set_xlabel("each kernel after it (µs)")
        epilogue.grid(False, axis="y")
        return figure

    caption = f"Time by kernel at {case.shape}, from the profiler's trace. An epilogue inside a GEMM counts as GEMM."
    if not any(kernel.blocks for row in rows for kernel, _ in own_times(row)):
        caption += " On a CPU the trace has whole operators, and not the loops that torch.compile writes."
    if aside := [row.variant for row in traced if row not in rows]:
        caption += f" Set aside, because trace and timing disagree: {listed(aside)}."
    return drawing.in_both_widths(draw, caption)


def accuracy(case: CaseTimings, precision: str = "fp32") -> Picture | None:
    rows = [row for row in case.rows.values() if error(row) > 0]
    if len(rows) < 2:
        return None
    figure, (axes,) = canvas(3.7)
    front = [row for row in pareto_front(case) if error(row) > 0]
    axes.step([latency(row).median for row in front], list(map(error, front)), "--", where="post", color=QUIET, lw=0.8)
    for row in sorted(rows, key=lambda row: row.variant == BASELINE):
        point = latency(row).median, error(row)
        axes.plot(*point, "o", ms=6, color=FAMILY_COLOURS[row.family], markerfacecolor=_face(row, precision))
        if row in front or row.variant == BASELINE:
            offset = (5, -11) if row in front[-1:] else (5, 5)
            axes.annotate(shortened(row.variant, 24), point, offset, textcoords="offset points", in_layout=False)
    logarithmic(axes, "x", "latency (ms)")
    axes.margins(0.12)
    logarithmic(axes, "y", "error against float64")
    drawing.legend(figure, drawing.family_keys(rows), 3)
    caption = (
        f"Error against latency at {case.shape}. Down and left is better, and the dashed line joins the best choices."
    )
    return drawing.picture(
        figure, caption + f" Hollow dots are not {precision}." * any(row.precision != precision for row in rows)
    )


def error_map(diagnosis: Diagnosis) -> Picture:
    figure, (axes,) = canvas(2.3)
    extent = (0, diagnosis.size[1], diagnosis.size[0], 0)
    patches, colours = np.array(diagnosis.error_map), sns.color_palette("vlag", as_cmap=True)
    image = axes.imshow(patches, colours, vmin=-6, vmax=6, aspect="auto", extent=extent, interpolation="none")
    axes.set(xlabel="column (index)", ylabel="row (index)")
    axes.grid(False)
    bar = figure.colorbar(image, label="error / limit")
    bar.set_ticks([-6, -3, 0, 3, 6], labels=["1e-6", "1e-3", "1", "1e3", "1e6"])
    return drawing.picture(figure, f"The output on the {diagnosis.trial} input. Red is over the limit.")
