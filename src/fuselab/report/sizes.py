"""Figures across one workload's shapes."""

from collections.abc import Sequence

import numpy as np
import seaborn as sns

from fuselab.analysis.gaps import MANUAL_GEMMS
from fuselab.analysis.timings import CaseTimings, model_flops, products, series
from fuselab.measure.readings import Ceilings
from fuselab.report.canvas import INK, Picture, legend, logarithmic, looks, new_figure, picture, thinned
from fuselab.store.records import Row

MOST_FIGURES = 3  # for each size that varies
MOST_TICKS = 4
ROOF_POINTS = 200
FOLLOWED = ("eager", "compiled", "fused", *MANUAL_GEMMS, "tuned")
SIZE_LABELS = {"batch": "batch (rows)", "in_features": "in (features)", "out_features": "out (features)"}


def _followed(cases: Sequence[CaseTimings]) -> list[Row]:
    """Chooses the competing rows to draw: those of the main variants, or all if none of those was timed."""
    rows = [row for case in cases for row in case.competing]
    return [row for row in rows if row.variant in FOLLOWED] or rows


def pattern(case: CaseTimings, varied: str) -> str:
    """Writes a case's shape with an n for the size that varies."""
    return " x ".join("n" if size == varied else str(value) for size, value in case.gemm._asdict().items())


def _curves(cases: Sequence[CaseTimings], varied: str) -> Picture:
    figure, (axes,) = new_figure(height=3.7)
    for variant, look in looks(_followed(cases)).items():
        timed = [case for case in cases if variant in case.rows]
        points = sorted((getattr(case.gemm, varied), *case.rows[variant].latency) for case in timed)
        sizes, medians, lows, highs = zip(*points, strict=True)
        sns.lineplot(x=sizes, y=medians, label=variant, legend=False, ms=6, lw=1, ax=axes, **look)
        axes.fill_between(sizes, lows, highs, color=look["color"], alpha=0.25, lw=0)
    logarithmic(axes, "y", "latency (ms)")
    logarithmic(axes, "x", SIZE_LABELS[varied])
    every_size = sorted({getattr(case.gemm, varied) for case in cases})
    axes.set_xticks(thinned(every_size, MOST_TICKS))
    handles, _ = axes.get_legend_handles_labels()
    legend(figure, handles)
    return picture(figure, f"Latency at {pattern(cases[0], varied)}. A band is the median's 95% interval.")


def scaling(cases: Sequence[CaseTimings]) -> list[Picture]:
    """Draws latency against each of the three sizes, where the cases vary it alone."""
    pictures = []
    for varied in SIZE_LABELS:
        drawable = [own for own in series(cases, varied) if _followed(own)]
        pictures += [_curves(own, varied) for own in thinned(drawable, MOST_FIGURES)]
    return pictures


def _roofs(rows: Sequence[Row], ceilings: Ceilings) -> dict[str, float]:
    """Gives the highest rate of results for each kind of arithmetic that the rows use, by a label for it."""
    rates = ceilings.flops_per_s
    roofs = {}
    for row in rows:
        unit = row.work.unit
        if ceilings.bounding_unit(unit) == "fp32":
            roofs["fp32 units"] = rates["fp32"]
        if unit == "fp32" or unit not in rates:
            continue
        if products(row) > 1:
            roofs[f"{unit} tensor cores / {products(row)}"] = rates[unit] / products(row)
        else:
            roofs[f"the library in {unit}"] = rates[unit]
    return roofs


def _intensity(row: Row) -> float:
    return model_flops(row) / row.work.bytes


def roofline(cases: Sequence[CaseTimings], ceilings: Ceilings | None) -> Picture | None:
    """Draws each row's rate against its arithmetic intensity, under the device's ceilings."""
    rows = _followed(cases)
    if not (ceilings and rows):
        return None
    figure, (axes,) = new_figure(height=4.2)
    span = np.geomspace(min(map(_intensity, rows)) / 2, max(map(_intensity, rows)) * 2, ROOF_POINTS)
    for (label, rate), dashes in zip(_roofs(rows, ceilings).items(), ("-", "--"), strict=False):
        roof_tflops = np.minimum(rate, span * ceilings.bytes_per_s) / 1e12
        axes.plot(span, roof_tflops, dashes, color=INK, lw=1, label=label)
    for variant, look in looks(rows).items():
        own = [row for row in rows if row.variant == variant]
        intensities = [_intensity(row) for row in own]
        tflops = [model_flops(row) / row.latency.median / 1e9 for row in own]
        sns.scatterplot(x=intensities, y=tflops, s=24, lw=0, label=variant, legend=False, ax=axes, **look)
    logarithmic(axes, "x", "arithmetic intensity (FLOP a byte)")
    logarithmic(axes, "y", f"{cases[0].precision} results (TFLOP/s)")
    handles, _ = axes.get_legend_handles_labels()
    legend(figure, handles)
    caption = "Roofline from measured ceilings, a dot a shape. Bytes count the operands and each pass over the output."
    return picture(figure, caption)
