"""Probes: inputs that the user did not give. A contender may refuse one by raising, but may not answer it wrongly.

Each probe is a few trials, and each of those has a `Variation`, which says how it differs from the given input.
A variation is plain data, and knows a tensor by its place among all the input tensors. The modules here make and
apply them, and `judge.probing` runs them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Variation:
    """One change to the given inputs."""


Arrangement = Literal["sliced", "stepped", "transposed", "permuted", "misaligned"]


@dataclass(frozen=True)
class Rearranged(Variation):
    """One tensor has the same values in another layout."""

    place: int
    arrangement: Arrangement


@dataclass(frozen=True)
class Expanded(Variation):
    """One tensor has a stride of 0 in its first few dimensions."""

    place: int
    dimensions: int


class Axis(NamedTuple):
    """One dimension of an input tensor."""

    place: int
    dimension: int


@dataclass(frozen=True, kw_only=True)
class Resized(Variation):
    """A size is changed along these axes, each of which is as long as that size or a multiple of it."""

    old: int
    new: int
    axes: tuple[Axis, ...]
    in_arguments: bool = False  # so are the whole numbers among the inputs that equal it
    in_model: bool = False  # and those that the model is built from


@dataclass(frozen=True)
class Filled(Variation):
    """A part of one tensor is set to a value, which masks it or is not finite."""

    place: int
    part: Literal["first row", "start of the first row", "every third", "all", "one"]
    value: float | int | bool


@dataclass(frozen=True)
class Tied(Variation):
    """These tensors are rounded to a few values, so that many are equal."""

    places: tuple[int, ...]


@dataclass(frozen=True)
class Repeated(Variation):
    """The batch is repeated until the largest tensor has more than this many elements."""

    elements: int
