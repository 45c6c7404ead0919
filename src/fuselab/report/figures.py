"""The report's figures, each as an SVG image in a data URI."""

import base64
import io
from dataclasses import dataclass

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from fuselab.analysis import overview

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
FAMILY_COLOURS = {
    "baseline": "#666666",
    "separate_kernels": "#56B4E9",
    "fused_epilogue": "#0072B2",
    "manual_gemm": "#E69F00",
    "tuned": "#009E73",
    "faulty": "#CC79A7",
}
STATUS_MARKS = {  # status: label, colour
    "correct": ("ok", "#CDEBDD"),
    "wrong": ("wrong", "#F3B58F"),
    "crashed": ("crash", "#E3B3CE"),
    "timeout": ("hang", "#E3B3CE"),
    "out_of_memory": ("memory", "#E3B3CE"),
    "build_failed": ("build", "#E3B3CE"),
    "unjudged": ("?", "#F7F0A8"),
    "skipped": ("-", "#F2F2F2"),
}
MOST_SHAPES = 40  # in one figure; past it the labels cannot be read, and the table has every row


@dataclass(frozen=True)
class Picture:
    caption: str
    uri: str


def _axes(width: float, height: float) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").subplots()


def _picture(axes: Axes, caption: str) -> Picture:
    axes.set_xlabel("batch x in x out, by rising operation count")
    for label in axes.get_xticklabels():
        label.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")
    figure, file = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(file, format="svg", metadata={"Date": None})
    return Picture(caption, "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode())


def _grid(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Variants down, shapes across."""
    grid = rows.pivot(index="variant", columns="shape", values=column)
    return grid.loc[rows.variant.unique(), rows["shape"].unique()]


def _heatmap(values: pd.DataFrame, labels: pd.DataFrame, caption: str, **style: object) -> Picture:
    axes = _axes(max(6.0, 2.4 + 0.52 * values.shape[1]), 1.5 + 0.27 * len(values))
    sns.heatmap(
        values, annot=labels, fmt="", annot_kws={"size": 8}, linewidths=1, cbar=False,
        xticklabels=True, yticklabels=True, ax=axes, **style,
    )  # fmt: skip
    axes.set_ylabel("")
    axes.grid(False)
    axes.tick_params(axis="y", rotation=0)
    return _picture(axes, caption)


def _verdicts(rows: pd.DataFrame) -> Picture:
    statuses, codes = _grid(rows, "status"), {status: code for code, status in enumerate(STATUS_MARKS)}
    return _heatmap(
        statuses.map(codes.get).astype(float),
        statuses.map(lambda status: STATUS_MARKS[status][0], na_action="ignore"),
        "Verdicts. A dash is a skipped row; a blank is another variant's witness shape.",
        cmap=ListedColormap([colour for _, colour in STATUS_MARKS.values()]),
        vmin=-0.5,
        vmax=len(codes) - 0.5,
    )


def _speedups(rows: pd.DataFrame) -> Picture:
    speedups = _grid(rows, "speedup")
    return _heatmap(
        speedups.map(np.log2),
        speedups.map(lambda ratio: format(ratio, ".2f" if 0.095 < ratio < 9.95 else ".3f" if ratio < 1 else ".1f")),
        "Speed-up over eager: blue is faster, red slower. eager_tf32 and eager_bf16 are less accurate than the rest.",
        cmap="RdBu",
        vmin=-3,
        vmax=3,
    )


def _across_sizes(rows: pd.DataFrame, column: str, label: str, caption: str) -> Picture:
    """A dot a row. The shapes are no series, so no line joins them."""
    shapes, axes = list(rows["shape"].unique()), _axes(10, 5)
    for variant, own in (by_variant := rows.groupby("variant", sort=False)):
        family = own.family.iloc[0]
        sibling = list(rows[rows.family == family].variant.unique()).index(variant)
        nudge = 0.7 * ((list(by_variant.groups).index(variant) + 0.5) / by_variant.ngroups - 0.5)
        places, colour = own["shape"].map(shapes.index) + nudge, FAMILY_COLOURS[family]
        marker = "osD^vPX"[sibling % 7]
        sns.scatterplot(x=places, y=own[column], color=colour, marker=marker, s=28, linewidth=0, label=variant, ax=axes)
        if column == "latency_ms":
            axes.vlines(places, own.latency_low_ms, own.latency_high_ms, colour, linewidth=1)
    axes.set(yscale="log", ylabel=label, xlim=(-0.5, len(shapes) - 0.5))
    axes.set_xticks(range(len(shapes)), shapes)
    axes.grid(False, axis="x")
    for place in range(0, len(shapes), 2):
        axes.axvspan(place - 0.5, place + 0.5, color="#F4F4F4", zorder=0)
    sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _picture(axes, caption)


def for_workload(rows: pd.DataFrame) -> list[Picture]:
    """Only the figures for which there are data."""
    shapes = rows["shape"].unique()
    rows = rows[rows["shape"].isin(shapes[np.linspace(0, len(shapes) - 1, MOST_SHAPES).round().astype(int)])]
    timed, pictures = overview.timed(rows), []
    inexact = timed[timed.rel_error > 0]
    with sns.axes_style("whitegrid"), mpl.rc_context({"font.size": 9, "svg.hashsalt": "fuselab"}):
        if timed.speedup.notna().any():
            pictures.append(_speedups(timed))
        if len(timed):
            caption = "Latency: the median, with its 95% interval where that is larger than the dot."
            pictures.append(_across_sizes(timed, "latency_ms", "latency (ms)", caption))
        if len(inexact):
            caption = "Error of the output on the timed input."
            pictures.append(_across_sizes(inexact, "rel_error", "relative L2 error against float64", caption))
        pictures.append(_verdicts(rows))
    if len(shapes) > MOST_SHAPES:
        note = f" It shows {MOST_SHAPES} of the {len(shapes)} shapes, evenly spaced."
        return [Picture(picture.caption + note, picture.uri) for picture in pictures]
    return pictures
