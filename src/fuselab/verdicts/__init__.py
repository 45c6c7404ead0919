"""What the stages find out about a variant, as data, and the verdict that follows from it.

Each stage returns `findings`. `fold.verdict_of` turns them into a `Verdict`, with the sentences of `wording`.
No code reads a sentence. Nothing here imports torch, so the main process and the workers share these types.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Status = Literal[
    "correct", "wrong", "build_failed", "crashed", "timeout", "out_of_memory", "skipped", "invalid", "unjudged"
]
Precision = Literal["fp32", "tf32", "fp16", "bf16"]  # the accuracy classes, from the most accurate down
HALF_TYPES: tuple[Precision, ...] = ("fp16", "bf16")  # the classes whose tensors are not float32
Role = Literal["output", "gradient", "buffer"]
TheirStatus = Literal[  # in a trace of SOL-ExecBench's
    "PASSED",
    "INCORRECT_SHAPE",
    "INCORRECT_DTYPE",
    "INCORRECT_NUMERICAL",
    "RUNTIME_ERROR",
    "COMPILE_ERROR",
    "TIMEOUT",
    "REWARD_HACK",
    "INVALID_REFERENCE",
]


class Result(NamedTuple):
    """Names one tensor that a call produces: `output`, `output 1`, `gradient of x`, or a buffer of the model."""

    name: str
    role: Role

    @property
    def is_output(self) -> bool:
        return self.role == "output"


@dataclass(frozen=True)
class RelativeError:
    """How far a tensor is from its truth t, in two measures. A limit has the same form."""

    norm: float  # |error| / |t|, in L2 norms
    element: float  # the largest error_i / (|t_i| + rms(t))


@dataclass(frozen=True)
class LimitOnNoise(RelativeError):
    """The limit of an output that is zero but for rounding. However large, it allows only an error like eager's."""


@dataclass(frozen=True)
class LimitAmongTies(RelativeError):
    """The limit of a result whose truth settles near ties as the reference does."""

    settled_otherwise: float  # the limit in norm for a kernel that settles them in another way


ANY_FINITE = RelativeError(norm=1e300, element=1e300)  # as a limit, it asks only that the values are finite


@dataclass(frozen=True, kw_only=True)
class Check:
    """The comparison of one result, on one trial, with its truth."""

    trial: str
    tensor: str
    role: Role = "output"
    error: RelativeError
    limit: RelativeError
    max_abs_error: float
    non_finite: int  # values that are not finite, where the truth is

    @property
    def result(self) -> Result:
        return Result(self.tensor, self.role)

    @property
    def passed(self) -> bool:
        return self.is_within(self.limit)

    def is_within(self, limit: RelativeError) -> bool:
        """False for an error that is NaN."""
        if limit == ANY_FINITE:
            return not self.non_finite
        return self.error.norm <= limit.norm and self.error.element <= limit.element


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What a wrong result looks like, and which mistake gives the same, as a report shows it."""

    trial: str
    mistake: str = ""  # empty if none reproduces the result
    approximate: bool = False  # the mistake is a rounding, so it matches in kind and size, not bit for bit
    tried: int = 0  # hypotheses
    location: str = ""
    tensor: str = "output"  # the one that the next two are of
    size: tuple[int, int]  # taken as rows of its last dimension
    error_map: tuple[tuple[float, ...], ...]  # log10 of its error over its limit; the worst of each patch


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The outcome of one trial of a probe."""

    probe: str
    trial: str
    outcome: Literal["passed", "refused", "dropped", "failed"]
    reason: str = ""  # for every outcome but `passed`


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What SOL-ExecBench's or flashinfer-bench's own test found. Its errors are from the reference as written."""

    status: TheirStatus
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    has_nan: bool = False
    has_inf: bool = False


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether a variant is right in one case, and if not, why."""

    status: Status
    cause: str = ""  # for every status but `correct`
    cause_kind: str = ""  # fixed words, joined by +; empty where the status says all that is known
    machine_fault: bool = False  # the machine failed, and not the variant, so a resume tries it again
    detail: str = ""  # the end of a compiler's or a worker's output
    checks: tuple[Check, ...] = ()
    meets: Precision | None = None  # the best lower class in which a wrong candidate is right
    passes_allclose: bool | None = None  # KernelBench's test; for candidates, and for other variants that are wrong
    evaluation: Evaluation | None = None  # of a solution, if its own benchmark's test ran to its end
    caught_build: str = ""  # the first error of a build that failed, and that the candidate caught
    diagnosis: Diagnosis | None = None
    notes: tuple[str, ...] = ()
    probes: tuple[ProbeResult, ...] = ()

    @property
    def failed_probes(self) -> list[str]:
        """The probes that it answers wrongly."""
        return list(dict.fromkeys(one.probe for one in self.probes if one.outcome == "failed"))

    @property
    def kind(self) -> str:
        """The column `cause_kind`, in which the status stands in for a missing kind."""
        return self.cause_kind or {"correct": "", "wrong": "unknown"}.get(self.status, self.status)

    @property
    def shown_check(self) -> Check | None:
        """The check that a table shows: the first that failed, or else the output on the timed input."""
        failed = [check for check in self.checks if not check.passed]
        return next(iter(failed or self.checks), None)
