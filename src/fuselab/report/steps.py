"""The figure that opens a sweep's report: each step from the naive manual GEMM to the tuned kernel, with its gain."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fuselab.analysis.steps import Step
from fuselab.analysis.timings import CaseTimings
from fuselab.report import canvas
from fuselab.report.canvas import FAMILY_COLOURS, INK, NARROW, QUIET, WIDE, Picture
from fuselab.report.notation import duration, times
from fuselab.report.wording import on_steps
from fuselab.store.records import Machine
from fuselab.store.speedups import Effect


class _Layout(NamedTuple):
    """Where the plot lies in the figure, in inches."""

    left: float
    right: float
    step_height: float
    above: float
    below: float


LAYOUTS = {
    WIDE: _Layout(left=2.35, right=6.2, step_height=0.43, above=0.52, below=0.45),
    NARROW: _Layout(left=0.1, right=3.8, step_height=0.56, above=0.66, below=0.45),
}
LEFT_EDGE, RIGHT_EDGE = 0, 1  # of the plot, in its own coordinates
BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # of a text that a line may cross
SHORTEST_ARROW = 0.035  # of the axis; a shorter one would be all head
LEAST_SPAN = 4  # the margins beside the times are as wide as if those spanned at least this factor


def _share_of_axis(axes: Axes, ms: float) -> float:
    return float(axes.transLimits.transform(axes.transScale.transform((ms, 0)))[0])


def _arrow(axes: Axes, place: int, *, before_ms: float, after_ms: float, colour: str) -> None:
    """Draws the arrow from the last step's time to this one's, and the line down to its start."""
    length = abs(_share_of_axis(axes, after_ms) - _share_of_axis(axes, before_ms))
    head = "-|>" if length > SHORTEST_ARROW else "-"
    look = {"arrowstyle": head, "color": colour, "lw": 2.2, "shrinkA": 0, "shrinkB": 4, "mutation_scale": 13}
    axes.annotate("", xy=(after_ms, place), xytext=(before_ms, place), arrowprops=look)
    axes.plot([before_ms, before_ms], [place - 1, place], color="#C4CAD1", lw=0.8, zorder=1)


def _write_gain(axes: Axes, place: int, gain: Effect, left_of_ms: float) -> None:
    """Writes a clear gain in bold, and one within the noise in brackets."""
    look: dict[str, Any]
    if gain.is_clear:
        text = times(gain)
        look = {"weight": "bold", "color": INK}
    else:
        text = f"({times(gain)})"
        look = {"weight": "normal", "color": QUIET}
    look["bbox"] = BACKING
    axes.annotate(
        text, (left_of_ms, place), (-8, 0), textcoords="offset points", ha="right", va="center", size=10, **look
    )


def _label(axes: Axes, place: int, step: Step, change: str, *, is_wide: bool) -> None:
    """Writes a step's words: in columns at both sides of the plot, or on a phone above the arrow."""

    def write(text: str, edge: int, offset: tuple[float, float], **look: Any) -> None:
        """`offset` is in points, to the right and up."""
        along_y = axes.get_yaxis_transform()
        axes.annotate(text, (edge, place), offset, along_y, "offset points", va="center", annotation_clip=False, **look)

    took = duration(step.row.latency.median)
    if is_wide:
        write(change, LEFT_EDGE, offset=(-164, 5.5), size=10)
        write(step.row.variant, LEFT_EDGE, offset=(-164, -6.5), size=8.5, color=QUIET)
        write(took, RIGHT_EDGE, offset=(56, 0), size=10, ha="right")
        write(on_steps.evidence(step.evidence), RIGHT_EDGE, offset=(72, 0), color=QUIET)
    else:
        write(change, LEFT_EDGE, offset=(0, 14), size=9.5, bbox=BACKING)
        write(took, RIGHT_EDGE, offset=(0, 14), size=9.5, ha="right", bbox=BACKING)


def _empty_plot(steps: Sequence[Step], case: CaseTimings, width: float) -> tuple[Figure, Axes]:
    """Makes the figure, with an axis that takes in the steps' times and eager's."""
    layout = LAYOUTS[width]
    plot_height = layout.step_height * len(steps)
    height = layout.above + plot_height + layout.below
    figure = Figure(figsize=(width, height))
    plot_width = layout.right - layout.left
    axes = figure.add_axes((layout.left / width, layout.below / height, plot_width / width, plot_height / height))

    times_ms = [step.row.latency.median for step in steps]
    if case.eager:
        times_ms.append(case.eager.latency.median)
    low = min(times_ms)
    high = max(times_ms)
    span = max(high / low, LEAST_SPAN)
    top = -0.5 if width == WIDE else -0.65
    axes.set(xlim=(low / span**0.2, high * span**0.04), ylim=(len(steps) - 0.5, top), yticks=[])
    canvas.logarithmic(axes, "x", "latency (ms), on a log scale")
    axes.spines.left.set_visible(False)
    return figure, axes


def _mark_eager(axes: Axes, ms: float) -> None:
    axes.axvline(ms, color=QUIET, lw=0.8, dashes=(3, 3), zorder=1)
    label = f"PyTorch eager, {duration(ms)}"
    axes.text(ms, 1.01, label, transform=axes.get_xaxis_transform(), ha="center", color=QUIET)


def _draw(steps: Sequence[Step], case: CaseTimings, machine: Machine, width: float) -> Figure:
    figure, axes = _empty_plot(steps, case, width)
    is_wide = width == WIDE
    if case.eager:
        _mark_eager(axes, case.eager.latency.median)
    for place, step in enumerate(steps):
        ms = step.row.latency.median
        colour = FAMILY_COLOURS[step.row.family]
        axes.plot(ms, place, "o", color=colour, ms=8, zorder=4)
        _label(axes, place, step, on_steps.change(step, case, machine), is_wide=is_wide)
        if step.gain:
            before_ms = steps[place - 1].row.latency.median
            _arrow(axes, place, before_ms=before_ms, after_ms=ms, colour=colour)
            _write_gain(axes, place, step.gain, left_of_ms=min(ms, before_ms))
    title = canvas.title(case, str(case.shape), machine.name, width)
    figure.text(0.07 / width, 1 - 0.05 / figure.get_figheight(), title, va="top", weight="bold")
    return figure


def figure(steps: Sequence[Step], case: CaseTimings, machine: Machine) -> Picture | None:
    """Draws the steps, if there are at least two."""
    if len(steps) < 2:
        return None
    caption = "Each arrow is one step, with its speed-up over the step above. The epilogue is what follows the GEMM."
    if any(step.gain and not step.gain.is_clear for step in steps):
        caption += " A speed-up in brackets is within the noise."
    return canvas.in_both_widths(partial(_draw, steps, case, machine), caption)
