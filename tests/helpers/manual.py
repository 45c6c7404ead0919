"""Reads the manual's pages, and the commands and outputs that they print."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
INLINE_COMMAND = re.compile(r"(fuselab|make|pip|conda|python) ")


def tokens(page):
    return MarkdownIt("js-default").parse(page.read_text())


def _lines_of_shell(token):
    if token.type == "fence" and token.info == "sh":
        in_comments = re.findall(r"#.*`(.+)`", token.content)
        return [*token.content.replace("\\\n", "").splitlines(), *in_comments]
    if token.type == "fence":
        return re.findall(r"^\$ (.*)", token.content, re.M)
    spans = (child.content for child in token.children or () if child.type == "code_inline")
    return list(filter(INLINE_COMMAND.match, spans))


def commands_in(page):
    """Yields each command in a block of shell, after a prompt, or in the text. The shell's own are left out."""
    for line in (line for token in tokens(page) for line in _lines_of_shell(token)):
        for command in re.split(r"&&|\|\|", line.partition("#")[0]):
            if command.strip() and command.split()[0] not in ("export", "["):
                yield " ".join(command.split())


def unprinted(name, output):
    """Lists the lines of that page's example that a real output lacks. Times and what follows from them may differ."""
    (example,) = (token.content for token in tokens(ROOT / name) if token.content.startswith("$ "))

    def untimed(text):
        return " ".join(re.sub(r"\d\.\d+|\.\.\.", "", text).split())

    return [line for line in example.splitlines()[1:] if untimed(line) not in untimed(output)]
