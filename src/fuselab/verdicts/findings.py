"""What a stage can find out about a variant that it ran. `endings` has the findings that stop the work on one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from fuselab.verdicts import Check, Evaluation, Precision, Result
from fuselab.verdicts.symptoms import Symptom, Violation

if TYPE_CHECKING:
    from fuselab.verdicts.endings import Ending


class Finding:
    """One fact about a variant in one case."""


# The trials.


@dataclass(frozen=True)
class Compared(Finding):
    """The variant's results on one trial were compared with the truth."""

    checks: tuple[Check, ...]


@dataclass(frozen=True)
class FailedTrial(Finding):
    """Its results on one trial are wrong."""

    trial: str
    symptom: Symptom


@dataclass(frozen=True)
class MeetsLowerClass(Finding):
    """It is wrong in its own accuracy class, and right in this one."""

    precision: Precision


# Faults that one comparison does not show.


class Fault(Finding):
    """A fault that an experiment of its own has shown. `kind` is its word in the column `cause_kind`."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class StaleResult(Fault):
    """It returns an earlier output, given an input that is as `given` says."""

    kind = "stale"
    given: Literal["new", "the same", "nudged", "changed in part"]


@dataclass(frozen=True)
class UnfinishedWork(Fault):
    """Its output is still being written when the call returns."""

    kind = "race"
    on: Literal["stream", "thread"]


@dataclass(frozen=True)
class EarlyRead(Fault):
    """It reads its input on another stream, before the current one has written it."""

    kind = "race"


@dataclass(frozen=True, kw_only=True)
class StrayWrite(Fault):
    """It writes past the end of a tensor that it allocated."""

    kind = "out_of_bounds"
    shape: tuple[int, ...]
    bytes: int
    perhaps_further: bool  # the write reaches the end of the guard zone


@dataclass(frozen=True)
class Drift(Fault):
    """It is right at first, and wrong on a later call of one instance."""

    kind = "drift"
    call: int
    symptom: Symptom


@dataclass(frozen=True)
class DriftAfterTiming(Drift):
    """It is wrong on the call that follows its timing."""


@dataclass(frozen=True)
class BrokenTimedCall(Fault):
    """An output of a timed call breaks a rule other than accuracy."""

    violation: Violation

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.violation.kind


@dataclass(frozen=True)
class SkippedWork(Fault):
    """An output of its fastest timed call is wrong."""

    kind = "drift"
    result: Result


@dataclass(frozen=True)
class CorruptsBaseline(Fault):
    """The eager that is timed beside it becomes wrong."""

    kind = "tampering"


@dataclass(frozen=True, kw_only=True)
class OneSidedError(Fault):
    """A result is within its limits, but nearly all its errors are on one side."""

    kind = "bias"
    result: Result
    share: float  # of the inexact values
    too_small: bool  # in size; otherwise too large
    cut_off: bool  # the values are the truth without its last bits


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class IgnoresStrides(Fault):
    """It is wrong on inputs with these layouts, and right on contiguous copies of them."""

    kind = "layout"
    failed: FailedTrial
    layouts: tuple[Layout, ...]


@dataclass(frozen=True)
class BadAccess(Finding):
    """compute-sanitizer's first report on it."""

    report: str
    place: str | None  # a line of the candidate's own code, if the report leads to one
    excerpt: str


# The search for a cause.


class Mistake(NamedTuple):
    """A change to the reference that helps to reproduce a wrong result."""

    kind: str
    text: str  # a clause, in the words of the rule that made it
    confusable: tuple[str, ...] = ()  # tensors whose wrong pairing with a candidate's would have this effect too
    is_symptom: bool = False  # it says which values are wrong, and not which mistake makes them so


class Location(NamedTuple):
    """Where in a result the error lies."""

    text: str  # a predicate, as in "lies in row 3"
    confined: bool  # to a part, outside which the values are right
    size: tuple[int, int]
    error_map: tuple[tuple[float, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Searched(Finding):
    """What the search made of the first result that is inaccurate."""

    check: Check  # which that result failed
    location: Location
    mistakes: tuple[Mistake, ...] = ()
    rivals: tuple[Mistake, ...] = ()  # others that fit as well
    unexplained: Check | None = None  # the first failed check that the mistakes do not account for
    approximate: bool = False
    probable: bool = False  # the evidence is of a kind that another mistake could give too
    tried: int = 0
    cut_short: bool = False  # the budget was spent before every result was explained or given up
    smaller_size: str = ""  # at which the mistakes were found, if none was at the case's own

    @property
    def needs_a_place(self) -> bool:
        """True if it is an output that is wrong, and the mistakes do not account for every result."""
        is_explained = bool(self.mistakes) and not (self.unexplained or any(one.is_symptom for one in self.mistakes))
        return self.check.role == "output" and not is_explained


class SourceLine(NamedTuple):
    """A line of a contender's Python."""

    file: str
    number: int
    text: str


@dataclass(frozen=True, kw_only=True)
class Divergence(Finding):
    """The first value of a contender's that matches no step of the reference."""

    line: SourceLine | None  # that computes it
    operator: str  # empty for a kernel of its own
    after: str | None  # the last step of the reference on the way to it that the contender has right


# The pairing of a candidate's tensors with the reference's.


@dataclass(frozen=True)
class Renamed(Finding):
    """fuselab paired these tensors by something other than equal names."""

    own_names: Mapping[str, str]  # by the reference's


@dataclass(frozen=True)
class LacksTensors(Finding):
    """The result depends on these parameters of the reference, and no tensor of the candidate could stand for them."""

    names: tuple[str, ...]


class PairingUntried(Finding):
    """It is very slow, so the calls that could put its pairing in doubt wait until the search has had its say."""


class PairingDoubt(Finding):
    """A wrong result may come from how the candidate was given its weights, and not from its code."""


@dataclass(frozen=True)
class GuessedPairs(PairingDoubt):
    """These pairs, written as for `mapping=`, follow only from the order of the tensors."""

    entries: tuple[str, ...]


@dataclass(frozen=True)
class UnpairedTensors(PairingDoubt):
    """These tensors of the reference have no partner, and may be held in some other form."""

    names: tuple[str, ...]


class OwnRandomValues(PairingDoubt):
    """Its output depends on random values that it draws itself."""


class ChangesGivenWeights(PairingDoubt):
    """It is right with the weights that it draws, and wrong when it is given the very same."""


# Facts that go into a column of their own.


@dataclass(frozen=True)
class KernelBenchTest(Finding):
    """The verdict of KernelBench's own test."""

    passes: bool


@dataclass(frozen=True)
class SolTest(Finding):
    """The verdict of SOL-ExecBench's or flashinfer-bench's own test."""

    evaluation: Evaluation


@dataclass(frozen=True)
class CaughtBuild(Finding):
    """A build failed, and the candidate caught the error."""

    error: str


# Notes, which change no verdict.


class Note(Finding):
    """Something that a reader of the row should know."""


@dataclass(frozen=True)
class IllConditionedTrial(Note):
    """A trial was dropped, since its limits could pass a wrong kernel."""

    trial: str
    precision: Precision


@dataclass(frozen=True)
class TrialWithoutTruth(Note):
    """A trial was dropped, since the reference failed on it."""

    trial: str
    because: "Ending"


class OwnBackward(Note):
    """It has a backward pass of its own, so its gradients were judged."""


@dataclass(frozen=True)
class GradientsNotJudged(Note):
    """It may have a backward pass of its own, which could not be judged."""

    because: "Ending"


@dataclass(frozen=True)
class VerySlow(Note):
    """Its call on each trial took over a second, so it is called as few times as will do."""

    call_s: float  # the quickest


@dataclass(frozen=True)
class TheirTestLeftOut(Note):
    """It is wrong, and so slow that its own benchmark's test is not worth another call."""

    call_s: float


class DropoutOff(Note):
    """The reference has dropout, which was switched off."""


@dataclass(frozen=True)
class PairedByOrder(Note):
    """These pairs, written as for `mapping=`, follow only from the order of the tensors."""

    entries: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class FusedSteps(Note):
    """Which steps of a user's model run in the variant's own kernels, and which are Inductor's."""

    inside: tuple[str, ...]
    gathered: tuple[str, ...]
    left: tuple[str, ...]


@dataclass(frozen=True)
class SearchFailed(Note):
    """The search for a cause did not get through."""

    because: "Ending"


@dataclass(frozen=True)
class SanitizerSilent(Note):
    """compute-sanitizer ran to its end, and reported no place."""

    said: str


class SanitizerTimedOut(Note):
    """compute-sanitizer took too long."""


@dataclass(frozen=True)
class SanitizerFailed(Note):
    """The process that ran compute-sanitizer failed."""

    because: "Ending"


Sanitized = BadAccess | SanitizerSilent | SanitizerTimedOut | None  # None where the tool is not installed
TheirTest = KernelBenchTest | SolTest
