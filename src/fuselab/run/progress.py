"""Tells the terminal, and whoever logs, how far the measuring has got."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from tqdm import tqdm

from fuselab.store.records import Row

# It has no estimate of the time left: shapes grow as a sweep goes on, so that would always be too low.
LAYOUT = "{percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} rows, {elapsed}  {desc}"
LINE_EVERY_S = 30  # where standard error is no terminal


class Progress:
    """Hears of each step of the work. This one keeps quiet."""

    def say(self, doing: str) -> None:
        """Is told what is being done now."""

    def add(self, row: Row) -> None:
        """Is told of each row that is finished."""

    def end_case(self) -> None:
        """Is told when a case has all its rows. Nothing is being timed then."""


class _Bar:
    """Shows the progress on a terminal, as a bar that is redrawn."""

    def __init__(self, rows: int) -> None:
        self._bar = tqdm(total=rows, bar_format=LAYOUT)

    def say(self, doing: str) -> None:
        self._bar.set_description_str(doing)

    def count_row(self) -> None:
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


class _Lines:
    """Shows the progress in a file or a pipe, as a line now and then, even while one step takes long."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._done = 0
        self._doing = ""
        self._started = time.monotonic()
        self._closed = threading.Event()
        self._printer = threading.Thread(target=self._print_until_closed, daemon=True)
        self._printer.start()

    def _print(self) -> None:
        elapsed = tqdm.format_interval(time.monotonic() - self._started)
        print(f"{self._done}/{self._rows} rows, {elapsed}  {self._doing}".rstrip(), file=sys.stderr, flush=True)

    def _print_until_closed(self) -> None:
        while not self._closed.wait(LINE_EVERY_S):
            self._print()

    def say(self, doing: str) -> None:
        self._doing = doing

    def count_row(self) -> None:
        self._done += 1

    def close(self) -> None:
        self._closed.set()
        self._printer.join()
        self._doing = ""
        self._print()


class ProgressBar(Progress):
    """Shows the progress on standard error within its `with` block, and hands each case's rows to `log`."""

    def __init__(self, rows: int, log: Callable[[Sequence[Row]], object]) -> None:
        self._display = _Bar(rows) if sys.stderr.isatty() else _Lines(rows)
        self._log = log
        self._rows: list[Row] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._display.close()

    def say(self, doing: str) -> None:
        self._display.say(doing)

    def add(self, row: Row) -> None:
        self._rows.append(row.brief())
        self._display.count_row()

    def end_case(self) -> None:
        rows, self._rows = self._rows, []
        if rows:
            self._log(rows)
