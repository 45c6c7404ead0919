"""The half types in which a sweep ran, and how well its device multiplies in them."""

from dataclasses import dataclass
from typing import NamedTuple

from fuselab.analysis import timings
from fuselab.store.records import Sweep
from fuselab.verdicts import HALF_TYPES, Precision


class Slowness(NamedTuple):
    """The measured rates of a device whose library is far slower in a half type than fp32 allows."""

    flops_per_s: float
    fp32_flops_per_s: float


@dataclass(frozen=True, kw_only=True)
class HalfType:
    """One half type of a sweep."""

    precision: Precision
    written_in_it: list[str]  # the workloads whose files have that type. Empty if `precision=` cast them all
    slowness: Slowness | None


def _slowness(sweep: Sweep, precision: Precision) -> Slowness | None:
    ceilings = sweep.evidence.ceilings
    if not (ceilings and ceilings.is_slow_in(precision)):
        return None
    return Slowness(ceilings.flops_per_s[precision], ceilings.flops_per_s["fp32"])


def of(sweep: Sweep) -> list[HalfType]:
    """Lists the half type that the sweep's models were cast to, or else those that users' models are written in."""
    cast_to = sweep.manifest.config.get("precision")
    if cast_to in HALF_TYPES:
        return [HalfType(precision=cast_to, written_in_it=[], slowness=_slowness(sweep, cast_to))]
    types = timings.types_by_workload(sweep)
    found = []
    for precision in HALF_TYPES:
        if written := [workload for workload, own in types.items() if own == precision]:
            found.append(HalfType(precision=precision, written_in_it=written, slowness=_slowness(sweep, precision)))
    return found
