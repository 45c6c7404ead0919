"""Inputs that an experiment derives from those of a trial. They are described, so that any process can make them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuselab.judge.policy import SECOND, TIMED, Trial
from fuselab.judge.probes import Repeated, Variation
from fuselab.judge.subject import Subject
from fuselab.judge.trials import inputs_for
from fuselab.judge.values import is_continuous
from fuselab.pytorch.layout import is_row_major, memory_of
from fuselab.pytorch.tensors import leaves, mapped

Inputs = tuple[Any, ...]


@dataclass(frozen=True)
class Nudged(Variation):
    """The inputs move that share of the way to the second draw. Zeros and symmetry stay, since both have them."""

    share: float


@dataclass(frozen=True)
class PartlyChanged(Variation):
    """A thirty-second of the input at that place, away from its ends and its middle, has the timed draw's values."""

    place: int


@dataclass(frozen=True)
class Dense(Variation):
    """Every input is contiguous."""


def largest_of(inputs: Inputs) -> Tensor:
    return max(leaves(inputs), key=Tensor.numel)


def repeats_for(change: Repeated, inputs: Inputs) -> int:
    """How often the batch must be repeated."""
    return change.elements // largest_of(inputs).numel() + 2


def repeated(inputs: Inputs, times: int) -> Inputs:
    """Repeats the inputs that have the largest one's batch."""
    shape = largest_of(inputs).shape

    def repeat(x: Tensor) -> Tensor:
        is_weight = x.dim() == 1 and x.is_floating_point() and x.shape == shape[1:][-1:]
        return x.repeat(times, *[1] * (x.dim() - 1)) if x.shape[:1] == shape[:1] and not is_weight else x

    return mapped(repeat, inputs)


def _nudge(inputs: Inputs, towards: Inputs, share: float) -> None:
    for x, other in zip(leaves(inputs), leaves(towards), strict=True):
        if is_continuous(x):
            memory_of(x).lerp_(memory_of(other), share)


def _change_a_part(x: Tensor, other: Tensor) -> None:
    start = x.numel() * 5 // 8
    part = slice(start, start + max(1, x.numel() // 32))
    x.view(-1)[part] = other.reshape(-1)[part]


def derived(subject: Subject, trial: Trial, inputs: Inputs) -> Inputs:
    """Finishes a trial's newly drawn inputs, which it may change in place."""
    match trial.variation:
        case Nudged(share):
            _nudge(inputs, inputs_for(subject, SECOND), share)
        case PartlyChanged(place):
            _change_a_part(leaves(inputs)[place], leaves(inputs_for(subject, TIMED))[place])
        case Dense():
            return mapped(lambda x: x if is_row_major(x) else x.contiguous(), inputs)
        case Repeated():
            return repeated(inputs, repeats_for(trial.variation, inputs))
    return inputs
