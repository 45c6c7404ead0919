"""What a sweep records. The records are the truth: the CSV, MLflow and the report are views of them."""

from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.terms import Family, Precision
from fuselab.spec.workloads import Outline

FORMAT = 1
Status = Literal[
    "correct", "wrong", "build_failed", "crashed", "timeout", "out_of_memory", "skipped", "invalid", "unjudged"
]


def _shape_from(value: Any) -> Any:
    return Shape.of_gemm(*_GEMM.validate_python(value)) if isinstance(value, list | tuple) else value


_GEMM = pydantic.TypeAdapter(Gemm)
# A shape that was set as a GEMM's sizes is stored as the list of those three.
StoredShape = Annotated[
    Shape,
    pydantic.BeforeValidator(_shape_from),
    pydantic.WrapSerializer(lambda shape, as_fields: shape.gemm if shape.chosen is None else as_fields(shape)),
]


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
    started: pydantic.AwareDatetime
    overrides: list[str]
    config: dict[str, Any]
    machine: Machine
    workloads: dict[str, str]  # name: formula
    variants: dict[str, Declaration]
    planned_rows: int
    files: tuple[str, ...] = ()  # of `fuselab check`: the reference, then the candidates
    models: tuple[str, ...] = ()  # the files of `fuselab sweep MODEL.py...`
    bench: Bench | None = None
    sources: dict[str, str] = {}  # the SHA-256 of each kernel source and each of those files
    git: dict[str, str] = {}  # the commit of fuselab's checkout and of the working folder, with -dirty if edited

    @property
    def command(self) -> str:
        return "bench" if self.bench else "check" if self.files else "sweep"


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


class Diagnosis(Record):
    """What a wrong result looks like, and which mistake gives the same."""

    trial: str
    mistake: str = ""  # the hypothesis that reproduces it; empty if none does
    approximate: bool = False  # the mistake is a rounding, so it matches in kind and size, not bit for bit
    tried: int = 0  # hypotheses
    location: str = ""
    size: tuple[int, int]  # of the output, taken as rows of its last dimension
    error_map: tuple[tuple[float, ...], ...]  # log10 of the output's error over its limit; the worst of each patch


class Verdict(Record):
    status: Status
    cause: str = ""  # one sentence, for every status but `correct`
    cause_kind: str = ""  # fixed words, joined by +; empty where the status says all that is known
    machine_fault: bool = False  # the machine failed, and not the variant, so a resume tries it again
    detail: str = ""  # the end of a compiler's or a worker's output
    checks: tuple[Check, ...] = ()
    meets: Precision | None = None  # the best lower class in which a wrong candidate is right
    passes_allclose: bool | None = None  # KernelBench's test; for candidates, and for other variants that are wrong
    caught_build: str = ""  # the first error of a build that failed, and that the candidate caught
    autopsy: Diagnosis | None = None  # format 1 fixes this field's name
    notes: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """The column `cause_kind`."""
        return self.cause_kind or {"correct": "", "wrong": "unknown"}.get(self.status, self.status)

    @property
    def shown_check(self) -> Check | None:
        """The first that failed, or else the output on the timed input."""
        return next((check for check in self.checks if not check.passed), next(iter(self.checks), None))


class Sustained(Record):
    """Calls made alone and back to back, once they have kept the device busy for a second."""

    median_ms: float
    calls: int
    clock_mhz: int | None = None  # these two on a GPU only
    power_w: int | None = None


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

    @pydantic.model_validator(mode="before")
    @classmethod
    def _own_kernel_from_footprint(cls, fields: Any) -> Any:
        """Folders of the releases up to 9b4e10f keep it there."""
        footprint = fields.get("footprint") if isinstance(fields, dict) else None
        if isinstance(footprint, dict) and "own_kernel" in footprint:
            return {"own_kernel": footprint["own_kernel"]} | fields
        return fields

    @property
    def key(self) -> str:
        return f"{self.workload}/{self.shape}/{self.variant}"

    def brief(self) -> "Row":
        """Without the evidence that neither the table nor a bench's report shows."""
        checks = tuple(filter(None, [self.verdict.shown_check]))
        verdict = self.verdict.model_copy(update={"checks": checks, "autopsy": None})
        footprint = self.footprint and self.footprint.model_copy(update={"kernels": ()})
        return self.model_copy(update={"verdict": verdict, "footprint": footprint})


class Ceilings(Record):
    """The best that this device was seen to do, measured with the sweep's own stopwatch."""

    bytes_per_s: float
    flops_per_s: dict[str, float]
    launch_ms: float  # what one more tiny kernel adds to a call
    cache_bytes: int  # of the last level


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
