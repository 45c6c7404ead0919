"""A sweep folder: the records, which are the truth. The CSV, MLflow and the report are views of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic

from fuselab.errors import UsageError
from fuselab.variants import Family, Precision
from fuselab.workloads import Shape

FORMAT = 1
Status = Literal["correct", "wrong", "build_failed", "crashed", "timeout", "out_of_memory", "skipped", "unjudged"]


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Machine(Record):
    device: str
    name: str
    capability: int | None
    free_bytes: int
    processor: str
    host_free_bytes: int
    cores: int
    threads: int
    versions: dict[str, str]  # a tool that is missing has no entry

    @property
    def back_end(self) -> str:
        return self.device.partition(":")[0]


class Declaration(Record):
    idea: str
    builds_on: str | None
    witness: Shape | None
    fault_source: str = ""  # the lines at fault, after a first line that says where they are


class Manifest(Record):
    format: int = FORMAT
    id: str
    started: pydantic.AwareDatetime
    overrides: list[str]
    config: dict[str, Any]
    machine: Machine
    workloads: dict[str, str]  # name: formula
    variants: dict[str, Declaration]
    planned_rows: int


class Loss(Record):
    """How far a tensor is from the truth t."""

    norm: float  # |error| / |t|, in L2 norms
    element: float  # the largest error_i / (|t_i| + rms(t))


class Check(Record):
    """One tensor, the output or a buffer, on one input."""

    trial: str
    tensor: str
    loss: Loss
    limit: Loss
    max_abs_error: float
    non_finite: int

    @property
    def passed(self) -> bool:
        return self.loss.norm <= self.limit.norm and self.loss.element <= self.limit.element  # false for NaN


class Autopsy(Record):
    """What a failure looks like, and whether a casual test would have seen it."""

    trial: str
    error_map: tuple[tuple[float, ...], ...]  # log10 of the output's error over its limit; the worst of each patch
    passes_allclose: bool  # against eager at 1e-4, with default parameters and a uniform input


class Verdict(Record):
    status: Status
    cause: str = ""  # one sentence, for every status but `correct`
    detail: str = ""  # the end of a compiler's or a worker's output
    checks: tuple[Check, ...] = ()
    autopsy: Autopsy | None = None
    notes: tuple[str, ...] = ()


class Timing(Record):
    samples_ms: tuple[float, ...]
    launch_ms: float | None = None  # the median time that the host spent in a call; None on a CPU
    clock_mhz: tuple[int, int] | None = None  # lowest and highest while this shape was timed
    throttled: tuple[str, ...] | None = None  # the driver's reasons; None where it gave no reading
    notes: tuple[str, ...] = ()


class KernelTime(Record):
    name: str
    start_ms: float  # from the call's first kernel; a kernel may start while the one before it still runs
    duration_ms: float
    role: Literal["gemm", "epilogue"]  # an epilogue inside a GEMM counts as GEMM
    blocks: int | None = None  # these three on a GPU only
    registers: int | None = None
    shared_bytes: int | None = None


class Footprint(Record):
    """What one profiled call did."""

    peak_bytes: int
    kernels: tuple[KernelTime, ...]


class Work(Record):
    """What a variant has to do at a shape, counted from its declaration."""

    unit: str  # the arithmetic that its GEMM runs in: a key of Ceilings.flops_per_s
    flops: int
    bytes: int  # with each operand read once by the GEMM, and no cache between kernels


class Row(Record):
    workload: str
    shape: Shape
    variant: str
    family: Family
    precision: Precision
    verdict: Verdict
    work: Work
    timing: Timing | None = None
    footprint: Footprint | None = None

    @property
    def key(self) -> str:
        return f"{self.workload}/{self.shape}/{self.variant}"


class Ceilings(Record):
    """The best that this device was seen to do, measured with the sweep's own stopwatch."""

    bytes_per_s: float
    flops_per_s: dict[str, float]
    launch_ms: float  # what one more tiny kernel adds to a call
    cache_bytes: int  # of the last level


class Resources(Record):
    """The compiler's account of one kernel."""

    registers: int
    static_shared_bytes: int
    spill_bytes: int


class Evidence(Record):
    ceilings: Ceilings | None = None
    resources: dict[str, Resources] = {}  # by kernel name
    notes: tuple[str, ...] = ()  # why a part is missing


class KernelCounters(Record):
    workload: str
    shape: Shape
    variant: str
    kernel: str
    values: dict[str, float]


class Counters(Record):
    kernels: tuple[KernelCounters, ...] = ()


class Runs(Record):
    """Where the rows were last logged."""

    address: str = ""  # of the web interface
    experiment: str = ""
    ids: dict[str, str] = {}  # by row key


class Sweep(Record):
    manifest: Manifest
    rows: list[Row]
    evidence: Evidence = Evidence()
    counters: Counters = Counters()
    runs: Runs = Runs()


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.part")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


class _Versioned(Record):
    format: int


R = TypeVar("R", bound=Record)


def _read(kind: type[R], path: Path) -> R:
    try:
        return kind.model_validate_json(path.read_bytes())
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path} is damaged: {' '.join([*map(str, first['loc']), first['msg']])}") from None


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.path / "sweep.json"
        self.records = self.path / "records"
        self.evidence = self.path / "evidence.json"
        self.counters = self.path / "counters.json"
        self.runs = self.path / "mlflow.json"
        self.traces = self.path / "traces"
        self.csv = self.path / "results.csv"
        self.figure = self.path / "figure.svg"
        self.report = self.path / "report.html"

    def require_unused(self) -> None:
        if self.path.exists() and not (self.path.is_dir() and not any(self.path.iterdir())):
            raise UsageError(f"out={self.path} exists and is not an empty folder; choose another")

    def trace_of(self, workload: str, shape: Shape) -> Path:
        return self.traces / f"{workload}-{shape}.json.gz"

    def save(self, record: Manifest | Evidence | Counters | Runs) -> None:
        path = {Manifest: self.manifest, Evidence: self.evidence, Counters: self.counters, Runs: self.runs}[
            type(record)
        ]
        write_atomically(path, record.model_dump_json(indent=1) + "\n")

    def add(self, row: Row) -> None:
        write_atomically(self.records / f"{row.key}.json", row.model_dump_json(exclude_defaults=True) + "\n")

    def read(self) -> Sweep:
        """Rows come by workload, then by size, then in the order in which the variants were listed."""
        if not self.manifest.is_file():
            raise UsageError(f"{self.path} is not a sweep folder: it has no {self.manifest.name}")
        if (found := _read(_Versioned, self.manifest).format) > FORMAT:
            raise UsageError(f"{self.path} has format {found}, and this fuselab reads up to {FORMAT}; upgrade it")
        manifest = _read(Manifest, self.manifest)
        rows = [_read(Row, path) for path in self.records.glob("*/*/*.json")]
        workloads, variants = _places(manifest.workloads), _places(manifest.variants)
        rows.sort(key=lambda r: (workloads.get(r.workload, -1), r.shape.flops, r.shape, variants.get(r.variant, -1)))
        evidence = _read(Evidence, self.evidence) if self.evidence.exists() else Evidence()
        counters = _read(Counters, self.counters) if self.counters.exists() else Counters()
        runs = _read(Runs, self.runs) if self.runs.exists() else Runs()
        return Sweep(manifest=manifest, rows=rows, evidence=evidence, counters=counters, runs=runs)


def _places(names: Mapping[str, Any]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}
