"""A user's file, as it was when it was read."""

from dataclasses import dataclass, replace
from pathlib import Path

from fuselab.text import printable


@dataclass(frozen=True)
class Source:
    """A file's code, read once, so that an edit during a run changes nothing."""

    path: str
    text: str


@dataclass(frozen=True)
class File:
    """A file's code, or else why it has none that could be run."""

    source: Source
    flaw: str = ""  # a predicate, as in "is not UTF-8 text"
    detail: str = ""  # the line that has the flaw
    checksum: str = ""  # of its code, or else of its flaw
    helpers: str = ""  # a checksum of the files beside it that it uses, if there are any
    read_error: str = ""  # why the machine could not read it, as in "Permission denied". That is no flaw of its author
    data: tuple[str, ...] = ()  # the paths of other files that its code reads, which a confined process may read too

    @property
    def stem(self) -> str:
        """Its name without the suffix, safe to print."""
        return printable(Path(self.source.path).stem).strip(".") or "unnamed"

    @property
    def path(self) -> str:
        """Its path, safe to print."""
        return printable(self.source.path)

    def without_text(self) -> "File":
        """Drops the code, for a bench, which would otherwise hold thousands of texts until their turn."""
        return replace(self, source=Source(self.source.path, ""))
