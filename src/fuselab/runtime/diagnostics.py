"""Picks from a compiler's or a dead worker's output the lines that the author of a kernel needs."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fuselab.runtime.serving import is_users
from fuselab.spec.files import Source
from fuselab.text import plain

MOST_ERRORS = 5
MOST_EXCERPT_LINES = 3
LINE_CHARACTERS = 300
EXCERPT_CHARACTERS = 100  # of each line
CONTEXT_LINES = 20  # on either side of a line that is looked for
# gcc and clang write file:line:column, and nvcc file(line).
ERROR = re.compile(r"(?P<name>[\w.-]{1,99})[:(](?P<line>\d+)\S* (fatal )?error.*")
TRITON_PLACE = re.compile(r"at \d+:\d+:$")
FATAL_FRAME = re.compile(r'  File "(?P<file>.*)", line \d+ in .*\n')


def summary(message: str) -> str:
    """Sums up a message in one line: a compiler's first error if there is one, and otherwise its beginning."""
    lines = message.strip().splitlines() or [""]
    if error := ERROR.search(message):
        text = error[0]
    elif TRITON_PLACE.search(lines[0]):  # Triton gives a place first, and the error last
        text = f"{lines[0]} {lines[-1]}"
    elif lines[0].endswith(":"):  # as pybind11's does, before the arguments that a function takes
        text = " ".join(lines[:2])
    else:
        text = lines[0]
    words = plain(text[:LINE_CHARACTERS]).split()
    return " ".join(words).rstrip(".")


def line_in(source: Source, generated: Path, number: int) -> int | None:
    """Finds the line of a Python file that holds, in a string, that line of a file which was generated from it."""
    if not generated.is_file() or source.path.endswith(".json"):  # a solution's files are its author's own
        return None
    generated_lines = generated.read_text(errors="replace").split("\n")
    own_lines = source.text.split("\n")
    wanted = number - 1
    if not 0 <= wanted < len(generated_lines) or not generated_lines[wanted].strip():
        return None

    def matches(place: int, offset: int) -> bool:
        is_in_both = 0 <= place + offset < len(own_lines) and 0 <= wanted + offset < len(generated_lines)
        return is_in_both and generated_lines[wanted + offset].strip() in own_lines[place + offset]

    # The same text may stand in two kernels, so the lines around it decide.
    offsets = range(-CONTEXT_LINES, CONTEXT_LINES + 1)
    places = [place for place in range(len(own_lines)) if matches(place, offset=0)]
    scores = {place: sum(matches(place, offset) for offset in offsets) for place in places}
    best = [place for place in places if scores[place] == max(scores.values())]
    return best[0] + 1 if len(best) == 1 else None


class _CompilerError(NamedTuple):
    text: str
    file: Path
    line: int
    excerpt: list[str]  # the indented lines in which the compiler shows the code


def _errors_in(lines: Sequence[str]) -> list[_CompilerError]:
    """Lists a compiler's errors, each once."""
    errors = {}
    for place, line in enumerate(lines):
        if found := ERROR.search(line):
            following = lines[place + 1 : place + 1 + MOST_EXCERPT_LINES]
            excerpt = list(takewhile(lambda text: text.startswith((" ", "\t")), following))
            errors[found[0]] = _CompilerError(found[0], Path(line[: found.end("name")]), int(found["line"]), excerpt)
    return list(errors.values())


def _place_in(source: Source | None, error: _CompilerError, folder: Path | None) -> str:
    # The output may name any file, and whether its lines match would tell a candidate what is in it.
    if not (source and folder and Path(os.path.realpath(error.file)).is_relative_to(os.path.realpath(folder))):
        return ""
    number = line_in(source, error.file, error.line)
    return f" [line {number} of {Path(source.path).name}]" if number else ""


def first_errors(output: str, source: Source | None, folder: Path | None) -> str:
    """Lists a build's first errors, each with its excerpt. One in the build `folder` gets its line in the source."""
    lines = output.splitlines()
    errors = _errors_in(lines)
    if not errors:
        return ""
    shown = []
    for error in errors[:MOST_ERRORS]:
        shown.append(error.text[:LINE_CHARACTERS] + _place_in(source, error, folder))
        shown += [line[:EXCERPT_CHARACTERS] for line in error.excerpt]
    if len(errors) > MOST_ERRORS:
        shown.append(f"... and {len(errors) - MOST_ERRORS:,} more")
    stops = [line for line in lines if line.startswith("ninja: build stopped")]
    return "\n".join([*shown, *stops[:1]])


def _only_if_users(frame: re.Match[str]) -> str:
    # <string> is the program that starts the fork server.
    return frame[0] if is_users(frame["file"]) and frame["file"] != "<string>" else ""


def without_library_frames(output: str) -> str:
    """Keeps only the user's own frames of the stack that faulthandler prints when a process dies of a signal."""
    output = re.sub(r"\nExtension modules: .*\n", "", output)
    return FATAL_FRAME.sub(_only_if_users, output)
