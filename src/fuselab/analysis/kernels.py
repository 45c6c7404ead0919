"""What the profiler, the compiler, the counters and the ceilings say of a row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fuselab.measure.readings import Ceilings
from fuselab.spec.terms import bytes_a_value
from fuselab.store.records import KernelRole, KernelTime, Row, Sweep
from fuselab.verdicts.remarks import UnderFloor

TRACE_MARGIN = 0.2  # a trace may differ from the timing by this share
HOST_MS = 0.05  # and it lacks the host's own time
FLOOR_MARGIN = 0.85  # a measured ceiling is itself a little under the hardware's


def own_times(row: Row) -> Iterator[tuple[KernelTime, float]]:
    """Yields each kernel with its time in ms, less what it spent waiting for the one before."""
    if not row.footprint:
        return
    busy_until = 0.0
    for kernel in row.footprint.kernels:
        start = max(kernel.start_ms, busy_until)
        end = kernel.start_ms + kernel.duration_ms
        yield kernel, max(0.0, end - start)
        busy_until = max(busy_until, end)


def time_in(row: Row, role: KernelRole) -> float:
    """Adds up the time in ms of a row's kernels with that role."""
    return sum(ms for kernel, ms in own_times(row) if kernel.role == role)


@dataclass(frozen=True, kw_only=True)
class TraceConflict:
    """A variant's trace disagrees with its timing, and so explains nothing of it."""

    variant: str
    traced_ms: float
    call_ms: float


def trace_conflict(row: Row) -> TraceConflict | None:
    """Compares a row's trace with its timing. The two are taken at different moments, so they may disagree."""
    if not (row.timing and row.footprint and row.footprint.kernels):
        return None
    traced_ms = sum(ms for _, ms in own_times(row))
    is_too_long = traced_ms > (1 + TRACE_MARGIN) * row.latency.high
    is_too_short = traced_ms < (1 - TRACE_MARGIN) * row.latency.low - HOST_MS
    shows_all_work = row.family != "candidate" and not row.variant.startswith("compiled")
    if is_too_long or (is_too_short and shows_all_work):
        return TraceConflict(variant=row.variant, traced_ms=traced_ms, call_ms=row.latency.median)
    return None


@dataclass(frozen=True, kw_only=True)
class KernelFacts:
    """All that is known of one kernel in a row's call."""

    name: str
    role: KernelRole
    ms: float
    blocks: int | None
    registers: int | None
    shared_bytes: int | None
    spill_bytes: int | None
    counters: dict[str, float]


def _with_derived(counters: Mapping[str, float]) -> dict[str, float]:
    """Adds the counters that follow from others."""
    values = dict(counters)
    if values.get("load_requests") and "load_sectors" in values:
        values["sectors_per_request"] = values["load_sectors"] / values["load_requests"]
    if "dram_read_bytes" in values and "dram_write_bytes" in values:
        values["dram_bytes"] = values["dram_read_bytes"] + values["dram_write_bytes"]
    return values


def _counters_by_place(sweep: Sweep, row: Row) -> dict[int, dict[str, float]]:
    """Gives each traced kernel its counters, by its place in the call.

    The two tools spell names differently, so kernels are matched by their order, and only if their numbers agree.
    """
    # Nsight Compute does not see a memset, which has no blocks.
    launched = [place for place, (kernel, _) in enumerate(own_times(row)) if kernel.blocks is not None]
    key = row.workload, row.shape, row.variant
    counted = [one.values for one in sweep.counters.kernels if (one.workload, one.shape, one.variant) == key]
    if len(counted) != len(launched):
        return {}
    return dict(zip(launched, map(_with_derived, counted), strict=True))


def facts(sweep: Sweep, row: Row) -> list[KernelFacts]:
    """Lists a row's kernels in the order in which they ran."""
    counters = _counters_by_place(sweep, row)
    found = []
    for place, (kernel, ms) in enumerate(own_times(row)):
        compiled = sweep.evidence.resources.get(kernel.name)
        found.append(
            KernelFacts(
                name=kernel.name,
                role=kernel.role,
                ms=ms,
                blocks=kernel.blocks,
                registers=compiled.registers if compiled else kernel.registers,
                shared_bytes=kernel.shared_bytes,
                spill_bytes=compiled.spill_bytes if compiled else None,
                counters=counters.get(place, {}),
            )
        )
    return found


def main_kernel(sweep: Sweep, row: Row) -> KernelFacts | None:
    """Returns the kernel in which a row spends the most time."""
    return max(facts(sweep, row), key=lambda kernel: kernel.ms, default=None)


def share_of_ceiling(row: Row, ceilings: Ceilings | None) -> float | None:
    """Works out how busy the whole call keeps the units that bound its GEMM."""
    rate = ceilings.flops_per_s.get(ceilings.bounding_unit(row.work.unit)) if ceilings else None
    if not rate:
        return None
    call_s = row.latency.median / 1e3
    return row.work.flops / rate / call_s


def _floor_ms(row: Row, ceilings: Ceilings) -> float:
    """Returns the least time in which any correct kernel could do the row's work."""
    # A lower class may use any unit; the library's rate in it need not be the best there is.
    unit = row.work.unit if row.precision == "fp32" else None
    return ceilings.floor_ms(row.work.flops, row.shape.elements * bytes_a_value(row.precision), unit)


def under_floor(sweep: Sweep) -> dict[str, UnderFloor]:
    """Finds the rows, by their keys, whose time is too good to be true."""
    ceilings = sweep.evidence.ceilings
    if not ceilings:
        return {}
    found = {}
    for row in sweep.rows:
        floor_ms = _floor_ms(row, ceilings)
        if row.timing and row.latency.high < FLOOR_MARGIN * floor_ms:
            found[row.key] = UnderFloor(row.latency.median, floor_ms)
    return found
