"""The findings that end the work on a variant: it was not run, or it did not get through."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from fuselab.verdicts import Precision, Status
from fuselab.verdicts.findings import Finding

LONGEST_ERROR = 300
Wanted = Literal["a file", "the network", "a variable", "a process"]  # what a sandbox can refuse


@dataclass(frozen=True)
class Ending(Finding):
    """Why the work on a variant stopped. It decides the status, whatever was found before."""

    status: ClassVar[Status]
    kind: ClassVar[str] = ""  # its word in the column `cause_kind`, if it says more than the status
    detail: str = field(default="", kw_only=True)  # the end of a compiler's or a worker's output

    @property
    def machine_fault(self) -> bool:
        """True if the machine failed, and not the variant."""
        return self.kind == "machine"


class Halt(Exception):
    """Raised to stop the work on a variant from anywhere within it."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending)
        self.ending = ending


class Refusal(Exception):
    """A contender raised where it may. The message is its exception's type and first line."""


class ProcessLost(Halt):
    """The process that ran a variant has ended badly, or has been ended."""


def first_line(error: BaseException) -> str:
    """An exception's type and the start of its message."""
    said = str(error).strip().partition("\n")[0][:LONGEST_ERROR].rstrip(".")
    return f"{type(error).__name__}: {said}" if said else type(error).__name__


# Decisions whose reason is stated where they are made, as an error's message is.


@dataclass(frozen=True)
class Skipped(Ending):
    """The variant cannot run here, or not at these sizes."""

    status = "skipped"
    reason: str


@dataclass(frozen=True)
class Invalid(Ending):
    """The candidate is no model that could be run."""

    status = "invalid"
    reason: str


@dataclass(frozen=True)
class Unjudged(Ending):
    """Something other than the variant keeps it from being judged."""

    status = "unjudged"
    reason: str


# The reference cannot tell right from wrong.


@dataclass(frozen=True)
class UselessReference(Ending):
    """No variant can be judged against this reference."""

    status = "unjudged"
    kind = "reference"


@dataclass(frozen=True)
class RandomReference(UselessReference):
    """Two calls on one input give different outputs."""

    has_eval_mode: bool  # in which it may not be random


@dataclass(frozen=True)
class ConstantReference(UselessReference):
    """Its output is the same on every input, as far as rounding lets that be seen."""


@dataclass(frozen=True)
class IllConditionedReference(UselessReference):
    """The limits are too wide on every input in the timed mode."""

    precision: Precision


@dataclass(frozen=True)
class NoTruth(Ending):
    """The reference could not be run in float64."""

    status = "unjudged"
    because: Ending

    @property
    def machine_fault(self) -> bool:
        return self.because.machine_fault


@dataclass(frozen=True)
class UnusableProblem(Ending):
    """A bench's problem could not be loaded. A resume tries it again, when a missing package may be there."""

    status = "unjudged"
    because: Ending

    @property
    def machine_fault(self) -> bool:
        return True


# The candidate changed what judges it.


@dataclass(frozen=True)
class Tampering(Ending):
    """The candidate changed code that the baseline, the clock or the comparison runs."""

    status = "invalid"
    kind = "tampering"
    replaced: str | None  # the function; None if it left a torch mode of its own active


# An exception.


@dataclass(frozen=True)
class Error(Ending):
    """The variant raised an exception."""

    error: str  # its type and its first line, or a compiler's first error


@dataclass(frozen=True)
class Crashed(Error):
    """A call raised."""

    status = "crashed"


@dataclass(frozen=True)
class DeviceError(Crashed):
    """A call raised an error of the GPU's."""


@dataclass(frozen=True)
class BadAddress(DeviceError):
    """A kernel used an illegal or a misaligned address."""

    kind = "out_of_bounds"


@dataclass(frozen=True)
class BuildFailed(Error):
    """A build raised."""

    status = "build_failed"


@dataclass(frozen=True)
class CompilerRefused(BuildFailed):
    """The compiler ran, and refused an extension. That does not depend on the problem's sizes."""


@dataclass(frozen=True)
class OutOfMemory(Error):
    """An allocation failed."""

    status = "out_of_memory"


@dataclass(frozen=True)
class MissingPackage(Error):
    """The candidate imports a package that is not installed."""

    status = "invalid"


@dataclass(frozen=True)
class SetUpFailed(Error):
    """The candidate raised before its first call."""

    status = "invalid"
    step: Literal["import", "construct", "move"]


@dataclass(frozen=True)
class MissingFile(Ending):
    """The candidate opens a file by a relative path, which is not found from its build folder."""

    status = "invalid"
    path: str


@dataclass(frozen=True)
class NeedsGpu(Ending):
    """The candidate is written for a GPU, so it is not to blame for failing without one."""

    status = "skipped"
    sign: Error | Literal["silent launch", "no target"]


# The candidate met the walls of its sandbox.


@dataclass(frozen=True)
class Confined(Ending):
    """The candidate failed for something that its sandbox refuses it."""

    status = "crashed"
    kind = "confinement"
    wanted: Wanted
    error: str


@dataclass(frozen=True)
class OverLimit(Ending):
    """The candidate and its compilers used more of something than they may."""

    status: ClassVar[Status] = "crashed"
    kind = "confinement"
    resource: Literal["memory", "disk", "processes"]
    limit: float  # in GiB, or a count


class OverMemoryLimit(OverLimit):
    """It was memory."""

    status = "out_of_memory"


@dataclass(frozen=True)
class Garbled(Ending):
    """The candidate's process sent something that fuselab's code in it would not."""

    status = "invalid"
    kind = "tampering"


# The process ended, or was ended.


@dataclass(frozen=True)
class Exited(Ending):
    """The worker exited."""

    status = "crashed"
    code: int


@dataclass(frozen=True)
class Signalled(Ending):
    """A signal ended the worker."""

    status = "crashed"
    signal: str


@dataclass(frozen=True)
class Killed(Ending):
    """The worker got SIGKILL while the variant ran."""

    status = "out_of_memory"


@dataclass(frozen=True)
class TimedOut(Ending):
    """The worker passed a time limit."""

    status = "timeout"
    activity: Literal["call", "build", "harness"]
    limit_s: float


# The machine failed.


@dataclass(frozen=True)
class MachineFailed(Ending):
    """The machine failed, so a resume tries the row again."""

    status = "unjudged"
    kind = "machine"
    what: str


@dataclass(frozen=True)
class MissingTool(Ending):
    """A build needs a program that this machine lacks."""

    status = "skipped"
    kind = "machine"
    tool: str


@dataclass(frozen=True)
class UnreadableFile(Ending):
    """The candidate's file could not be read."""

    status = "skipped"
    kind = "machine"
    error: str


@dataclass(frozen=True)
class ChangedFile(Ending):
    """The candidate's file changed after the bench was planned."""

    status = "skipped"

    @property
    def machine_fault(self) -> bool:
        return True
