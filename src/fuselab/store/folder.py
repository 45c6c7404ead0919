"""A sweep folder on disk. A file in it is either whole or absent, whenever the writer is stopped."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pydantic
from filelock import FileLock, Timeout

from fuselab.spec.errors import UsageError
from fuselab.store import format_1
from fuselab.store.records import FORMAT, Counters, Evidence, Manifest, Record, Row, Runs, Sweep
from fuselab.text import digest, printable

R = TypeVar("R", bound=Record)
LONGEST_NAME = 240  # bytes; a file system allows 255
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
    format: int


def write_atomically(path: Path, content: str | bytes) -> None:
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
    try:
        fields = _FIELDS.validate_json(path.read_bytes())
        return kind.model_validate(_upgraded(kind, fields))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        remedy = "" if kind in (Manifest, _Versioned) else REMEDY
        raise Damaged(f"{path} is damaged: {' '.join([*map(str, first['loc']), first['msg']])}", remedy) from None


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.path / "sweep.json"
        self.records = self.path / "records"
        self.evidence = self.path / "evidence.json"
        self.counters = self.path / "counters.json"
        self.runs = self.path / "mlflow.json"
        self.traces = self.path / "traces"
        self.jobs = self.path / ".jobs"
        self.csv = self.path / "results.csv"
        self.scores = self.path / "scores.csv"
        self.eval_results = self.path / "runs"  # as in KernelBench's own checkout
        self.figure = self.path / "figure.svg"
        self.report = self.path / "report.html"
        self.extras: dict[type[Record], Path] = {Evidence: self.evidence, Counters: self.counters, Runs: self.runs}

    @property
    def label(self) -> str:
        return printable(self.path.resolve().name)

    def require_usable(self) -> None:
        if self.manifest.is_file():
            self.read_manifest()
        elif self.path.exists() and not (self.path.is_dir() and not any(self.path.glob("[!.]*"))):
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
        """Hold it while reading and then changing a file that all the jobs of a sweep share."""
        return FileLock(self.path / ".turn")

    def trace_of(self, *parts: object) -> Path:
        name = "-".join(map(str, parts))
        if len(name.encode()) > LONGEST_NAME:
            name = f"{name.encode()[: LONGEST_NAME - 20].decode(errors='ignore')}-{digest(name)}"
        return self.traces / f"{name}.json.gz"

    def save(self, record: Manifest | Evidence | Counters | Runs) -> None:
        write_atomically(
            self.extras.get(type(record), self.manifest), record.model_dump_json(by_alias=True, indent=1) + "\n"
        )

    def add(self, row: Row) -> None:
        write_atomically(
            self.records / f"{row.key}.json", row.model_dump_json(by_alias=True, exclude_defaults=True) + "\n"
        )

    def row_files(self) -> list[Path]:
        return list(self.records.glob("*/*/[!.]*.json"))

    def read_row(self, path: Path, manifest: Manifest) -> Row:
        """A copy of another record would be counted twice, and one from another folder has no declaration here."""
        row, bench = read_record(Row, path), manifest.bench
        if path != (own := self.records / f"{row.key}.json") and own.exists() and not own.samefile(path):
            raise Damaged(f"{path} is a copy of the row {row.key}")
        has_variant = row.variant in manifest.variants or (bench and row.variant in bench.attempts)
        if not (has_variant and row.workload in (bench.problems if bench else manifest.workloads)):
            raise Damaged(f"{path} holds the row {row.key}, which {self.manifest} does not plan")
        return row

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise UsageError(f"{self.path} is not a sweep folder: it has no {self.manifest.name}")
        if (found := read_record(_Versioned, self.manifest).format) > FORMAT:
            raise UsageError(f"{self.path} has format {found}, and this fuselab reads up to {FORMAT}; upgrade it")
        return read_record(Manifest, self.manifest)

    def extra(self, kind: type[R]) -> R:
        return read_record(kind, self.extras[kind]) if self.extras[kind].exists() else kind()

    def read(self) -> Sweep:
        """Rows come by workload, then by size, then in the order in which the variants were listed.

        A bench's rows are brief, since it may have thousands.
        """
        manifest = self.read_manifest()
        records = (self.read_row(path, manifest) for path in self.row_files())
        rows = [row.brief() if manifest.bench else row for row in records]
        workloads, variants = _positions(manifest.workloads), _positions(manifest.variants)
        rows.sort(key=lambda row: (workloads.get(row.workload, -1), row.shape.order, variants.get(row.variant, -1)))
        evidence, counters, runs = self.extra(Evidence), self.extra(Counters), self.extra(Runs)
        return Sweep(manifest=manifest, rows=rows, evidence=evidence, counters=counters, runs=runs)


def _positions(names: Mapping[str, Any]) -> dict[str, int]:
    return {name: position for position, name in enumerate(names)}
