"""Reads and writes overrides in Hydra's grammar."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from fuselab.spec.errors import UsageError, without_password

# The values of these keys are never numbers, however they look.
KEYS_OF_ONE_TEXT = ("out", "tracking.uri", "tracking.experiment")
KEYS_OF_NAMES = ("variants", "workloads")
HYDRAS_OWN_SYNTAX = re.compile(r"""['"()\\$]""")  # quotes, a function, an escape or an interpolation
NAME_IN_A_LIST = re.compile(r"[^\[\],\s]([^\[\],]*[^\[\],\s])?")  # it may have spaces inside


def _parsed(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        return None


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _is_one_text(override: Override | None) -> bool:
    """True if Hydra reads its value as one string, or as null."""
    return override is not None and not override.is_sweep_override() and isinstance(override.value(), str | None)


def as_typed(text: str) -> str:
    """Quotes a path or a name in which Hydra would find a number (1.10), several values (a,b) or an error."""
    key, equals, value = text.partition("=")
    bare_key = key.lstrip("+")
    if bare_key in KEYS_OF_NAMES and not HYDRAS_OWN_SYNTAX.search(value):
        return key + equals + NAME_IN_A_LIST.sub(lambda name: _quoted(name[0]), value)
    if bare_key in KEYS_OF_ONE_TEXT and equals and not _is_one_text(_parsed(text)):
        return f"{key}={_quoted(value)}"
    return text


def parse(text: str) -> Override:
    """Parses one override as the user typed it, and refuses one that cannot be read."""
    override = _parsed(as_typed(text))
    if not override:
        hint = "write key=value, and put a value with special characters in quotes: \"variants='a(1)'\""
        raise UsageError(f"cannot read the override {without_password(text)!r}: {hint}")
    return override


def _written(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value).replace("${", "\\${"))
    if isinstance(value, Sequence):
        return f"[{','.join(map(_written, value))}]"
    return "null" if value is None else str(value)


def from_keywords(keywords: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Writes keyword arguments as overrides. A dict stands for a group."""
    overrides = []
    for key, value in keywords.items():
        if isinstance(value, Mapping):
            overrides += from_keywords(value, f"{prefix}{key}.")
        else:
            overrides.append(f"{prefix}{key}={_written(value)}")
    return overrides


def paths_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divides a command's words. One with = in it is an override, unless a file has that name."""
    overrides = [word for word in words if "=" in word and not os.path.lexists(word)]
    return [word for word in words if word not in overrides], overrides
