"""Makes users' text safe to show, and gives short checksums."""

import hashlib
import re

TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def printable(name: str) -> str:
    """Replaces each character of a name or a path that cannot be printed by a question mark."""
    return "".join(character if character.isprintable() else "?" for character in name)


def plain(text: str) -> str:
    """Removes colours, and the control characters that a terminal, a CSV reader or a browser would act on."""
    without_colours = TERMINAL_CODE.sub("", text)
    return "".join(character for character in without_colours if character.isprintable() or character in "\n\t")


def digest(*parts: object) -> str:
    """Returns 16 hexadecimal digits that follow from the `repr` of the parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
