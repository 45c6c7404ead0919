"""What all figures share: colours, markers, size and the way into the page."""

import base64
import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from fuselab.analysis.timings import CaseTimings
from fuselab.store.records import Row
from fuselab.variants import registry

T = TypeVar("T")

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
FAMILY_COLOURS = {
    "baseline": "#777777",
    "separate_kernels": "#56B4E9",
    "fused_epilogue": "#0072B2",
    "manual_gemm": "#E69F00",
    "tuned": "#009E73",
    "faulty": "#CC79A7",
    "candidate": "#D55E00",
}
INK = "#1B1F24"
QUIET = "#59636E"
LABEL_HEIGHTS = (5, -11, 16, -22, 27, -33)  # in points above a dot, from the best on
MARKERS = "osD^vPX"
WIDE = 10.0  # inches: the page's width on a laptop
NARROW = 3.9  # and on a phone
CHARACTERS_A_LINE = {WIDE: 70, NARROW: 48}  # for each of the two parts of a title
FONT = "DejaVu Sans"  # Matplotlib's own, and as wide as any that a browser puts in its place
SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "font.family": FONT,
    "text.color": INK,
    "text.parse_math": False,  # a user's name may have dollar signs in it
    "svg.hashsalt": "fuselab",  # so that the same records give the same file
    "svg.fonttype": "none",
    "grid.color": "#EAECEF",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.labelcolor": QUIET,
}
LEAST_SPAN = 5.1  # of a logarithmic axis, as a factor. It then holds two of the ticks at 1, 2 and 5
DECADES_ONLY_SPAN = 100  # a longer axis has ticks at the powers of ten alone


@dataclass(frozen=True)
class Picture:
    """A finished figure."""

    caption: str
    svg: str
    narrow_svg: str = ""  # the layout for a phone, if the other is too wide for one


def uri(svg: str) -> str:
    """Packs an image into a URI, so that the page needs no other file."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


@contextmanager
def style() -> Iterator[None]:
    """Sets the report's style for the figures that are drawn within the block."""
    with sns.axes_style("whitegrid"), mpl.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # text stays text, and the browser draws it
        yield


def new_figure(
    *, height: float, width: float = NARROW, rows: int = 1, columns: int = 1, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    """Makes a figure of that size in inches, and its panels, row by row."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return text.getvalue().replace(f"'{FONT}'", "system-ui, sans-serif")


def picture(figure: Figure, caption: str) -> Picture:
    """Finishes a figure that is narrow enough for a phone."""
    return Picture(caption, _svg(figure))


def in_both_widths(draw: Callable[[float], Figure], caption: str) -> Picture:
    """Has a figure drawn for a laptop and for a phone. `draw` is given the width."""
    return Picture(caption, _svg(draw(WIDE)), _svg(draw(NARROW)))


def shortened(name: str, most: int) -> str:
    """Cuts the middle out of a long name. Names often differ only in their last characters."""
    if len(name) <= most:
        return name
    tail = most // 3
    head = most - tail - 1
    return f"{name[:head]}…{name[-tail:]}"


def title(case: CaseTimings, shape: str, machine: str, width: float) -> str:
    """Says what a figure shows, and where it was measured: on one line, or on two for a phone."""
    room = CHARACTERS_A_LINE[width]
    shape = shortened(shape, room * 2 // 3)
    what = f"{shortened(case.workload, room - len(shape) - len(' at '))} at {shape}"
    how = f", {case.precision} training" if case.is_training else f", {case.precision}"
    where = shortened(machine, CHARACTERS_A_LINE[NARROW] - len(how)) + how
    return f"{what}, on {where}" if width == WIDE else f"{what}\n{where}"


def _tick_label(value: float, smallest_plain: float) -> str:
    if smallest_plain <= value < 1e6:
        return f"{value:g}"
    return f"{value:.0e}".replace("e-0", "e-").replace("+0", "")


def logarithmic(axes: Axes, which: Literal["x", "y"], label: str) -> None:
    """Makes an axis logarithmic, once its data are drawn. A short range is widened until it has two ticks."""
    axes.set(**{f"{which}scale": "log", f"{which}label": label})
    axes.autoscale_view()
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = sorted(axis.get_view_interval())
    margin = (LEAST_SPAN * low / high) ** 0.5
    if margin > 1:
        low, high = low / margin, high * margin
        axes.set(**{f"{which}lim": (low, high)})
    axis.set_major_locator(LogLocator(subs=(1,) if high > DECADES_ONLY_SPAN * low else (1, 2, 5)))
    smallest_plain = 1e-3 if low > 1e-4 else 1  # so that one axis does not mix 0.001 and 1e-5
    axis.set_major_formatter(FuncFormatter(lambda value, _: _tick_label(value, smallest_plain)))
    axis.set_minor_formatter(NullFormatter())


def label_points(figure: Figure, axes: Axes, labels: Sequence[tuple[str, tuple[float, float]]]) -> None:
    """Writes each text beside its point, at the first place within the axes where it covers no earlier one.

    Call it when all else is drawn, since the places depend on the layout.
    """
    figure.draw_without_rendering()
    taken: list[Bbox] = []
    for text, point in labels:
        label = axes.annotate(text, point, (0, 0), textcoords="offset points", in_layout=False)
        for up, side in itertools.product(LABEL_HEIGHTS, ("left", "right")):
            label.set(position=(5 if side == "left" else -5, up), horizontalalignment=side)
            box = label.get_window_extent()
            if all(axes.bbox.contains(*corner) for corner in box.corners()) and not box.count_overlaps(taken):
                break
        taken.append(box)


def looks(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Gives each variant its family's colour, and a marker that tells it from the rest of the family everywhere."""
    found = {}
    for variant, family in {row.variant: row.family for row in rows}.items():
        siblings = [name for name, declared in registry.swept().items() if declared.family == family]
        marker = MARKERS[siblings.index(variant) % len(MARKERS)] if variant in siblings else MARKERS[-1]
        found[variant] = {"color": FAMILY_COLOURS[family], "marker": marker}
    return found


def family_label(family: str) -> str:
    """Writes a family's name for a legend."""
    return family.replace("_", " ").replace("gemm", "GEMM")


def family_keys(rows: Sequence[Row]) -> list[Artist]:
    """Makes a legend's entries for the families of those rows."""
    families = dict.fromkeys(row.family for row in rows)
    return [Line2D([], [], marker="o", ls="", color=FAMILY_COLOURS[one], label=family_label(one)) for one in families]


def legend(figure: Figure, handles: Sequence[Artist], *, columns: int = 2) -> None:
    """Puts a legend under a figure."""
    spacing: dict[str, Any] = {"columnspacing": 1.2, "handlelength": 1.5, "handletextpad": 0.4, "labelspacing": 0.3}
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False, **spacing)


def thinned(items: Sequence[T], most: int) -> list[T]:
    """Picks at most that many items, evenly spaced, with the first and the last among them."""
    if not items:
        return []
    places = np.linspace(0, len(items) - 1, most).round().astype(int)
    return [items[place] for place in dict.fromkeys(places)]
