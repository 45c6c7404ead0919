"""The figure of what fusion is worth against the depth of the product."""

import math
from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from fuselab.analysis.depth import DEPTH, Point
from fuselab.report import canvas
from fuselab.report.canvas import FAMILY_COLOURS, INK, WIDE, Picture, thinned
from fuselab.report.notation import listed
from fuselab.report.sizes import MOST_FIGURES, pattern
from fuselab.store.records import Machine

MOST_TICKS = {canvas.WIDE: 12, canvas.NARROW: 4}


def _draw(curve: Sequence[Point], machine: Machine, width: float) -> Figure:
    is_wide = width == WIDE
    figure, (axes,) = canvas.new_figure(height=3.0 if is_wide else 3.7, width=width)
    depths = [point.case.gemm.in_features for point in curve]
    gains, lows, highs = zip(*(point.gain for point in curve), strict=True)
    colour = FAMILY_COLOURS["fused_epilogue"]
    axes.plot(depths, gains, "o-", color=colour, lw=1.5, label="fused over separate")
    axes.fill_between(depths, lows, highs, color=colour, alpha=0.2, lw=0)
    if any(point.room for point in curve):
        rooms = [point.room or math.nan for point in curve]  # a NaN leaves a gap in the line
        label = "the most that fusion could gain over PyTorch"
        axes.plot(depths, rooms, "s--", color=FAMILY_COLOURS["tuned"], lw=1.5, ms=5, label=label)
    axes.axhline(1, color=INK, lw=0.8)
    axes.set_ylabel("speed-up")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    canvas.logarithmic(axes, "x", "depth (in features), on a log scale")
    axes.set_xticks(thinned(list(dict.fromkeys(depths)), MOST_TICKS[width]))
    case = curve[0].case
    title = canvas.title(case, pattern(case, DEPTH), machine.name, width)
    figure.suptitle(title, x=0.005, ha="left", fontweight="bold", fontsize=9)
    handles, _ = axes.get_legend_handles_labels()
    canvas.legend(figure, handles, columns=2 if is_wide else 1)
    return figure


def _figure(curve: Sequence[Point], machine: Machine) -> Picture:
    caption = "What fusion is worth against the depth of the largest product. The band is the 95% interval."
    if any(point.room for point in curve):
        caption += " The dashed line is the best baseline's time over that of the library's products alone."
        if missing := [str(point.case.gemm.in_features) for point in curve if not point.room]:
            caption += (
                f" It has no point at {listed(missing)}, for want of a baseline or of a trace that fits its timing."
            )
    return canvas.in_both_widths(partial(_draw, curve, machine), caption)


def figures(curves: Sequence[Sequence[Point]], machine: Machine) -> list[Picture]:
    """Draws a figure for each curve, or for a few if there are many."""
    return [_figure(curve, machine) for curve in thinned(curves, MOST_FIGURES)]
