"""How the variants of one case stand once they have kept the device busy for a second."""

from typing import NamedTuple

from fuselab.analysis.timings import CaseTimings, latency
from fuselab.measure.readings import Sustained
from fuselab.store.records import Row

CEILING = "three fp16 GEMMs in cuBLAS"


class Line(NamedTuple):
    name: str
    held: Sustained
    in_turns_ms: float | None  # its latency when it took short turns with the others
    speedup: float | None  # over the fastest fp32 baseline under sustained load


def _held(case: CaseTimings) -> list[tuple[Row, Sustained]]:
    rows = (row for row in case.rows.values() if row.precision == "fp32")
    return [(row, row.timing.sustained) for row in rows if row.timing and row.timing.sustained]


def lines(case: CaseTimings) -> list[Line]:
    """The fp32 variants, the fastest first, and then the ceiling of the tuned kernel's method."""
    held = sorted(_held(case), key=lambda pair: pair[1].median_ms)
    baseline = next((one.median_ms for row, one in held if row.family == "baseline"), None)
    found: list[tuple[str, Sustained, float | None]] = [(row.variant, one, latency(row).median) for row, one in held]
    ceilings = [row.timing.three_fp16_gemms for row, _ in held if row.timing and row.timing.three_fp16_gemms]
    found += [(CEILING, one, None) for one in ceilings[:1]]
    return [Line(name, one, ms, baseline and baseline / one.median_ms) for name, one, ms in found]


def speedup(case: CaseTimings, variant: str) -> float | None:
    return next((line.speedup for line in lines(case) if line.name == variant), None)
