"""How the variants of one case stand once they have kept the device busy for a second."""

from typing import NamedTuple

import pandas as pd

from fuselab.analysis.timings import CaseTimings, most_accurate
from fuselab.measure.readings import Sustained
from fuselab.store.records import Row


class Line(NamedTuple):
    """One timing under sustained load."""

    row: Row | None  # None for cuBLAS's three fp16 GEMMs, which are the ceiling of the tuned kernel's method
    held: Sustained
    speedup: float | None  # over the fastest baseline under sustained load


def lines(case: CaseTimings) -> list[Line]:
    """Lists the competing variants, the fastest first, and then the ceiling of the tuned kernel's method."""
    timed = [(row, row.timing.sustained) for row in case.competing if row.timing and row.timing.sustained]
    timed.sort(key=lambda pair: pair[1].median_ms)
    baseline_ms = next((held.median_ms for row, held in timed if row.family == "baseline"), None)

    def line(row: Row | None, held: Sustained) -> Line:
        return Line(row, held, baseline_ms / held.median_ms if baseline_ms else None)

    found = [line(row, held) for row, held in timed]
    ceilings = [row.timing.three_fp16_gemms for row, _ in timed if row.timing and row.timing.three_fp16_gemms]
    if ceilings:
        found.append(line(None, ceilings[0]))
    return found


def _held_ms(row: Row) -> float | None:
    """Returns a row's time under sustained load on a GPU.

    On a CPU the interleaved timing is the better one: no clock falls, and a burst of other work hits all alike.
    """
    held = row.timing and row.timing.sustained
    return held.median_ms if held and row.device != "cpu" else None


def gain(row: Row, over: Row) -> float | None:
    """Returns how many times faster one row is than another under sustained load, if both were timed so on a GPU."""
    own_ms, other_ms = _held_ms(row), _held_ms(over)
    return other_ms / own_ms if own_ms and other_ms else None


def speedup(case: CaseTimings, row: Row) -> float | None:
    """Returns a row's speed-up over the fastest baseline under sustained load, if both were timed so on a GPU."""
    gains = [gain(row, other) for other in case.competing if other.family == "baseline"]
    return min(filter(None, gains), default=None)


class TunedLead(NamedTuple):
    """The fastest tuned variant against the fastest baseline, under sustained load at one shape."""

    shape: str
    tuned: str
    baseline: str
    speedup: float


def tuned_leads(table: pd.DataFrame) -> list[TunedLead]:
    """Finds the lead at each shape in one workload's table, in that workload's type."""
    competes = table.precision == most_accurate(table.precision)
    held = table[table.sustained_ms.notna() & table.disturbed.isna() & competes]
    found = []
    for shape, at_shape in held.groupby("shape", sort=False):
        by_speed = at_shape.sort_values("sustained_ms")
        fastest = {line["family"]: line for line in by_speed.drop_duplicates("family").to_dict("records")}
        tuned = fastest.get("tuned")
        baseline = fastest.get("baseline")
        if tuned and baseline:
            lead = baseline["sustained_ms"] / tuned["sustained_ms"]
            found.append(TunedLead(str(shape), tuned["variant"], baseline["variant"], lead))
    return found
