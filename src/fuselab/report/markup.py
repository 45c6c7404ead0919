"""The templates' environment: how numbers are written, and how a table is put together."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from markupsafe import Markup, escape

from fuselab.report import canvas, notation
from fuselab.report.wording import on_fusion, on_gaps, on_kernels, on_steps

ALIGNMENTS = {">": "n", "~": "text"}  # by a heading's first character: numbers, and sentences
CELL = re.compile(r"<td([^>]*)>")  # users' text is escaped by now, so it cannot match


class _Column(NamedTuple):
    label: Markup
    kind: str  # its cells' class: a value of ALIGNMENTS, or none

    @classmethod
    def of(cls, heading: str) -> "_Column":
        return cls(escape(heading.lstrip("".join(ALIGNMENTS))), ALIGNMENTS.get(heading[0], ""))


class _Cell(NamedTuple):
    attributes: str
    content: str


class _TableRow(NamedTuple):
    attributes: str
    cells: list[_Cell]

    @classmethod
    def of(cls, html: str) -> "_TableRow":
        attributes, *parts = CELL.split(html)  # after the row's own, each cell's attributes and then its content
        cells = [_Cell(own, content.strip()) for own, content in zip(parts[::2], parts[1::2], strict=True)]
        return cls(attributes.strip(), cells)


def _cell_html(cell: _Cell, column: _Column, *, in_list: bool) -> str:
    attributes = f" class={column.kind}" if column.kind else ""
    if in_list and column.kind == "n" and cell.content:
        attributes += f' data-label="{column.label}"'
    return f"<td{attributes}{cell.attributes}>{cell.content}</td>"


def table(
    items: Iterable[Any], headings: Sequence[str], id: str = "", *, wide: bool = False, caller: Callable[[Any], str]
) -> Markup:
    """Makes a table, for Jinja's `call`. Its body gives an item's row: any attributes, and `<td>` before each cell.

    A column in which every cell is empty is left out, and so is a table with no rows. A table that has sentences
    or is `wide` becomes a list on a phone, for which each number carries its heading.
    """
    rows = [_TableRow.of(str(caller(item))) for item in items]
    columns = {
        place: _Column.of(heading)
        for place, heading in enumerate(headings)
        if any(row.cells[place].content for row in rows)
    }
    if not columns:
        return Markup()
    has_sentences = any(column.kind == "text" for column in columns.values())
    is_list = has_sentences or wide

    def row_html(row: _TableRow) -> str:
        cells = (_cell_html(row.cells[place], column, in_list=is_list) for place, column in columns.items())
        return f"<tr {row.attributes}>{''.join(cells)}</tr>"

    head = "".join(f'<th class="{column.kind}">{column.label}</th>' for column in columns.values())
    body = "\n".join(map(row_html, rows))
    attributes = f' id="{id}"' if id else ""
    if is_list:
        attributes += ' class="list sentences"' if has_sentences else ' class="list"'
    return Markup(
        f'<div class="scroll"><table{attributes}><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'
    )


def _blank_if_missing(write: Callable[..., str]) -> Callable[..., str]:
    """Makes a filter write nothing for None or NaN."""
    return lambda value, *more: "" if value is None or pd.isna(value) else write(value, *more)


def _digits(value: float, unit: str = "", per: float = 1) -> str:
    return notation.digits(value / per) + unit


def environment() -> jinja2.Environment:
    """Makes the environment, with the filters that write numbers and that word the findings in a table's cells."""
    made = jinja2.Environment(
        loader=jinja2.PackageLoader("fuselab.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters |= {
        "digits": _blank_if_missing(_digits),
        "duration": _blank_if_missing(notation.duration),
        "size": _blank_if_missing(notation.size),
        "scientific": _blank_if_missing(notation.scientific),
        "show": _blank_if_missing(format),
        "listed": notation.listed,
        "times": notation.times,
        "exact_times": notation.exact_times,
        "interval": notation.interval,
        "comparison": notation.comparison,
        "kernel_name": notation.kernel_name,
        "gap_in_words": on_gaps.split,
        "outcome_in_words": on_fusion.outcome,
        "evidence_in_words": on_steps.evidence,
        "conflict_in_words": on_kernels.trace_conflict,
        "uri": canvas.uri,
    }
    made.globals |= {"colours": canvas.FAMILY_COLOURS, "table": table}
    return made
