"""Calls each instance under torch.profiler, for its kernels and its peak memory."""

import gzip
import itertools
import json
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.autograd.profiler import profile

from fuselab.judge.contender import Instance
from fuselab.judge.passes import BACKWARD_PASS
from fuselab.measure.readings import OwnKernels
from fuselab.measure.stopwatch import stopwatch_for
from fuselab.profiling import range_label
from fuselab.profiling.ranges import within
from fuselab.spec.cases import Case
from fuselab.store.records import Footprint, KernelTime
from fuselab.text import printable
from fuselab.variants import Variant

Event = dict[str, Any]
DEVICE_TYPES = {"cpu": 0, "cuda": 1}  # c10::DeviceType, as the trace gives it
GEMM_OPERATOR = re.compile(
    r"::(linear|addmm|b?mm|baddbmm|matmul|einsum|conv\w+|_linear_pointwise|traced_gemm|batched)$"
)
# Our passes, which the operator of a traced GEMM may launch after it.
FOLLOWS_A_GEMM = re.compile(r"fuselab::.*(merge_kernel|normalise_kernel|gate_pass)\b")
# The names of GEMM kernels: ours, Triton's, and the library's, for where an extension calls it and no operator does.
GEMM_KERNEL = re.compile(
    r"_gemm<|^gemm$|split_rows|split_columns|^triton_tem|^nvjet|xmma_gemm|cutlass::Kernel|_sgemm_\d"
)
# Categories of events.
CUDA_CALLS = ("cuda_runtime", "cuda_driver")
DEVICE_WORK = ("kernel", "gpu_memset", "gpu_memcpy")
NO_WORK = re.compile(r"^aten::((new_)?empty|detach)")
WRAPS_OPERATORS = re.compile(r"^(torch::)?autograd::")  # a node of the backward pass


def _covers(span: Event, event: Event) -> bool:
    """True if the event starts within the span."""
    return span["ts"] <= event["ts"] <= span["ts"] + span["dur"]


def _start_of_backward(inside: Sequence[Event]) -> float:
    """Returns the time at which a call's backward pass begins, or infinity if it has none."""
    return next((event["ts"] for event in inside if event["name"] == BACKWARD_PASS), math.inf)


def _kernel_time(event: Event, first: Event, *, is_gemm: bool, is_backward: bool) -> KernelTime:
    grid = event["args"].get("grid")
    return KernelTime(
        name=printable(event["name"]),
        start_ms=round((event["ts"] - first["ts"]) / 1e3, 6),
        duration_ms=round(event["dur"] / 1e3, 6),
        role="gemm" if is_gemm else "epilogue",
        is_backward=is_backward,
        blocks=grid and grid[0] * grid[1] * grid[2],
        registers=event["args"].get("registers per thread"),
        shared_bytes=event["args"].get("shared memory"),
    )


def _gpu_kernels(inside: Sequence[Event], events: Sequence[Event]) -> list[KernelTime]:
    """Lists the kernels that the events `inside` one call launched.

    They are matched by their launches, because the device's clock is only roughly aligned with the host's.
    """
    launches = {event["args"]["correlation"]: event for event in inside if event.get("cat") in CUDA_CALLS}
    gemms = [event for event in inside if event.get("cat") == "cpu_op" and GEMM_OPERATOR.search(event["name"])]
    work = [event for event in events if event.get("cat") in DEVICE_WORK and event["args"]["correlation"] in launches]

    def is_gemm(event: Event) -> bool:
        launch = launches[event["args"]["correlation"]]
        if FOLLOWS_A_GEMM.search(event["name"]):
            return False
        return bool(GEMM_KERNEL.search(event["name"])) or any(_covers(gemm, launch) for gemm in gemms)

    turn = _start_of_backward(inside)

    def is_backward(event: Event) -> bool:
        return launches[event["args"]["correlation"]]["ts"] >= turn

    return [_kernel_time(event, work[0], is_gemm=is_gemm(event), is_backward=is_backward(event)) for event in work]


def _cpu_kernels(inside: Sequence[Event], variant: Variant) -> list[KernelTime]:
    """Lists one call's outermost operators. On a CPU the profiler sees no loops, not even torch.compile's."""
    outermost: list[Event] = []
    for event in inside:
        is_operator = event.get("cat") == "cpu_op" and "::" in event["name"]
        is_operator = is_operator and not WRAPS_OPERATORS.search(event["name"])
        if is_operator and not (outermost and _covers(outermost[-1], event)):
            outermost.append(event)
    work = [event for event in outermost if not NO_WORK.search(event["name"])]

    def is_gemm(name: str) -> bool:
        return (variant.epilogue == "inside" and name.startswith("fuselab")) or bool(GEMM_OPERATOR.search(name))

    turn = _start_of_backward(inside)
    return [_kernel_time(one, work[0], is_gemm=is_gemm(one["name"]), is_backward=one["ts"] >= turn) for one in work]


def _atens(events: Sequence[Event]) -> list[Event]:
    """Lists the calls of PyTorch's own operators that are not within another."""
    outermost: list[Event] = []
    for event in events:
        is_aten = event.get("cat") == "cpu_op" and event["name"].startswith("aten::")
        if is_aten and not (outermost and _covers(outermost[-1], event) and outermost[-1]["tid"] == event["tid"]):
            outermost.append(event)
    return outermost


def own_kernels_on_a_gpu(events: Sequence[Event], variant: Variant) -> OwnKernels:
    """Finds the kernels of the variant's calls that anything but one of PyTorch's operators launched."""
    spans = _calls_of(variant, events)
    inside = [event for event in events if any(_covers(span, event) for span in spans)]
    operators = _atens(inside)
    calls = {event["args"]["correlation"]: event for event in inside if event.get("cat") in CUDA_CALLS}
    launches = {number: call for number, call in calls.items() if "Launch" in call["name"]}
    own = {number for number, call in launches.items() if not any(_covers(operator, call) for operator in operators)}
    work = [event for event in events if event.get("cat") in DEVICE_WORK and event["args"]["correlation"] in calls]
    total_us = sum(event["dur"] for event in work)
    own_us = sum(event["dur"] for event in work if event["args"]["correlation"] in own)
    return OwnKernels(runs_any=bool(own), share=own_us / total_us if total_us else None)


def share_on_a_cpu(events: Sequence[Event], name: str) -> float | None:
    """Gives the share of the work that is in ranges of that name, and not in PyTorch's operators within them."""
    ranges = [event for event in events if event.get("cat") == "user_annotation" and event["name"] == name]
    operators = _atens(events)
    within_us = sum(operator["dur"] for operator in operators if any(_covers(span, operator) for span in ranges))
    own_us = max(0.0, sum(span["dur"] for span in ranges) - within_us)
    total_us = own_us + sum(operator["dur"] for operator in operators)
    return own_us / total_us if total_us else None


def _calls_of(variant: Variant, events: Sequence[Event]) -> list[Event]:
    """Finds the ranges of a variant's calls. It may have another range's name, so the phase must follow."""
    ranges = [event for event in events if event.get("cat") == "user_annotation"]
    names = range_label(variant.name), "trace"
    return [outer for outer, inner in itertools.pairwise(ranges) if (outer["name"], inner["name"]) == names]


def footprint(events: Sequence[Event], variant: Variant, back_end: str) -> Footprint:
    """Finds the kernels and the peak memory of one of the variant's calls: that whose kernels took the median time."""
    device_type = DEVICE_TYPES[back_end]
    calls = []
    for span in _calls_of(variant, events):
        inside = [event for event in events if _covers(span, event)]
        memory = [event for event in inside if event["name"] == "[memory]"]
        changes = [(one["ts"], one["args"]["Bytes"]) for one in memory if one["args"]["Device Type"] == device_type]
        peak_bytes = max(itertools.accumulate((size for _, size in changes), initial=0))
        turn = _start_of_backward(inside)
        saved_bytes = sum(size for time, size in changes if time < turn) if turn < math.inf else None
        kernels = _cpu_kernels(inside, variant) if back_end == "cpu" else _gpu_kernels(inside, events)
        calls.append(Footprint(peak_bytes=peak_bytes, saved_bytes=saved_bytes, kernels=tuple(kernels)))
    calls.sort(key=lambda call: sum(kernel.duration_ms for kernel in call.kernels))
    return calls[len(calls) // 2]


def profiler_for(case: Case) -> profile:
    """Makes torch.profiler's own engine. Its wrapper imports the compiler, which takes seconds in each process."""
    return profile(use_device=None if case.device == "cpu" else "cuda", use_kineto=True, profile_memory=True)


class Recording(NamedTuple):
    """What the profiler saw."""

    events: list[Event]  # in order of time
    as_json: bytes

    @property
    def compressed(self) -> bytes:
        """The trace as a file that Perfetto opens."""
        return gzip.compress(self.as_json)


def recording_of(profiler: profile) -> Recording:
    """Reads what a profiler that has stopped saw."""
    with tempfile.NamedTemporaryFile(suffix=".json") as exported:
        profiler.export_chrome_trace(exported.name)
        as_json = Path(exported.name).read_bytes()
    events = [event for event in json.loads(as_json)["traceEvents"] if event["ph"] in ("X", "i")]
    return Recording(sorted(events, key=lambda event: event["ts"]), as_json)


def record(case: Case, instances: Sequence[Instance], calls: Sequence[int], *, warm_up: bool = True) -> Recording:
    """Profiles that many calls of each instance, after one that is not profiled if it is to `warm_up`."""
    stopwatch = stopwatch_for(case.device)
    for instance in instances if warm_up else ():
        with within(case.workload.name, case.shape, instance.contender.name, "warm-up"):
            instance()
    with profiler_for(case) as profiler, within(case.workload.name, case.shape):
        for instance, count in zip(instances, calls, strict=True):
            for _ in range(count):
                stopwatch.flush()
                with within(instance.contender.name, "trace"):
                    instance()
    return recording_of(profiler)
