"""Figures across one workload's shapes."""

from collections.abc import Sequence

import numpy as np
import seaborn as sns

from fuselab.analysis.timings import CaseTimings, latency, model_flops, products
from fuselab.measure.readings import Ceilings
from fuselab.report.canvas import INK, Picture, canvas, legend, logarithmic, looks, picture
from fuselab.store.records import Row

MOST_CURVES = 3  # for each size that varies
LADDER = ("manual_naive", "manual_coalesced", "manual_tiled", "manual_registers")
FOLLOWED = ("eager", "compiled", "fused", *LADDER, "tuned")
SIZES = ("batch (rows)", "in (features)", "out (features)")


def thinned(items: Sequence, most: int) -> list:
    return [items[i] for i in dict.fromkeys(np.linspace(0, len(items) - 1, most).round().astype(int))] if items else []


def _followed(cases: Sequence[CaseTimings]) -> list[Row]:
    rows = [row for case in cases for row in case.rows.values() if row.precision == "fp32"]
    return [row for row in rows if row.variant in FOLLOWED] or rows


def _series(cases: Sequence[CaseTimings], varied: int) -> list[list[CaseTimings]]:
    """The sets of cases that differ in that one size only."""
    series: dict[tuple[int, ...], list[CaseTimings]] = {}
    for case in cases:
        series.setdefault(case.gemm[:varied] + case.gemm[varied + 1 :], []).append(case)
    return [own for own in series.values() if len(own) > 1 and _followed(own)]


def _curves(own: Sequence[CaseTimings], varied: int) -> Picture:
    figure, (axes,) = canvas(3.7)
    for variant, look in looks(_followed(own)).items():
        points = sorted((case.gemm[varied], *latency(case.rows[variant])) for case in own if variant in case.rows)
        sizes, medians, lows, highs = zip(*points, strict=True)
        sns.lineplot(x=sizes, y=medians, label=variant, legend=False, ms=6, lw=1, ax=axes, **look)
        axes.fill_between(sizes, lows, highs, color=look["color"], alpha=0.25, lw=0)
    logarithmic(axes, "y", "latency (ms)")
    logarithmic(axes, "x", SIZES[varied])
    axes.set_xticks(thinned(sorted({case.gemm[varied] for case in own}), 4))
    legend(figure, axes.get_legend_handles_labels()[0])
    shape = " x ".join("n" if i == varied else str(size) for i, size in enumerate(own[0].gemm))
    return picture(figure, f"Latency at {shape}. A band is the median's 95% interval.")


def scaling(cases: Sequence[CaseTimings]) -> list[Picture]:
    """Latency against each of the three sizes."""
    return [
        _curves(own, varied) for varied in range(len(SIZES)) for own in thinned(_series(cases, varied), MOST_CURVES)
    ]


def roofline(cases: Sequence[CaseTimings], ceilings: Ceilings | None) -> Picture | None:
    if not (ceilings and (rows := _followed(cases))):
        return None
    figure, (axes,) = canvas(4.2)
    intensity = {row.key: model_flops(row) / row.work.bytes for row in rows}
    roofs = {"fp32 units": ceilings.flops_per_s["fp32"]}
    for row in rows:
        if row.work.unit != "fp32" and row.work.unit in ceilings.flops_per_s:
            roofs[f"{row.work.unit} tensor cores / {products(row)}"] = ceilings.flops_per_s[row.work.unit] / products(
                row
            )
    span = np.geomspace(min(intensity.values()) / 2, max(intensity.values()) * 2, 200)
    for (name, rate), dashes in zip(roofs.items(), ("-", "--"), strict=False):
        axes.plot(span, np.minimum(rate, span * ceilings.bytes_per_s) / 1e12, dashes, color=INK, lw=1, label=name)
    for variant, look in looks(rows).items():
        own = [row for row in rows if row.variant == variant]
        rates = [model_flops(row) / latency(row).median / 1e9 for row in own]
        x = [intensity[row.key] for row in own]
        sns.scatterplot(x=x, y=rates, s=24, lw=0, label=variant, legend=False, ax=axes, **look)
    logarithmic(axes, "x", "arithmetic intensity (FLOP a byte)")
    logarithmic(axes, "y", "fp32 results (TFLOP/s)")
    legend(figure, axes.get_legend_handles_labels()[0])
    caption = "Roofline from measured ceilings, a dot a shape. Bytes count the operands and each pass over the output."
    return picture(figure, caption)
