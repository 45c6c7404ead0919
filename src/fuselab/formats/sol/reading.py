"""Reads their JSON files, and says where one breaks its schema."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import pydantic_core

from fuselab.formats.sol.schema import Model
from fuselab.store.folder import SweepFolder
from fuselab.text import digest, printable

M = TypeVar("M", bound=Model)
MAX_BYTES = 2**24
LONGEST_NAME = 100  # bytes, of a problem or an attempt. The name is a part of its records' paths
LONGEST_FLAW = 400


class Broken(Exception):
    """A file cannot be used. The message is a predicate, as in "is not UTF-8 text"."""

    def __init__(self, flaw: str) -> None:
        super().__init__(printable(flaw[:LONGEST_FLAW]))


def text_of(path: Path) -> str:
    """Reads a file as UTF-8, with Unix newlines."""
    try:
        if path.exists() and not path.is_file():  # reading a pipe could wait for ever
            raise Broken("is not a regular file")
        if path.stat().st_size > MAX_BYTES:
            raise Broken(f"is larger than the limit of {MAX_BYTES // 2**20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Broken("is not UTF-8 text; save it as that") from None
    except OSError as error:
        raise Broken(f"cannot be read: {error.strerror}") from None


def json_of(text: str) -> Any:
    """Parses one JSON value."""
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        raise Broken(f"is not JSON: {error}") from None


def validated(kind: type[M], value: Any) -> M:
    """Checks a JSON value against a schema. The flaw names the first field that breaks it."""
    if not isinstance(value, dict):
        raise Broken("breaks the schema: it is not a JSON object")
    try:
        with warnings.catch_warnings(action="ignore"):  # those of parsing a reference
            return kind.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        message = first["msg"].removeprefix("Value error, ")
        raise Broken(
            f"breaks the schema at {field}: {message}" if field else f"breaks the schema at {message}"
        ) from None


def files_under(folder: Path, suffix: str) -> Iterator[Path]:
    """Yields the files with that suffix at any depth, in order.

    It passes over what is hidden, linked folders, and fuselab's own output.
    """
    for parent, folders, names in os.walk(folder):
        if SweepFolder(parent).manifest.name in names:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if name.endswith(suffix) and not name.startswith("."))


def is_within(path: Path, folder: Path) -> bool:
    """True if the path lies in that folder, once all links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def as_name(text: str) -> str:
    """Makes a user's text fit for one part of a path. One that is too long ends in a checksum."""
    name = printable(text).replace("/", "-").strip(". ") or "unnamed"
    if len(name.encode()) <= LONGEST_NAME:
        return name
    ending = f"-{digest(text)}"
    return name.encode()[: LONGEST_NAME - len(ending)].decode(errors="ignore") + ending


def checksum_of(*parts: str) -> str:
    """The SHA-256 of some texts together."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()
