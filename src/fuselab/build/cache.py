"""Keeps the cache folder within its size limit. It holds the builds and the locks that all a user's sweeps share."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from fuselab.text import digest

IN_USE = "in-use"  # a file on which each user of its folder holds a shared lock
OF_ONE_SWEEP = "log-*"  # locks that mean nothing once their command has ended


def cache_folder() -> Path:
    """Returns the cache's root, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fuselab").absolute()


def lock_file(name: str) -> Path:
    """Returns the path of the lock of that name."""
    return cache_folder() / "locks" / name


def candidate_folder(path: str, version: str) -> Path:
    """Returns the folder for the candidate at that path. `version` is a hash of its text and of the toolchain."""
    return cache_folder() / "candidates" / f"{digest(path)}-{version}"


def headers_folder(toolchain: str) -> Path:
    """Returns the folder of the headers that are precompiled for that toolchain."""
    return cache_folder() / "headers" / toolchain


def forget_candidates(paths: Iterable[str]) -> None:
    """Removes the builds of files that will not come again."""
    names = set(map(digest, paths))
    for folder in cache_folder().glob("candidates/*"):
        if folder.name.partition("-")[0] in names:
            shutil.rmtree(folder, ignore_errors=True)


def use(folder: Path) -> IO[str]:
    """Makes the folder, and keeps `trim` from it until the file that this returns is closed."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # `trim` removed it meanwhile
            file = os.fdopen(os.open(folder / IN_USE, os.O_RDONLY | os.O_CREAT, 0o666))  # a sandbox keeps it open
            fcntl.flock(file, fcntl.LOCK_SH)
            if os.fstat(file.fileno()).st_nlink:
                os.utime(file.fileno())
                return file
            file.close()


@contextmanager
def _unused(folder: Path) -> Iterator[bool]:
    """Yields True if nobody uses the folder. Nobody can then start to until the block ends."""
    with (folder / IN_USE).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


class _Entry(NamedTuple):
    """One folder of the cache. Entries sort from the least recently used."""

    used: float  # the last time that any of its files was read or written
    size: int  # in bytes
    folder: Path


def _entry(folder: Path) -> _Entry:
    used = 0.0
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = os.lstat(f"{parent}/{name}")
                used = max(used, status.st_mtime, status.st_atime)
                size += status.st_size
    return _Entry(used, size, folder)


def _remove_candidate(folder: Path) -> bool:
    """Removes a candidate's folder unless it is in use, and returns True if it did."""
    with suppress(OSError), _unused(folder) as unused:
        if unused:
            gone = folder.rename(folder.with_name(f"removed-{os.getpid()}-{folder.name}"))  # at once, for `use`
            shutil.rmtree(gone, ignore_errors=True)
            return True
    return False


def trim(limit_gib: float) -> None:
    """Removes the folders of candidates that built nothing, and then the least recently used builds over the limit.

    Compilers' caches and sweeps' locks go only while no command is running. The kernel libraries count, but stay:
    any program that uses fuselab.nn may be loading one.
    """
    root = cache_folder()
    with suppress(OSError), _unused(root) as alone:  # a cache that is missing or read-only does not grow
        shared = [root / "inductor", root / "triton", root / "headers"]
        entries = sorted(map(_entry, [*root.glob("candidates/*"), *shared, *root.glob("fuselab_*")]))
        excess = sum(entry.size for entry in entries) - limit_gib * 2**30
        for _, size, folder in entries:
            if folder.parent.name == "candidates" and (excess > 0 or not size):
                if _remove_candidate(folder):
                    excess -= size
            elif folder in shared and excess > 0 and alone:
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size
        if alone:
            for lock in (root / "locks").glob(OF_ONE_SWEEP):
                lock.unlink(missing_ok=True)


@contextmanager
def in_use(limit_gib: float) -> Iterator[None]:
    """Marks the cache as in use while a command runs, and trims it afterwards."""
    file = None
    with suppress(OSError):
        file = use(cache_folder())
    try:
        yield
    finally:
        if file:
            file.close()
        trim(limit_gib)
