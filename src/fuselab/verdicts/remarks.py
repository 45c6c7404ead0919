"""What can be found out about a timing, beside its samples."""

from dataclasses import dataclass

from fuselab.verdicts.endings import Ending


class Remark:
    """Something that a reader of a timing should know."""


@dataclass(frozen=True)
class FewSamples(Remark):
    """The variant is too slow for the usual number of samples."""

    count: int


@dataclass(frozen=True)
class WideInterval(Remark):
    """Sampling ended before the interval was tight."""

    spread: float  # as a share of the median


@dataclass(frozen=True)
class TimedAlone(Remark):
    """Timing all the variants together went wrong, so each was timed alone."""

    culprit: str  # the variant that was running; empty if none was
    ending: Ending | None  # None if the culprit gave a wrong result


@dataclass(frozen=True)
class NotSustained(Remark):
    """The timing under sustained load failed."""

    because: Ending


@dataclass(frozen=True)
class NotTraced(Remark):
    """The profiled run failed."""

    because: Ending


class Doubt(Remark):
    """A remark that casts doubt on the speed-up."""


@dataclass(frozen=True)
class SlowedBaseline(Doubt):
    """Eager was slower beside the candidate than in a clean process, whose time is therefore the baseline."""

    factor: float


@dataclass(frozen=True)
class UncheckedBaseline(Doubt):
    """Eager could not be timed in a clean process."""

    because: Ending | None  # None if it gave a wrong result there


@dataclass(frozen=True)
class UnderFloor(Doubt):
    """The time is less than the device needs for the reference's work."""

    median_ms: float
    floor_ms: float


class Disturbance:
    """Why a timing is not to be trusted at all."""


@dataclass(frozen=True)
class OtherGpuUsers(Disturbance):
    """The driver names other processes that ran kernels."""

    count: int


@dataclass(frozen=True)
class BusyGpu(Disturbance):
    """The GPU stayed busy after our kernels had ended."""

    percent: int


@dataclass(frozen=True)
class BusyCpu(Disturbance):
    """Other programs kept the CPU busy, and most calls waited for a core."""

    only_the_baseline: bool


@dataclass(frozen=True)
class DriftedBaseline(Disturbance):
    """Eager has become much slower since it was first timed, also in a clean process."""

    now_ms: float
    earlier_ms: float
