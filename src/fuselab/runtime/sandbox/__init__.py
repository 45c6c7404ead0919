"""The process that a candidate runs in: what it may do, how it is held to that, and how it is spoken to.

`rights` decides what it can reach, and `confining` has the kernel enforce that, by `landlock` and `seccomp`. `usage`
watches its memory and disk. `process` is the handle on it, which reads nothing from it but the JSON of `answers`.
docs/confinement.md is the manual.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What a command lets its confined candidates have."""

    memory_bytes: int
    disk_bytes: int
    readable: tuple[str, ...] = ()  # the files and folders that the user lets in
    variables: tuple[str, ...] = ()  # and the names of the environment variables, or globs
    private: tuple[str, ...] = ()  # folders that stay closed even where they lie among the system's


@dataclass(frozen=True, kw_only=True)
class Place:
    """What a new sandbox is told of its surroundings."""

    terms: Terms | None  # None leaves it the user's rights
    build: Path  # its working folder, which outlasts it. The folder above is fuselab's
    temporary: Path  # which does not
    headers: Path  # the precompiled ones, which all candidates share
