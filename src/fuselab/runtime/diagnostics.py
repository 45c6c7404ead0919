"""Picks from a compiler's or a dead worker's output the lines that the author of a kernel needs."""

import re
from pathlib import Path

from fuselab.runtime.serving import is_users
from fuselab.spec.files import Source
from fuselab.text import plain

MOST_ERRORS, MOST_EXCERPT_LINES, LINE_CHARACTERS = 5, 3, 300
# gcc and clang write file:line:column, and nvcc file(line).
ERROR = re.compile(r"(?P<name>[\w.-]{1,99})[:(](?P<line>\d+)\S* (fatal )?error.*")
FATAL_FRAME = re.compile(r'  File "(.*)", line \d+ in .*\n')


def summary(message: str) -> str:
    """A compiler's first error if there is one, else the first line. Triton gives a place first and the error last."""
    found, lines = ERROR.search(message), message.strip().splitlines()
    text = found[0] if found else f"{lines[0]} {lines[-1]}" if re.search(r"at \d+:\d+:$", lines[0]) else lines[0]
    return " ".join(plain(text[:LINE_CHARACTERS]).split()).rstrip(".")


def line_in(source: Source, generated: Path, number: int) -> int | None:
    """The line of a Python file that holds, in a string, that line of a file which was generated from it."""
    if not generated.is_file():
        return None
    theirs, own = generated.read_text(errors="replace").split("\n"), source.text.split("\n")
    if not 0 < number <= len(theirs) or not theirs[number - 1].strip():
        return None

    def matches(place: int, step: int) -> bool:
        inside = 0 <= place + step < len(own) and 0 <= number - 1 + step < len(theirs)
        return inside and theirs[number - 1 + step].strip() in own[place + step]

    # The same text may stand in two kernels, so the lines around it decide.
    scores = {place: sum(matches(place, n) for n in range(-20, 21)) for place in range(len(own)) if matches(place, 0)}
    best = [place for place, score in scores.items() if score == max(scores.values())]
    return best[0] + 1 if len(best) == 1 else None


def first_errors(output: str, source: Source | None) -> str:
    """Each with the compiler's excerpt of the code, and its line in the user's file where that can be told."""
    lines, errors = output.splitlines(), {}
    for place, line in enumerate(lines):
        if found := ERROR.search(line):
            following = "\n".join(lines[place + 1 : place + 1 + MOST_EXCERPT_LINES])
            excerpt = re.split(r"(?m)^(?![ \t])", following)[0].splitlines()
            errors[found[0]] = Path(line[: found.end("name")]), int(found["line"]), excerpt
    shown = []
    for text, (file, number, excerpt) in list(errors.items())[:MOST_ERRORS]:
        own = source and line_in(source, file, number)
        where = f" [line {own} of {Path(source.path).name}]" if source and own else ""
        shown += [text[:LINE_CHARACTERS] + where, *(line[: LINE_CHARACTERS // 3] for line in excerpt)]
    if len(errors) > MOST_ERRORS:
        shown.append(f"... and {len(errors) - MOST_ERRORS:,} more")
    return "\n".join(shown + [line for line in lines if line.startswith("ninja: build stopped")][:1]) if shown else ""


def without_library_frames(output: str) -> str:
    """Of the stack that faulthandler prints when a process dies of a signal, only the user's own frames."""
    output = re.sub(r"\nExtension modules: .*\n", "", output)
    return FATAL_FRAME.sub(lambda frame: frame[0] * (is_users(frame[1]) and frame[1] != "<string>"), output)
