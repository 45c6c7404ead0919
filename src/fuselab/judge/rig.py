"""What the judge needs of a contender: rigs, each of which calls one instance on request and hands over the results.

A rig is never given a truth, so it can run in a process that is not trusted with one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from fuselab.judge.policy import Trial
from fuselab.verdicts import Precision, Result
from fuselab.verdicts.findings import StrayWrite
from fuselab.verdicts.symptoms import Violation

if TYPE_CHECKING:
    from fuselab.judge.passes import Results
    from fuselab.judge.subject import Subject

SLOW_S = 0.1
VERY_SLOW_S = 1.0  # a contender whose calls take longer is called as few times as will do


@dataclass(frozen=True)
class Order:
    """The trial to call an instance on, and the form that the results must have."""

    trial: Trial
    shapes: Mapping[Result, tuple[int, ...]]
    may_change_inputs: bool = False


@dataclass(frozen=True, kw_only=True)
class Returned:
    """What one call left."""

    results: "Results" = field(default_factory=dict)  # its outputs, gradients and buffers, each of the ordered shape
    incomparable: Violation | None = None  # why there are none
    changed: Violation | None = None  # an input or a parameter that the call should have left alone
    missing: tuple[Result, ...] = ()  # the gradients that it did not give, for which zeros stand
    stray: StrayWrite | None = None  # into a guard zone

    @property
    def outputs(self) -> "Results":
        return {result: tensor for result, tensor in self.results.items() if result.is_output}


class Rig(ABC):
    """One instance of a contender. It can be called on any trial that has the weights and sizes of its own."""

    on_gpu: bool

    @property
    @abstractmethod
    def calls(self) -> int:
        """How often the instance has been called."""

    @property
    @abstractmethod
    def fastest_s(self) -> float:
        """The time of its fastest call, less any spent in a compiler, or 0 before the first."""

    @property
    def slow(self) -> bool:
        """True if every call so far took over 0.1 s. The experiments that repeat calls then make fewer."""
        return self.fastest_s > SLOW_S

    @abstractmethod
    def call(self, order: Order, *, poison: bool = False) -> Returned:
        """Resets the inputs and the buffers, and makes a call. With `poison`, memory that it does not write shows."""

    @abstractmethod
    def call_again(self, order: Order) -> Returned:
        """As `call`, for an instance that has built whatever it builds, and is now called as it would be timed."""

    def calls_again(self, orders: Sequence[Order]) -> Iterator[Returned]:
        """Yields a `call_again` for each order. It may make a few of the calls before their results are asked for."""
        return map(self.call_again, orders)

    @abstractmethod
    def call_late(self, order: Order) -> Returned:
        """Makes a call whose inputs arrive late on the current stream, and reads its results as soon as it returns."""

    @abstractmethod
    def wrote_later(self, wait_s: float) -> bool:
        """Waits that long, and returns True if the outputs of `call_late` have changed since they were read."""

    @abstractmethod
    def call_for_last_rows(self, order: Order) -> Returned:
        """Makes a call, and gives only as many of each result's last rows as are ordered."""

    @abstractmethod
    def returns_spoilt_output(self) -> bool:
        """True if, given one input twice, it returns its first output, although that was overwritten with NaN."""

    @abstractmethod
    def call_guarded(self, order: Order) -> Returned:
        """As `call` with poison, and with a guard zone after each tensor that it allocates, if there is room."""


class Entrant(Protocol):
    """A contender as the judge sees it, whichever process it runs in."""

    @property
    def precision(self) -> Precision:
        """The accuracy class that it is judged in."""

    def rig(self, subject: "Subject", trial: Trial) -> Rig:
        """Sets a new instance up on a trial. No earlier rig may be used afterwards."""

    def forgiving(self, device: str) -> AbstractContextManager[object]:
        """Within this, an exception of the contender's is held against nobody, and is raised as a `Refusal`."""
