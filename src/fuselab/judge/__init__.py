"""Decides whether a variant is right. docs/method.md gives the reasoning."""

from dataclasses import dataclass
from pathlib import Path

from fuselab.records import Loss
from fuselab.variants import Precision


@dataclass(frozen=True)
class Trial:
    """One input, in one mode."""

    name: str
    signed: bool = False
    offset: float = 0.0
    spread: float = 1.0  # x's columns are scaled over this range, and the weight's undo it
    training: bool = True


@dataclass(frozen=True)
class Truth:
    """A trial's float64 tensors, on disk, and how far from them each accuracy class may be."""

    trial: Trial
    files: dict[str, Path]
    limits: dict[Precision, dict[str, Loss]]
