"""What a sweep records. The records are the truth: the CSV, MLflow and the report are views of them."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from fuselab.measure.readings import Ceilings, Sustained
from fuselab.measure.statistics import Estimate, estimate
from fuselab.spec.cases import row_key
from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.terms import Benchmark, Command, Family
from fuselab.spec.workloads import Outline
from fuselab.store import format_1
from fuselab.verdicts import Precision, Verdict

FORMAT = 1
KernelRole = Literal["gemm", "epilogue"]  # an epilogue inside a GEMM counts as GEMM

_GEMM = pydantic.TypeAdapter(Gemm)


def _read_shape(stored: Any) -> Any:
    is_three_sizes = isinstance(stored, list | tuple)
    return Shape.of_gemm(*_GEMM.validate_python(stored)) if is_three_sizes else stored


def _written_shape(shape: Shape, as_fields: pydantic.SerializerFunctionWrapHandler) -> Any:
    return shape.gemm if shape.chosen is None else as_fields(shape)


# A shape that was set as a GEMM's sizes is stored as the list of those three.
StoredShape = Annotated[Shape, pydantic.BeforeValidator(_read_shape), pydantic.WrapSerializer(_written_shape)]


def _stored_name(name: str) -> str:
    return format_1.STORED_NAMES.get(name, name)


class Record(pydantic.BaseModel):
    """An immutable value that is stored as JSON. An infinite number is stored as a string."""

    model_config = pydantic.ConfigDict(
        frozen=True, ser_json_inf_nan="strings", alias_generator=_stored_name, populate_by_name=True
    )


class Machine(Record):
    """The device that a sweep ran on, its host, and the versions of the tools there."""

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

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None


class Declaration(Record):
    """What a report needs to know of a variant, whichever version of fuselab builds that report."""

    idea: str  # of a built-in variant
    path: str = ""  # of a candidate's file
    builds_on: str | None
    witness: Gemm | None
    fault_source: str = ""  # the lines at fault, after a first line that says where they are


class ProblemNumber(NamedTuple):
    """The place of a problem in its benchmark."""

    level: int
    number: int


class Attempt(Record):
    """One run's sample for one problem."""

    run: str
    workload: str
    sample: int
    file: str = ""  # these two of a solution: its path within the run, and its own name
    solution: str = ""


class WrittenProblem(Record):
    """What a trace file repeats of a definition."""

    definition: str  # its own name
    workloads: dict[int, str]  # the JSON of each one that is measured, by its number


class AttemptPlace(NamedTuple):
    """The run and the numbers that an attempt goes by."""

    run: str
    level: int
    problem: int
    sample: int


class Bench(Record):
    """The problems, runs and attempts of a bench."""

    benchmark: Benchmark = "KernelBench"
    folder: str  # of the problems
    runs: dict[str, str]  # name: folder
    problems: dict[str, ProblemNumber]  # by workload: those that are attempted
    attempts: dict[str, Attempt]  # by variant
    whole_levels: dict[int, int] = {}  # with problems=all, how many problems each level has
    left_out: tuple[str, ...] = ()  # `RUN/FILE: why`, for each file that has no row
    deleted: tuple[str, ...] = ()  # the attempts that had rows, until their files were deleted
    written: dict[str, WrittenProblem] = {}  # by workload, where the problems are definitions

    def place_of(self, variant: str) -> AttemptPlace:
        """Looks up the attempt that is the variant of that name."""
        attempt = self.attempts[variant]
        level, number = self.problems[attempt.workload]
        return AttemptPlace(attempt.run, level=level, problem=number, sample=attempt.sample)


def run_and_stem(variant: str) -> tuple[str, str]:
    """Splits the name of an attempt's variant into its run's name and its file's stem."""
    run, _, stem = variant.rpartition(".")
    return run, stem


class Manifest(Record):
    """What a folder's sweep is to measure, and under which conditions."""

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
    gaps: tuple[str, ...] = ()  # a sentence for each way in which candidates were not confined

    @property
    def its_bench(self) -> Bench:
        """`bench`, for code that has made sure of the command."""
        assert self.bench is not None
        return self.bench


class Timing(Record):
    """The samples of one row's timing, and the conditions that they were taken under."""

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
    """One kernel in the profiler's trace of a call. On a CPU it is an operator."""

    name: str
    start_ms: float  # from the call's first kernel; a kernel may start while the one before it still runs
    duration_ms: float
    role: KernelRole
    is_backward: bool = False  # it ran in the backward pass of a training step
    blocks: int | None = None  # these three on a GPU only
    registers: int | None = None
    shared_bytes: int | None = None


class Footprint(Record):
    """What one profiled call did."""

    peak_bytes: int
    saved_bytes: int | None = None  # of a training step: what the forward pass leaves allocated, outputs included
    kernels: tuple[KernelTime, ...]


class Work(Record):
    """What a variant has to do at a shape, counted from its declaration. Empty in a check."""

    unit: str = ""  # the arithmetic that its GEMM runs in: a key of Ceilings.flops_per_s
    flops: int = 0
    bytes: int = 0  # with each operand read once by the GEMM, and no cache between kernels


class Row(Record):
    """One variant in one case: its verdict, and what was measured of it."""

    workload: str
    shape: StoredShape
    variant: str
    family: Family
    precision: Precision
    device: str = ""  # where that is not the manifest's
    backward: bool = False  # a call is a training step
    verdict: Verdict
    work: Work = Work()
    timing: Timing | None = None
    footprint: Footprint | None = None
    own_kernel: bool | None = None  # whether a correct candidate ran anything but PyTorch's operators
    own_kernel_share: float | None = None  # of its time, in those

    @property
    def key(self) -> str:
        return row_key(self.workload, self.shape, self.variant)

    @property
    def latency(self) -> Estimate:
        """The median time in ms, with its interval, of a row that has a timing."""
        assert self.timing is not None
        return estimate(self.timing.samples_ms)

    def brief(self) -> "Row":
        """Drops the evidence that neither the table nor a bench's report shows."""
        shown = self.verdict.shown_check
        failed = tuple(probe for probe in self.verdict.probes if probe.outcome == "failed")
        verdict = replace(self.verdict, checks=(shown,) if shown else (), diagnosis=None, probes=failed)
        footprint = self.footprint.model_copy(update={"kernels": ()}) if self.footprint else None
        return self.model_copy(update={"verdict": verdict, "footprint": footprint})


class Resources(Record):
    """What ptxas reports for one kernel."""

    registers: int
    static_shared_bytes: int
    spill_bytes: int


class Evidence(Record):
    """What was measured or found once for all the rows."""

    ceilings: Ceilings | None = None
    resources: dict[str, Resources] = {}  # by kernel name
    outlines: dict[str, Outline] = {}  # of users' models, by workload: the one at its largest shape
    notes: tuple[str, ...] = ()  # why a part is missing


class KernelCounters(Record):
    """What Nsight Compute counted in one kernel of a row."""

    workload: str
    shape: StoredShape
    variant: str
    kernel: str
    values: dict[str, float]


class Counters(Record):
    """All that `fuselab profile` has collected."""

    kernels: tuple[KernelCounters, ...] = ()


class MlflowRuns(Record):
    """The MLflow runs that the rows were last logged as."""

    address: str = ""  # of the web interface
    experiment: str = ""
    ids: dict[str, str] = {}  # by row key


class Sweep(Record):
    """All the records of one folder."""

    manifest: Manifest
    rows: list[Row]
    evidence: Evidence = Evidence()
    counters: Counters = Counters()
    mlflow_runs: MlflowRuns = MlflowRuns()
