"""The error that a user can mend, and the hint that goes with a misspelt name."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad usage or configuration. The command prints its message, without a traceback, and exits 2."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    choices = list(choices)
    nearest = get_close_matches(name, choices, n=1, cutoff=0)[0]
    return UsageError(f"unknown {kind} '{name}'; did you mean '{nearest}'? The choices are {', '.join(choices)}")
