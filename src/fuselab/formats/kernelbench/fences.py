"""Finds the blocks of code in Markdown as language models write it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, fence

DEEPEST = 3  # levels of indentation, and of quotation, in which a fence is looked for
FENCE = re.compile(r"```|~~~")
# A fence that opens at the end of a line of prose: with a language, or after a tag, a colon or a list's marker.
LATE_FENCE = re.compile(r"(?<!`)(?:`{3,}+[a-z]\w*+|(?<=[>:*.-])[ \t]?`{3,}+)[ \t]*+$", re.I)
FIRST_STATEMENT = re.compile(r"^([ \t]*+)[^\s#]", re.M)
TAG_AFTER_FENCE = re.compile(r"^([ \t>]*+(?:`{3,}+|~{3,}+))[ \t]*+<.*", re.M)


class Block(NamedTuple):
    """The code in one fence."""

    line: int  # the index of its first line of code
    code: str
    language: str  # in lower case; empty if the fence names none
    closed: bool

    @property
    def end(self) -> int:
        """The index of the line after its code."""
        return self.line + self.code.count("\n")


def _fence_or_prose(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """A rule for markdown-it that takes the fence which opens in a line, or else passes over that line.

    It also ends a quotation at the first line that is not quoted. Looking for lazy continuations takes quadratic time.
    """
    if silent:
        return True
    text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]
    state.sCount[line] = 0  # the code's own indentation is what counts, and it need not be the fence's
    if fence(state, line, end, False):
        return True
    late = LATE_FENCE.search(text) if "```" in text else None
    if late:
        state.tShift[line] += text.index("`", late.start())
        return fence(state, line, end, False)
    state.line = line + 1
    return True


# Lists are left out: an item would end, with its fence, at a line of code that the model did not indent.
_PARSER = MarkdownIt("zero", {"maxNesting": DEEPEST + 1}).enable(["code", "blockquote"])
_PARSER.block.ruler.at("paragraph", _fence_or_prose, {"alt": ["blockquote"]})


def _dedented(code: str) -> str:
    """Takes the first statement's indentation off each line. A line inside a string may have less."""
    first = FIRST_STATEMENT.search(code)
    if first is None or not first[1]:
        return code
    return "\n".join(line.removeprefix(first[1]) for line in code.split("\n"))


def _blocks(text: str, first_line: int, depth: int) -> Iterator[Block]:
    """Yields the blocks of a text that starts at `first_line`, and those in its indented parts."""
    for token in _PARSER.parse(text):
        if token.map is None:
            continue
        start, end = (first_line + line for line in token.map)
        if token.type == "fence":
            language = re.search(r"[\w+]+", token.info.lower())
            lines = token.content.count("\n")
            if token.content and not token.content.endswith("\n"):
                lines += 1
            yield Block(
                line=start + 1,
                code=_dedented(token.content),
                language=language[0] if language else "",
                closed=end > start + 1 + lines,
            )
        elif token.type == "code_block" and depth < DEEPEST and FENCE.search(token.content):
            yield from _blocks(token.content, start, depth + 1)


def fenced_blocks(text: str) -> list[Block]:
    """Lists the fenced blocks, in order. A fence may be indented or quoted, and may share its line with a tag."""
    if not FENCE.search(text):
        return []
    return list(_blocks(TAG_AFTER_FENCE.sub(r"\1", text), 0, 0))
