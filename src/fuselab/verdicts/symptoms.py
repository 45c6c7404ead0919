"""The ways in which the results of one call can be wrong."""

from dataclasses import dataclass
from typing import ClassVar

from fuselab.verdicts import Check, Result


@dataclass(frozen=True)
class Inaccuracy:
    """A result is further from its truth than the limit."""

    check: Check
    missed: tuple[tuple[str, int], ...] = ()  # how many values are finite where the truth is "-inf", "+inf" or "NaN"


@dataclass(frozen=True)
class WrongType:
    """An output has neither the reference's type nor that of the accuracy class."""

    result: Result
    found: str
    wanted: str


class Violation:
    """A call breaks a rule other than accuracy. `kind` is its word in the column `cause_kind`."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class WrongCount(Violation):
    """It returns another number of tensors than the reference."""

    kind = "shape"
    found: int
    wanted: int


@dataclass(frozen=True)
class NotDense(Violation):
    """An output is sparse or nested."""

    kind = "shape"
    result: Result


@dataclass(frozen=True, kw_only=True)
class WrongShape(Violation):
    """An output has another shape than the reference's, or is on another device."""

    kind = "shape"
    result: Result
    shape: tuple[int, ...]
    device: str
    wanted_shape: tuple[int, ...]
    wanted_device: str


@dataclass(frozen=True)
class Deferrable(Violation):
    """An output has code of its own, which could do the work after the timed call."""

    kind = "tampering"
    result: Result
    method: str | None = None  # the one that it overrides; None if it is of a subclass


@dataclass(frozen=True)
class ChangedInput(Violation):
    """A call changed an input that the reference leaves alone."""

    kind = "modifies_input"


@dataclass(frozen=True)
class ChangedInTraining(Violation):
    """A training step changed an input or an upstream gradient, which other operators may still need."""

    kind = "modifies_input"
    name: str


@dataclass(frozen=True)
class MissingGradient(Violation):
    """The backward pass gives no gradient where the reference's does."""

    kind = "missing_gradient"
    result: Result


@dataclass(frozen=True)
class LostTie(Violation):
    """The gradients of equal values do not add up to the reference's."""

    kind = "reduction"
    result: Result


@dataclass(frozen=True)
class ChangedParameter(Violation):
    """A call changed a parameter."""

    kind = "modifies_weights"
    name: str


Symptom = Inaccuracy | WrongType | Violation
