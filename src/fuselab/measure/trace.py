"""Calls each instance under torch.profiler, for its kernels and its peak memory."""

import gzip
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.profiler import profile

from fuselab.measure.ranges import within
from fuselab.measure.stopwatch import stopwatch_for
from fuselab.records import Footprint, KernelTime
from fuselab.variants import Variant
from fuselab.variants.instance import Instance
from fuselab.workloads import Case

Event = dict[str, Any]
DEVICE_TYPES = {"cpu": 0, "cuda": 1}  # c10::DeviceType, as the trace gives it
GEMM_OPERATOR = re.compile(r"::(linear|addmm|mm|_linear_pointwise)$")
GEMM_KERNEL = re.compile(
    r"_gemm<|^gemm$|split_rows|^triton_tem"
)  # ours and Triton's; the library's go by their operator
NO_WORK = re.compile(r"^aten::(new_)?empty")


def _covers(span: Event, event: Event) -> bool:
    return span["ts"] <= event["ts"] <= span["ts"] + span["dur"]


def _kernel_time(event: Event, first: Event, is_gemm: bool) -> KernelTime:
    grid = event["args"].get("grid")
    return KernelTime(
        name=event["name"],
        start_ms=round((event["ts"] - first["ts"]) / 1e3, 6),
        duration_ms=round(event["dur"] / 1e3, 6),
        role="gemm" if is_gemm else "epilogue",
        blocks=grid and grid[0] * grid[1] * grid[2],
        registers=event["args"].get("registers per thread"),
        shared_bytes=event["args"].get("shared memory"),
    )


def _gpu_kernels(inside: Sequence[Event], events: Sequence[Event]) -> list[KernelTime]:
    """A kernel is matched by its launch, because the device's clock is only roughly aligned with the host's."""
    launches = {e["args"]["correlation"]: e for e in inside if e.get("cat") in ("cuda_runtime", "cuda_driver")}
    gemms = [e for e in inside if e.get("cat") == "cpu_op" and GEMM_OPERATOR.search(e["name"])]
    on_device = (e for e in events if e.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy"))
    work = [(e, launches[e["args"]["correlation"]]) for e in on_device if e["args"]["correlation"] in launches]
    return [
        _kernel_time(e, work[0][0], bool(GEMM_KERNEL.search(e["name"])) or any(_covers(g, launch) for g in gemms))
        for e, launch in work
    ]


def _cpu_kernels(inside: Sequence[Event], variant: Variant) -> list[KernelTime]:
    """A profiler sees operators here, and not the loops within one or those that torch.compile writes."""
    outermost: list[Event] = []
    for event in inside:
        if event.get("cat") == "cpu_op" and "::" in event["name"] and not (outermost and _covers(outermost[-1], event)):
            outermost.append(event)
    work = [event for event in outermost if not NO_WORK.search(event["name"])]
    return [
        _kernel_time(e, work[0], variant.epilogue == "inside" or bool(GEMM_OPERATOR.search(e["name"]))) for e in work
    ]


def footprint(events: Sequence[Event], variant: Variant, back_end: str) -> Footprint:
    """Of the variant's calls in a trace, the one whose kernels took the median time."""
    calls = []
    for span in (e for e in events if e.get("cat") == "user_annotation" and e["name"] == variant.name):
        inside = [event for event in events if _covers(span, event)]
        memory = [event["args"] for event in inside if event["name"] == "[memory]"]
        changes = [change["Bytes"] for change in memory if change["Device Type"] == DEVICE_TYPES[back_end]]
        kernels = _cpu_kernels(inside, variant) if back_end == "cpu" else _gpu_kernels(inside, events)
        calls.append(Footprint(peak_bytes=max(itertools.accumulate(changes, initial=0)), kernels=tuple(kernels)))
    return sorted(calls, key=lambda call: sum(kernel.duration_ms for kernel in call.kernels))[len(calls) // 2]


def trace(case: Case, instances: Sequence[Instance], calls: Sequence[int], file: Path) -> dict[str, Footprint]:
    """Also writes the trace, gzipped, which Perfetto opens."""
    stopwatch = stopwatch_for(case.device)
    for instance in instances:
        with within(case.workload.name, case.shape, instance.variant.name, "warm-up"):
            instance()
    with profile(profile_memory=True) as profiler, within(case.workload.name, case.shape):
        for instance, count in zip(instances, calls, strict=True):
            for _ in range(count):
                stopwatch.flush()
                with within(instance.variant.name, "trace"):
                    instance()
    file.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(file))
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    events = sorted((event for event in events if event["ph"] in ("X", "i")), key=lambda event: event["ts"])
    back_end = case.device.partition(":")[0]
    return {instance.variant.name: footprint(events, instance.variant, back_end) for instance in instances}
