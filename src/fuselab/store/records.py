"""What a sweep records. The records are the truth: the CSV, MLflow and the report are views of them."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from fuselab.measure.readings import Ceilings, Sustained
from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.terms import Command, Family
from fuselab.spec.workloads import Outline
from fuselab.store import format_1
from fuselab.verdicts import Precision, Verdict

FORMAT = 1


def _shape_from(value: Any) -> Any:
    return Shape.of_gemm(*_GEMM.validate_python(value)) if isinstance(value, list | tuple) else value


_GEMM = pydantic.TypeAdapter(Gemm)
# A shape that was set as a GEMM's sizes is stored as the list of those three.
StoredShape = Annotated[
    Shape,
    pydantic.BeforeValidator(_shape_from),
    pydantic.WrapSerializer(lambda shape, as_fields: shape.gemm if shape.chosen is None else as_fields(shape)),
]


def _stored_name(name: str) -> str:
    return format_1.STORED_NAMES.get(name, name)


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, ser_json_inf_nan="strings", alias_generator=_stored_name, populate_by_name=True
    )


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
    idea: str  # of a built-in variant
    path: str = ""  # of a candidate's file
    builds_on: str | None
    witness: Gemm | None
    fault_source: str = ""  # the lines at fault, after a first line that says where they are


class ProblemNumber(NamedTuple):
    level: int
    number: int


class Attempt(Record):
    run: str
    workload: str
    sample: int


class Bench(Record):
    folder: str  # of the problems
    runs: dict[str, str]  # name: folder
    problems: dict[str, ProblemNumber]  # by workload: those that are attempted
    attempts: dict[str, Attempt]  # by variant
    whole_levels: dict[int, int] = {}  # with problems=all, how many problems each level has
    left_out: tuple[str, ...] = ()  # a sentence for each file that has no row
    deleted: tuple[str, ...] = ()  # the attempts that had rows, until their files were deleted

    @property
    def without_a_row(self) -> list[str]:
        """A sentence for each file that is not in the scores."""
        paths = ("/".join(name.rsplit(".", 1)) for name in self.deleted)
        return [*self.left_out, *(f"{path}: its file was deleted, so its row was set aside." for path in paths)]


class Manifest(Record):
    format: int = FORMAT
    id: str
    command: Command
    started: pydantic.AwareDatetime
    overrides: list[str]
    config: dict[str, Any]
    machine: Machine
    workloads: dict[str, str]  # name: formula, which only a built-in one has
    workload_paths: dict[str, str] = {}  # name: file, of the users' own
    variants: dict[str, Declaration]
    planned_rows: int
    files: tuple[str, ...] = ()  # of `fuselab check`: the reference, then the candidates
    models: tuple[str, ...] = ()  # the files of `fuselab sweep MODEL.py...`
    bench: Bench | None = None
    sources: dict[str, str] = {}  # the SHA-256 of each kernel source and each of those files
    git: dict[str, str] = {}  # the commit of fuselab's checkout and of the working folder, with -dirty if edited


class Timing(Record):
    samples_ms: tuple[float, ...] = pydantic.Field(min_length=1)
    calls_a_sample: int = 1  # a sample is a trimmed mean of this many, each flushed and timed apart
    baseline_ms: tuple[float, ...] = ()  # the samples of the eager that was interleaved with it, round by round
    launch_ms: float | None = None  # the median time that the host spent in a call; None on a CPU
    clock_mhz: tuple[int, int] | None = None  # lowest and highest while this shape was timed
    throttled: tuple[str, ...] | None = None  # the driver's reasons; None where it gave no reading
    sustained: Sustained | None = None  # of baselines and tuned variants, at `sustained_shapes`
    three_fp16_gemms: Sustained | None = None  # cuBLAS's, at this shape, beside a tuned variant on a GPU
    disturbed: str = ""  # why these times are not to be trusted, if that is so
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # the notes that cast doubt on its speed-up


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
    """What a variant has to do at a shape, counted from its declaration. Empty in a check."""

    unit: str = ""  # the arithmetic that its GEMM runs in: a key of Ceilings.flops_per_s
    flops: int = 0
    bytes: int = 0  # with each operand read once by the GEMM, and no cache between kernels


class Row(Record):
    workload: str
    shape: StoredShape
    variant: str
    family: Family
    precision: Precision
    device: str = ""  # where that is not the manifest's
    verdict: Verdict
    work: Work = Work()
    timing: Timing | None = None
    footprint: Footprint | None = None
    own_kernel: bool | None = None  # whether a correct candidate ran anything but PyTorch's operators

    @property
    def key(self) -> str:
        return f"{self.workload}/{self.shape}/{self.variant}"

    def brief(self) -> "Row":
        """Without the evidence that neither the table nor a bench's report shows."""
        checks = tuple(filter(None, [self.verdict.shown_check]))
        verdict = replace(self.verdict, checks=checks, diagnosis=None)
        footprint = self.footprint and self.footprint.model_copy(update={"kernels": ()})
        return self.model_copy(update={"verdict": verdict, "footprint": footprint})


class Resources(Record):
    """What ptxas reports for one kernel."""

    registers: int
    static_shared_bytes: int
    spill_bytes: int


class Evidence(Record):
    ceilings: Ceilings | None = None
    resources: dict[str, Resources] = {}  # by kernel name
    outlines: dict[str, Outline] = {}  # of users' models, by workload: the one at its largest shape
    notes: tuple[str, ...] = ()  # why a part is missing


class KernelCounters(Record):
    workload: str
    shape: StoredShape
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
