"""A sweep folder on disk. A file in it is either whole or absent, whenever the writer is stopped."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pydantic
from filelock import FileLock, Timeout

from fuselab.spec.errors import UsageError
from fuselab.store import format_1
from fuselab.store.records import FORMAT, Counters, Evidence, Manifest, MlflowRuns, Record, Row, Sweep
from fuselab.text import digest, printable

R = TypeVar("R", bound=Record)
LONGEST_NAME = 240  # bytes; a file system allows 255
DIGEST_BYTES = 20  # room for the checksum at the end of a name that was cut
REMEDY = "; resume the sweep, or delete that file"
UPGRADES: dict[type[Record], Callable[[dict[str, Any]], dict[str, Any]]] = {
    Manifest: format_1.manifest,
    Row: format_1.row,
}
_FIELDS = pydantic.TypeAdapter(dict[str, Any])


class Damaged(UsageError):
    """A file of a folder is no valid record. `flaw` says so without the remedy."""

    def __init__(self, flaw: str, remedy: str = REMEDY) -> None:
        super().__init__(flaw + remedy)
        self.flaw = flaw


class _Versioned(Record):
    """The one field that the manifest has in every format."""

    format: int


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file under another name and then renames it, so that no reader sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".part-", dir=path.parent) as folder:
        unfinished = Path(folder, "unfinished")
        try:
            with unfinished.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())  # a machine that is switched off could otherwise leave an empty file
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        unfinished.replace(path)


def _upgraded(kind: type[Record], fields: dict[str, Any]) -> dict[str, Any]:
    """Brings an earlier release's fields up to date. Damaged ones stay as they are, for the validation to name."""
    try:
        return UPGRADES[kind](fields) if kind in UPGRADES else fields
    except (AttributeError, KeyError, TypeError, ValueError):
        return fields


def read_record(kind: type[R], path: Path) -> R:
    """Reads a record that this release or an earlier one wrote. It raises Damaged for a file that is none."""
    try:
        fields = _FIELDS.validate_json(path.read_bytes())
        return kind.model_validate(_upgraded(kind, fields))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        flaw = " ".join([*map(str, first["loc"]), first["msg"]])
        remedy = "" if kind in (Manifest, _Versioned) else REMEDY  # no resume can mend a manifest
        raise Damaged(f"{path} is damaged: {flaw}", remedy) from None


def _is_planned(row: Row, manifest: Manifest) -> bool:
    """True if the manifest declares the row's workload and its variant."""
    if manifest.command != "bench":
        return row.workload in manifest.workloads and row.variant in manifest.variants
    bench = manifest.its_bench
    return row.workload in bench.problems and (row.variant in manifest.variants or row.variant in bench.attempts)


def _in_order(rows: Iterable[Row], manifest: Manifest) -> list[Row]:
    """Sorts rows by workload, then by size, and then in the order in which the variants were listed."""
    workloads = {name: place for place, name in enumerate(manifest.workloads)}
    variants = {name: place for place, name in enumerate(manifest.variants)}
    return sorted(
        rows, key=lambda row: (workloads.get(row.workload, -1), row.shape.order, variants.get(row.variant, -1))
    )


class SweepFolder:
    """The paths of a sweep's records and views, and the reading and writing of the records."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.path / "sweep.json"
        self.records = self.path / "records"
        self.evidence = self.path / "evidence.json"
        self.counters = self.path / "counters.json"
        self.traces = self.path / "traces"
        self.jobs = self.path / ".jobs"
        self.csv = self.path / "results.csv"
        self.scores = self.path / "scores.csv"
        self.eval_results = self.path / "runs"  # as in KernelBench's own checkout
        self.figure = self.path / "figure.svg"
        self.report = self.path / "report.html"
        # The records of which a folder has one at most.
        self.extras: dict[type[Record], Path] = {
            Evidence: self.evidence,
            Counters: self.counters,
            MlflowRuns: self.path / "mlflow.json",
        }

    @property
    def label(self) -> str:
        """The folder's own name, safe to print."""
        return printable(self.path.resolve().name)

    def require_usable(self) -> None:
        """Refuses a path that is neither free, nor empty but for hidden files, nor a sweep folder that can be read."""
        if self.manifest.is_file():
            self.read_manifest()
            return
        is_empty = self.path.is_dir() and not any(self.path.glob("[!.]*"))
        if self.path.exists() and not is_empty:
            raise UsageError(f"out={self.path} exists, and is neither a sweep folder nor empty; choose another")

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Locks the folder for writing. Linux releases the lock when the process ends, however it ends."""
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UsageError(f"another fuselab is writing to {self.path}") from None
        with lock:
            yield

    def shared_lock(self) -> FileLock:
        """Returns the lock to hold while reading and then changing a file that all the jobs of a sweep share."""
        return FileLock(self.path / ".turn")

    def trace_of(self, *parts: object) -> Path:
        """Returns the path of the trace that those parts name. A name that is too long ends in a checksum instead."""
        name = "-".join(map(str, parts))
        if len(name.encode()) > LONGEST_NAME:
            start = name.encode()[: LONGEST_NAME - DIGEST_BYTES].decode(errors="ignore")
            name = f"{start}-{digest(name)}"
        return self.traces / f"{name}.json.gz"

    def _path_of(self, row: Row) -> Path:
        return self.records / f"{row.key}.json"

    def save(self, record: Manifest | Evidence | Counters | MlflowRuns) -> None:
        """Writes the manifest or one of the extras, in place of any earlier one."""
        path = self.manifest if isinstance(record, Manifest) else self.extras[type(record)]
        write_atomically(path, record.model_dump_json(by_alias=True, indent=1) + "\n")

    def add(self, row: Row) -> None:
        """Writes a row's record, in place of any earlier one."""
        write_atomically(self._path_of(row), row.model_dump_json(by_alias=True, exclude_defaults=True) + "\n")

    def row_files(self) -> list[Path]:
        """Lists the rows' records, in no order."""
        return list(self.records.glob("*/*/[!.]*.json"))

    def read_row(self, path: Path, manifest: Manifest) -> Row:
        """Reads a row's record.

        It refuses a copy of another, which would be counted twice, and one that the manifest does not declare.
        """
        row = read_record(Row, path)
        own_path = self._path_of(row)
        if path != own_path and own_path.exists() and not own_path.samefile(path):
            raise Damaged(f"{path} is a copy of the row {row.key}")
        if not _is_planned(row, manifest):
            raise Damaged(f"{path} holds the row {row.key}, which {self.manifest} does not plan")
        return row

    def read_manifest(self) -> Manifest:
        """Reads the manifest. It refuses a folder that has none, or that a later format was written to."""
        if not self.manifest.is_file():
            raise UsageError(f"{self.path} is not a sweep folder: it has no {self.manifest.name}")
        version = read_record(_Versioned, self.manifest).format
        if version > FORMAT:
            raise UsageError(f"{self.path} has format {version}, and this fuselab reads up to {FORMAT}; upgrade it")
        return read_record(Manifest, self.manifest)

    def extra(self, kind: type[R]) -> R:
        """Reads one of the extras. It is empty if the folder has no such file."""
        path = self.extras[kind]
        return read_record(kind, path) if path.exists() else kind()

    def read(self) -> Sweep:
        """Reads all the records. A bench's rows are made brief, since it may have thousands."""
        manifest = self.read_manifest()
        rows: Iterable[Row] = (self.read_row(path, manifest) for path in self.row_files())
        if manifest.command == "bench":
            rows = map(Row.brief, rows)
        return Sweep(
            manifest=manifest,
            rows=_in_order(rows, manifest),
            evidence=self.extra(Evidence),
            counters=self.extra(Counters),
            mlflow_runs=self.extra(MlflowRuns),
        )
