"""What the profiler, the compiler, the counters and the ceilings say of a row."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fuselab.analysis.timings import duration, latency
from fuselab.measure.readings import Ceilings
from fuselab.store.records import KernelTime, Row, Sweep

TRACE_MARGIN, HOST_MS = 0.2, 0.05  # a trace may differ from the timing by this share, and lack the host's own time
FLOOR_MARGIN = 0.85  # a measured ceiling is itself a little under the hardware's


def short_name(name: str) -> str:
    """Without namespaces or parameters."""
    name = re.sub(r"\(anonymous namespace\)::|<unnamed>::|^void ", "", name)
    name = re.sub(r"\w+::", "", name.partition("(")[0])
    return name if len(name) <= 70 else name[:67] + "..."


def own_times(row: Row) -> Iterator[tuple[KernelTime, float]]:
    """Each kernel with its time in ms, less what it spent waiting for the one before."""
    busy_until = 0.0
    for kernel in row.footprint.kernels if row.footprint else ():
        end = kernel.start_ms + kernel.duration_ms
        yield kernel, max(0.0, end - max(kernel.start_ms, busy_until))
        busy_until = max(busy_until, end)


def time_in(row: Row, role: str) -> float:
    return sum(ms for kernel, ms in own_times(row) if kernel.role == role)


def trace_conflict(row: Row) -> str:
    """Why a trace explains nothing of the row's timing, if that is so. The two are taken at different moments."""
    if not (row.timing and row.footprint and row.footprint.kernels):
        return ""
    traced, (median, low, high) = sum(ms for _, ms in own_times(row)), latency(row)
    sees_all = row.family != "candidate" and not row.variant.startswith("compiled")
    if traced > (1 + TRACE_MARGIN) * high or (sees_all and traced < (1 - TRACE_MARGIN) * low - HOST_MS):
        conflict = f"it has {duration(traced)} of kernels, in a call of {duration(median)}"
        return f"The trace of {row.variant} is set aside: {conflict}."
    return ""


@dataclass(frozen=True)
class KernelFacts:
    name: str
    role: str
    ms: float
    blocks: int | None
    registers: int | None
    shared_bytes: int | None
    spill_bytes: int | None
    counters: dict[str, float]


def facts(sweep: Sweep, row: Row) -> list[KernelFacts]:
    """The two tools spell names differently, so counters are matched by order, and only if the counts agree."""
    timed = list(own_times(row))
    launched = [kernel for kernel, _ in timed if kernel.blocks is not None]  # ncu does not see a memset
    key = row.workload, row.shape, row.variant
    counted = [k.values for k in sweep.counters.kernels if (k.workload, k.shape, k.variant) == key]
    counters = iter(counted if len(counted) == len(launched) else [])
    found = []
    for kernel, ms in timed:
        values = dict(next(counters, {})) if kernel.blocks is not None else {}
        if values.get("load_requests") and "load_sectors" in values:
            values["sectors_per_request"] = values["load_sectors"] / values["load_requests"]
        if "dram_read_bytes" in values and "dram_write_bytes" in values:
            values["dram_bytes"] = values["dram_read_bytes"] + values["dram_write_bytes"]
        compiled = sweep.evidence.resources.get(kernel.name)
        registers, spills = (compiled.registers, compiled.spill_bytes) if compiled else (kernel.registers, None)
        name = short_name(kernel.name)
        found.append(KernelFacts(name, kernel.role, ms, kernel.blocks, registers, kernel.shared_bytes, spills, values))
    return found


def of_rows(sweep: Sweep, rows: Iterable[Row]) -> list[tuple[Row, KernelFacts, str]]:
    """Every kernel. The first of each row comes with any conflict between its trace and its timing."""
    return [
        (row, kernel, "" if number else trace_conflict(row))
        for row in rows
        for number, kernel in enumerate(facts(sweep, row))
    ]


def main_kernel(sweep: Sweep, row: Row) -> KernelFacts | None:
    return max(facts(sweep, row), key=lambda kernel: kernel.ms, default=None)


def share_of_ceiling(row: Row, ceilings: Ceilings | None) -> float | None:
    """How busy the whole call keeps the units that its GEMM runs on."""
    rate = ceilings and ceilings.flops_per_s.get(row.work.unit)
    return row.work.flops / rate / (latency(row).median / 1e3) if rate else None


def floor_ms(row: Row, ceilings: Ceilings) -> float:
    """No correct kernel is faster: it must do the arithmetic, and move whatever part of its data no cache can hold."""
    data = row.shape.elements * (2 if row.precision == "bf16" else 4)
    # A lower class may use any unit; the library's rate in it need not be the best there is.
    return ceilings.floor_ms(row.work.flops, data, row.work.unit if row.precision == "fp32" else None)


def under_floor(sweep: Sweep) -> dict[str, str]:
    """A warning for each row, by its key, whose time is too good to be true."""
    if not (ceilings := sweep.evidence.ceilings):
        return {}
    return {
        row.key: f"Its time, {duration(latency(row).median)}, is under the physical floor of {duration(floor)} "
        "that the measured ceilings give."
        for row in sweep.rows
        if row.timing and latency(row).high < FLOOR_MARGIN * (floor := floor_ms(row, ceilings))
    }
