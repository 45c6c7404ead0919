"""Takes the code of the answer from a language model's reply. Each line of code keeps its number."""

import bisect
import builtins
import re
from collections.abc import Iterator, Sequence

from fuselab.formats.kernelbench.fences import Block, fenced_blocks
from fuselab.formats.kernelbench.syntax import names_of, stops_early, syntax_error

MOST_BLOCKS = 1000
PYTHON = ("", "python", "python3", "py", "py3", "triton")
SHELLS = ("bash", "sh", "shell", "console", "text")
ALWAYS_DEFINED = {*dir(builtins), "__file__", "torch", "nn", "F", "Model"}  # a candidate sees its reference's names

_THOUGHT = r"(?:\w{1,9}:)?(?:think|thinking|thought|reasoning|analysis|scratchpad)"
_ANSWER = r"(?:answer|final_answer|solution)"
MARKER = re.compile(
    rf"(?P<quoted>(?<!`)[`\"']</?(?:{_THOUGHT}|{_ANSWER})>[`\"'])"
    rf"|(?P<thought_starts>(?:^[ \t]*+|(?<=>))(?:<{_THOUGHT}>|\[THINK]|◁think▷|<\|begin_of_thought\|>)"
    r"|<\|channel\|>analysis|<\|channel>thought|\Aanalysis(?=(?-i:[A-Z])))"
    rf"|(?P<thought_ends></{_THOUGHT}>|\[/THINK]|◁/think▷|<\|end_of_thought\|>|^\.\.\.done thinking\."
    r"|<\|channel\|>final<\|message\|>|assistantfinal|<channel\|>)"
    rf"|(?P<answer_starts>(?:^[ \t]*+|(?<=>))<{_ANSWER}>)"
    rf"|(?P<answer_ends></{_ANSWER}>)",
    re.M | re.I,
)
OPENING_TAG = re.compile(r"^[ \t]*+<\|?\w++\|?>[ \t]*+", re.M)
CLOSING_TAG = re.compile(r"</\w++>|<[|\uff5c][^<>\n]{1,30}[|\uff5c]>")  # the second is a token that ends a turn
STARTS_CODE = re.compile(r"^(?:import|from|class|def) ", re.M)


class NoAnswer(Exception):
    """A reply cannot be judged. The message is a predicate, as in "was cut off ..."."""


def definition_of(name: str) -> re.Pattern[str]:
    """Matches the line that defines the class."""
    return re.compile(rf"^(?:class[ \t]++{name}\b|{name}[ \t]*+=)", re.M)


def has_markers(text: str) -> bool:
    """True if the text has tags for reasoning or for an answer."""
    return any(marker.lastgroup != "quoted" for marker in MARKER.finditer(text))


def ends_in_code(text: str) -> bool:
    """True if the text stops inside a fence."""
    blocks = fenced_blocks(text)
    return bool(blocks) and not blocks[-1].closed


def _blocks_of(text: str) -> list[Block]:
    blocks = fenced_blocks(text)
    if len(blocks) > MOST_BLOCKS:
        raise NoAnswer(f"has {len(blocks):,} blocks of code, and the limit is {MOST_BLOCKS:,}")
    return blocks


def _blank(text: str) -> str:
    """Replaces a text by as many empty lines, so that those after it keep their numbers."""
    return "\n" * text.count("\n")


def _markers(text: str) -> Iterator[re.Match[str]]:
    """Yields the markers, but for those in the strings and comments of a block of valid Python."""
    if not has_markers(text):
        return
    holding = [block for block in _blocks_of(text) if has_markers(block.code) and not syntax_error(block.code)]
    starts = [block.line for block in holding]
    line = position = 0
    for marker in MARKER.finditer(text):
        line += text.count("\n", position, marker.start())
        position = marker.start()
        started = bisect.bisect_right(starts, line)
        is_in_code = started > 0 and line < holding[started - 1].end
        if marker.lastgroup != "quoted" and not is_in_code:
            yield marker


def _blank_but(text: str, spans: Sequence[tuple[int, int]]) -> str:
    """Blanks all but those spans. One that follows a tag loses the spaces at its start."""
    parts, position = [], 0
    for start, end in spans:
        parts.append(_blank(text[position:start]))
        parts.append(text[start:end].lstrip(" \t") if start else text[:end])
        position = end
    return "".join(parts)


def _without_reasoning(text: str) -> str:
    """Blanks the reasoning. Its opening tag may be missing, since many chat templates put that in the prompt."""
    kept: list[tuple[int, int]] = []
    start: int | None = 0  # of the present part of the answer; None within reasoning
    is_first = True
    for marker in _markers(text):
        if marker.lastgroup == "thought_starts" and start is not None:
            kept.append((start, marker.start()))
            start = None
        elif marker.lastgroup == "thought_ends":
            if start is not None:
                if kept and not text[marker.end() :].strip():  # a stray tag after the answer
                    text = text[: marker.start()]
                    break
                kept = []
            start = marker.end()
            if is_first and not syntax_error(text[start:].lstrip(" \t")):  # bare code, whose strings may hold tags
                break
            is_first = False
    if start is None:
        raise NoAnswer("is a reply with no answer: it was cut off in its reasoning, or never closes it")
    return _blank_but(text, [*kept, (start, len(text))])


def _within_answer_tags(text: str, wanted: str) -> tuple[str, bool]:
    """Returns the part in the last pair of answer tags, or else all of the text, and whether a tag closes it."""
    start = end = None
    for marker in _markers(text):
        if marker.lastgroup == "answer_starts":
            start = marker.end()
            end = None
        elif marker.lastgroup == "answer_ends" and end is None:
            end = marker.start()
    if start is None or (end is not None and wanted not in text[start:end]):
        return text, False
    return _blank(text[:start]) + text[start:end].lstrip(" \t"), end is not None


def _bare(text: str, wanted: str) -> str | None:
    """Takes code without a fence, less any tags around it. None if the class is not defined so."""
    definitions = list(re.finditer(rf"^[ \t]*+(?:<\w++>)?class[ \t]++{wanted}\b", text, re.M))
    if not definitions:
        return None
    if not syntax_error(text):
        return text
    start = max((tag.end() for tag in OPENING_TAG.finditer(text, 0, definitions[-1].end())), default=0)
    closing = CLOSING_TAG.search(text, definitions[-1].end())
    return _blank(text[:start]) + text[start : closing.start() if closing else None]


def _mended(block: Block, wanted: str) -> Block:
    """Cuts a block of broken code at a fence inside it that Markdown overlooks."""
    if "```" not in block.code or not syntax_error(block.code):
        return block
    code, _, rest = block.code.partition("```")
    if not definition_of(wanted).search(rest):  # the closing fence shares its line with code or prose
        return block if syntax_error(code) else block._replace(code=code, closed=True)
    draft, fence, code = block.code.rpartition("```python\n")  # a draft was broken off, and never closed
    if fence and definition_of(wanted).search(code):
        return block._replace(line=block.line + draft.count("\n") + 1, code=code)
    return block


def _is_cut_off(last: Block, wanted: str) -> bool:
    """True if the reply ends in an unfinished answer. `last` is its last block."""
    if last.closed:
        return False
    if definition_of(wanted).search(last.code):  # the closing fence alone may be missing
        return not last.code.endswith("\n") or bool(syntax_error(last.code)) or stops_early(last.code, wanted)
    is_usage = last.language in SHELLS or f"{wanted}(" in last.code
    is_stray_fence = not last.language and not STARTS_CODE.search(last.code)
    return not (is_usage or is_stray_fence)


def _with_its_parts(earlier: Sequence[Block], answer: Block, wanted: str) -> list[Block]:
    """Lists the answer after the earlier blocks that belong to it.

    A block belongs to it if it defines a name that the answer needs. So does one that may be there for its effect,
    unless it is part of a draft, or a snippet that could not run by itself.
    """
    own = names_of(answer.code) if earlier else None
    if own is None:
        return [answer]
    parsed = [(block, names_of(block.code)) for block in earlier]
    named = [(block, names) for block, names in parsed if names]
    defined = ALWAYS_DEFINED.union(*(names.bound for _, names in named))
    kept = [answer]
    bound = set(own.bound)
    needed = own.needed_at_once | own.needed_later | {"*"}
    in_draft = False
    for block, names in reversed(named):
        in_draft = in_draft or wanted in names.bound
        can_run = "*" in defined or names.needed_at_once <= defined
        if names.bound & needed or (can_run and not in_draft):
            kept.append(block)
            bound |= names.bound
            needed -= names.bound - {"*"}
            needed |= names.needed_at_once | (names.needed_later - bound)
    return kept[::-1]


def _at_their_lines(blocks: Sequence[Block]) -> str:
    """Joins blocks, with empty lines in place of whatever lay between them."""
    parts, line = [], 0
    for block in blocks:
        parts += ["\n" * (block.line - line), block.code]
        line = block.end
    return "".join(parts)


def _defining_block(blocks: Sequence[Block], wanted: str) -> Block | None:
    """Finds the last block that defines the class. One that names another language counts if it is valid Python."""
    defining = [block for block in blocks if definition_of(wanted).search(block.code)]
    defining = [block for block in defining if block.language in PYTHON or not syntax_error(block.code)]
    return _mended(defining[-1], wanted) if defining else None


def _require_whole(blocks: Sequence[Block], answer: Block | None, wanted: str) -> None:
    """Raises NoAnswer if the reply was cut off in its last block. `answer` may be that block, mended."""
    last = answer if answer and answer.line >= blocks[-1].line else blocks[-1]
    if _is_cut_off(last, wanted):
        raise NoAnswer(f"is a reply that was cut off in the block of code that starts at line {last.line + 1}")


def code_of(reply: str, wanted: str) -> str:
    """Takes the code that a reply gives as its answer. It need not be valid, and is the reply itself if none is found.

    `wanted` is the class that the answer defines. Of several definitions outside the reasoning, the last one counts.
    """
    text = _without_reasoning(reply)
    is_finished = False
    if syntax_error(text):
        text, is_finished = _within_answer_tags(text, wanted)
    is_tagged = text != reply
    blocks = _blocks_of(text) if syntax_error(text) else []
    answer = _defining_block(blocks, wanted)

    bare = None if answer else _bare(text, wanted)
    if bare is not None:
        if is_tagged and not is_finished and stops_early(bare, wanted):
            raise NoAnswer("is a reply that was cut off in the middle of its code")
        return bare

    if blocks and not is_finished:
        _require_whole(blocks, answer, wanted)
    python = [block for block in blocks if block.language in PYTHON]
    if not answer and python:
        answer = python[-1]
    if answer:
        earlier = [block for block in python if block.end <= answer.line and block is not answer]
        return _at_their_lines(_with_its_parts(earlier, answer, wanted))

    if not is_tagged:
        return reply
    if STARTS_CODE.search(text) and not syntax_error(text) and wanted in text:  # it imports or assigns the class
        return text
    raise NoAnswer(f"is a reply with no class {wanted} after its reasoning; it may have been cut off")
