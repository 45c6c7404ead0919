"""Draws what fusion is worth against the depth, from the results.csv of several sweeps of one model.

draw_depth.py reports/mlp/*.csv > reports/mlp/figure.svg
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from fuselab.report import canvas

COLOURS = ("#0072B2", "#D55E00", "#777777", "#009E73", "#CC79A7", "#E69F00")


class Gains(NamedTuple):
    """One sweep's speed-ups, each by depth. One that was not measured is empty."""

    label: str
    one_pass: pd.Series  # of `fused` over `separate`
    inside: pd.Series  # of `tuned` over the best baseline, in short turns
    inside_sustained: pd.Series


def _gain(fast: pd.DataFrame, slow: pd.DataFrame, column: str) -> pd.Series:
    """Divides the least time among the `slow` rows by that among the `fast` ones, at each depth that has both."""
    return (slow.groupby("in_features")[column].min() / fast.groupby("in_features")[column].min()).dropna()


def gains_in(table: pd.DataFrame) -> Gains:
    """Works out a sweep's gains, from the correct and undisturbed rows in the model's own type."""
    eager = table[table.variant == "eager"].iloc[0]
    rows = table[(table.status == "correct") & table.disturbed.isna() & (table.precision == eager.precision)]
    baselines = rows[rows.family == "baseline"]
    # In fp32 the gain of `tuned` is that of its GEMM, and says nothing of fusion.
    tuned = rows[(rows.variant == "tuned") & (rows.precision != "fp32")]
    return Gains(
        label=f"{eager.precision}, {'training' if eager.backward == 'yes' else 'inference'}",
        one_pass=_gain(rows[rows.variant == "fused"], rows[rows.variant == "separate"], "latency_ms"),
        inside=_gain(tuned, baselines, "latency_ms"),
        inside_sustained=_gain(tuned, baselines, "sustained_ms"),
    )


def _finish(axes: Axes, title: str, depths: Sequence[int]) -> None:
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.axhline(1, color=canvas.INK, lw=0.8)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    canvas.logarithmic(axes, "x", "depth (in features), on a log scale")
    axes.set_xticks(depths)


def draw(sweeps: Sequence[Gains]) -> Figure:
    """Draws one panel for a fused pass after the library's GEMM, and one for the epilogue inside ours."""
    figure, (after, inside) = canvas.new_figure(height=3.4, width=canvas.WIDE, columns=2, sharey=True)
    for gains, colour in zip(sweeps, COLOURS[: len(sweeps)], strict=True):
        after.plot(gains.one_pass, "o-", color=colour, label=gains.label)
        inside.plot(gains.inside_sustained, "o-", color=colour)
        inside.plot(gains.inside, ":", color=colour)
    depths = sorted({depth for gains in sweeps for depth in gains.one_pass.index})
    _finish(after, "One pass after cuBLAS, over a pass for each step", depths)
    _finish(inside, "Inside the tuned GEMM, over PyTorch's best", depths)
    after.set_ylabel("speed-up")
    loads = {"under sustained load": "-", "in short turns": ":"}
    inside.legend(handles=[Line2D([], [], ls=ls, color=canvas.INK, label=name) for name, ls in loads.items()])
    canvas.legend(figure, after.get_lines()[: len(sweeps)], columns=len(sweeps))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path)
    sweeps = [gains_in(pd.read_csv(path)) for path in parser.parse_args().tables]
    with canvas.style():
        print(canvas.picture(draw(sweeps), caption="").svg, end="")


if __name__ == "__main__":
    main()
