"""Errors whose message is for the user, and the hint that goes with a misspelt name."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

INTERRUPTED = 130  # the exit status after Ctrl-C or SIGTERM
SECRET_IN_QUERY = re.compile(r"(?i)([?&;]\w*(?:password|passwd|pwd|token|secret)=)[^&;\s'\"]+")
PASSWORD_BEFORE_HOST = re.compile(r"(://[^/:\s]*):\S*@")


class UsageError(Exception):
    """Bad usage or configuration. The command prints its message, without a traceback, and exits 2."""


def nearest(name: str, choices: Iterable[str], least_likeness: float = 0) -> str | None:
    """Finds the choice that is most like a name, whatever the case of its letters. Likeness goes from 0 to 1."""
    by_folded = {choice.casefold(): choice for choice in choices}
    found = get_close_matches(name.casefold(), by_folded, n=1, cutoff=least_likeness)
    return by_folded[found[0]] if found else None


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    """Makes the error for a name that is none of the choices, with the nearest of them as a hint."""
    choices = list(choices)
    if not choices:
        return UsageError(f"unknown {kind} '{name}'; there is none to choose from")
    hint = nearest(name, choices)
    return UsageError(f"unknown {kind} '{name}'; did you mean '{hint}'? The choices are {', '.join(choices)}")


def without_password(text: str) -> str:
    """Hides the secrets of any URI in a text."""
    text = SECRET_IN_QUERY.sub(r"\1***", text)
    return PASSWORD_BEFORE_HOST.sub(r"\1:***@", text)
