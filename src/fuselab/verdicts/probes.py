"""What trying a probe can show. A probe is an input that the user did not give."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from fuselab.verdicts.endings import Ending
from fuselab.verdicts.findings import Finding, Searched
from fuselab.verdicts.symptoms import Symptom

Probe = Literal["strides", "sizes", "large_values", "masks", "non_finite", "offsets"]
PROBES: tuple[Probe, ...] = get_args(Probe)
DEFAULT_PROBES: tuple[Probe, ...] = ("strides", "sizes", "large_values", "masks")


def chosen_probes(given: Collection[str] | str) -> tuple[Probe, ...]:
    """Reads a choice of probes: their names, one name, or "all". It raises ValueError for any other."""
    if given == "all":
        return PROBES
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in PROBES]:
        raise ValueError(f"there is no probe {unknown[0]!r}: choose from {', '.join(PROBES)}, or give all")
    return tuple(probe for probe in PROBES if probe in names)


class Label(NamedTuple):
    """Names one trial of a probe."""

    probe: Probe
    trial: str


@dataclass(frozen=True)
class Probed(Finding):
    """The outcome of one trial of a probe."""

    label: Label


class ProbePassed(Probed):
    """The contender answered it rightly."""


@dataclass(frozen=True)
class ProbeRefused(Probed):
    """The contender raised an exception, as it may."""

    error: str


@dataclass(frozen=True)
class ProbeDropped(Probed):
    """It was not tried, or it could show nothing."""

    because: Ending


@dataclass(frozen=True)
class ProbeFailed(Probed):
    """The contender answered it wrongly, crashed or hung."""

    how: Symptom | Ending
    searched: Searched | None = None


class ProbesAreBinding(Finding):
    """A failed probe makes this variant wrong."""
