"""Tells the terminal, and whoever logs, how far the measuring has got."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Self

from tqdm import tqdm

from fuselab.store.records import Row

# It has no estimate of the time left: shapes grow as a sweep goes on, so that would always be too low.
LAYOUT = "{percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} rows, {elapsed}  {desc}"


class Progress:
    """Hears of each step of the work. This one keeps quiet."""

    def say(self, doing: str) -> None:
        """Is told what is being done now."""

    def add(self, row: Row) -> None:
        """Is told of each row that is finished."""

    def end_case(self) -> None:
        """Is told when a case has all its rows. Nothing is being timed then."""


class ProgressBar(Progress):
    """Shows a bar within its `with` block, and hands each case's rows to `log`."""

    def __init__(self, rows: int, log: Callable[[Sequence[Row]], object]) -> None:
        self._bar = tqdm(total=rows, bar_format=LAYOUT, mininterval=0.1 if sys.stderr.isatty() else math.inf)
        self._log = log
        self._rows: list[Row] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def say(self, doing: str) -> None:
        self._bar.set_description_str(doing, refresh=sys.stderr.isatty())

    def add(self, row: Row) -> None:
        self._rows.append(row.brief())
        self._bar.update()

    def end_case(self) -> None:
        rows, self._rows = self._rows, []
        if rows:
            self._log(rows)
