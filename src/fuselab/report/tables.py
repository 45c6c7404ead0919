"""The contents of the report's tables: grids of coloured cells across a workload's shapes, and the list of kernels."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.colors import to_hex

from fuselab.analysis import kernels
from fuselab.analysis.timings import CaseTimings, error, gain, is_manual
from fuselab.analysis.winners import winner_of
from fuselab.report.canvas import FAMILY_COLOURS, thinned
from fuselab.report.notation import scientific, times
from fuselab.spec.shapes import Shape
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import speedup

MOST_COLUMNS = 32  # the caption then says so, and the table of all rows has the rest
MOST_DOUBLINGS = 3  # a ratio's colour is saturated at 8x either way
SHADE_A_DOUBLING = 0.1  # of the colour map, which leaves every cell pale enough for black text
PALEST_ERROR_EXPONENT = -8
DECADES_OF_ERROR = 12  # that the whole colour map stands for. Only its paler half is used
TRANSLUCENT = "44"  # as the alpha of a colour in hexadecimal


class Cell(NamedTuple):
    """One cell of a grid."""

    text: str
    colour: str


STATUS_CELLS = {
    "correct": Cell("ok", "#DFF3EA"),
    "wrong": Cell("wrong", "#F6C3A4"),
    "crashed": Cell("crash", "#EBC8DC"),
    "timeout": Cell("hang", "#EBC8DC"),
    "out_of_memory": Cell("memory", "#EBC8DC"),
    "build_failed": Cell("build", "#EBC8DC"),
    "invalid": Cell("invalid", "#EBC8DC"),
    "unjudged": Cell("?", "#F7F0A8"),
    "skipped": Cell("-", "#F6F6F6"),
}
Cells = dict[tuple[str, str], Cell]  # by line and column


class Grid(NamedTuple):
    """A table of coloured cells, some of which may be missing."""

    caption: str
    corner: str  # the heading over the lines' names
    columns: list[str]
    lines: dict[str, dict[str, Cell]]


def _grid(cells: Cells, *, corner: str, caption: str) -> Grid | None:
    if not cells:
        return None
    columns = list(dict.fromkeys(column for _, column in cells))
    lines: dict[str, dict[str, Cell]] = {}
    for (line, column), cell in cells.items():
        lines.setdefault(line, {})[column] = cell
    if len(columns) > MOST_COLUMNS:
        caption += f" It shows {MOST_COLUMNS} of the {len(columns)} columns."
    return Grid(caption, corner, thinned(columns, MOST_COLUMNS), lines)


def _ratio_colour(ratio: float) -> str:
    doublings = max(-MOST_DOUBLINGS, min(MOST_DOUBLINGS, math.log2(ratio)))
    return to_hex(colormaps["RdBu"](0.5 + SHADE_A_DOUBLING * doublings))


def _short_ratio(ratio: float) -> str:
    """Writes a ratio with more decimals the smaller it is. The bounds are those that round to 0.1 and to 10."""
    if ratio < 0.095:
        return f"{ratio:.3f}"
    return f"{ratio:.2f}" if ratio < 9.95 else f"{ratio:.1f}"


def speedups(cases: Sequence[CaseTimings], shapes: Sequence[Shape] = ()) -> Grid | None:
    """Makes the grid of each variant's speed-up at each shape, if there are several.

    `shapes` may add those whose timings were all disturbed, which stay blank.
    """
    columns = [str(shape) for shape in shapes or [case.shape for case in cases]]
    if len(columns) < 2:
        return None
    cells = {}
    for case in cases:
        for row in case.rows.values():
            if row.variant != BASELINE and (effect := speedup(row, case.eager)):
                cells[row.variant, str(case.shape)] = Cell(_short_ratio(effect.value), _ratio_colour(effect.value))
    caption = "Speed-up over eager, small shapes first. Blue is faster, red slower; a blank has no reliable timing."
    grid = _grid(cells, corner="variant", caption=caption)
    return grid and grid._replace(columns=thinned(columns, MOST_COLUMNS))


def _error_cell(row: Row) -> Cell:
    exponent = math.log10(max(error(row), 10**PALEST_ERROR_EXPONENT))
    shade = min((exponent - PALEST_ERROR_EXPONENT) / DECADES_OF_ERROR, 0.5)
    return Cell(scientific(error(row)), to_hex(colormaps["Oranges"](shade)))


def errors(timed: Sequence[Row]) -> Grid | None:
    """Makes the grid of each variant's error at each shape, if there are several. A disturbed timing does no harm."""
    if len({row.shape for row in timed}) < 2:
        return None
    caption = "Error of the output against float64, relative and in the L2 norm. Darker is larger."
    return _grid({(row.variant, str(row.shape)): _error_cell(row) for row in timed}, corner="variant", caption=caption)


def verdicts(rows: Sequence[Row]) -> Grid | None:
    """Makes the grid of one workload's statuses."""
    cells = {(row.variant, str(row.shape)): STATUS_CELLS[row.verdict.status] for row in rows}
    caption = "A dash is a skipped row."
    if any(row.family == "faulty" for row in rows):
        caption += " A blank is a shape that was added for a faulty variant only."
    return _grid(cells, corner="variant", caption=caption)


def _winner_cell(case: CaseTimings) -> Cell | None:
    winner = winner_of(case)
    if not winner:
        return None
    text = f"{winner.row.variant}*" if winner.rivals else winner.row.variant
    if effect := speedup(winner.row, case.eager):
        text += f" {times(effect)}"
    return Cell(text, FAMILY_COLOURS[winner.row.family] + TRANSLUCENT)


def _manual_cell(case: CaseTimings) -> Cell | None:
    manual = case.best(is_manual)
    fused = case.rows.get("fused")
    if not (manual and fused):
        return None
    effect = gain(manual, fused)
    return Cell(times(effect) if effect.is_clear else f"{times(effect)}*", _ratio_colour(effect.value))


def _by_layer_and_batch(
    cases: Sequence[CaseTimings], cell_of: Callable[[CaseTimings], Cell | None], caption: str
) -> Grid | None:
    cells = {}
    for case in sorted(cases, key=lambda case: case.gemm):
        batch, in_features, out_features = case.gemm
        if cell := cell_of(case):
            cells[f"{in_features} x {out_features}", f"batch {batch}"] = cell
    key = "A star marks a lead that is within the noise; a blank was not measured."
    return _grid(cells, corner="in x out", caption=f"{caption} {key}")


def maps(cases: Sequence[CaseTimings]) -> list[Grid]:
    """Makes two grids by layer and batch: who wins, and how the best manual GEMM stands against fused."""
    if not cases:
        return []
    fastest = f"The fastest {cases[0].precision} variant, and its speed-up over eager."
    winners = _by_layer_and_batch(cases, _winner_cell, fastest)
    manual = _by_layer_and_batch(cases, _manual_cell, "The speed-up of the best manual GEMM over fused: blue is a win.")
    return [grid for grid in (winners, manual) if grid]


class KernelLine(NamedTuple):
    """One line in the list of kernels."""

    row: Row
    kernel: kernels.KernelFacts
    conflict: kernels.TraceConflict | None  # on a row's first line only


def kernel_lines(sweep: Sweep, rows: Iterable[Row]) -> list[KernelLine]:
    """Lists every kernel of those rows."""
    lines = []
    for row in rows:
        for place, kernel in enumerate(kernels.facts(sweep, row)):
            lines.append(KernelLine(row, kernel, kernels.trace_conflict(row) if place == 0 else None))
    return lines
