"""Errors whose message is for the user, and the hint that goes with a misspelt name."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

INTERRUPTED = 130  # the exit status after Ctrl-C or SIGTERM


class UsageError(Exception):
    """Bad usage or configuration. The command prints its message, without a traceback, and exits 2."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    choices = list(choices)
    if not choices:
        return UsageError(f"unknown {kind} '{name}'; there is none to choose from")
    nearest = get_close_matches(name, choices, n=1, cutoff=0)[0]
    return UsageError(f"unknown {kind} '{name}'; did you mean '{nearest}'? The choices are {', '.join(choices)}")


def without_password(text: str) -> str:
    text = re.sub(r"(?i)([?&;]\w*(?:password|passwd|pwd|token|secret)=)[^&;\s'\"]+", r"\1***", text)
    return re.sub(r"(://[^/:\s]*):\S*@", r"\1:***@", text)
