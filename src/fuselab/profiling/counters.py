"""Collects hardware counters with Nsight Compute, for the kernels inside the NVTX range `profile`."""

import csv
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from subprocess import CompletedProcess

from fuselab.profiling import range_label
from fuselab.spec.errors import UsageError
from fuselab.store.records import Counters, KernelCounters, Machine, Row

METRICS = {
    "gpu__time_duration.sum": "duration_ns",
    "dram__bytes_read.sum": "dram_read_bytes",
    "dram__bytes_write.sum": "dram_write_bytes",
    "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum": "load_requests",
    "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum": "load_sectors",
    "smsp__inst_executed_op_shared_ld.sum": "shared_loads",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy_percent",
    "sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_elapsed": "fma_pipe_percent",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor_pipe_percent",
}
# The metrics that have other names from sm_120 on.
ON_SM_120 = {"dram__bytes_read.sum": "dram__bytes_op_read.sum", "dram__bytes_write.sum": "dram__bytes_op_write.sum"}
NAMES = METRICS | {theirs: METRICS[usual] for usual, theirs in ON_SM_120.items()}
NOT_NEEDED = "The report does not need counters."


def _values_in(line: Mapping[str, str]) -> dict[str, float]:
    """Reads the metrics in one line, by our names. One that ncu could not measure is left out."""
    texts = [(name, (line.get(metric) or "").replace(",", "")) for metric, name in NAMES.items()]
    return {name: float(text) for name, text in texts if re.fullmatch(r"[\d.]+", text)}


def parse(output: str, rows: Sequence[Row]) -> list[KernelCounters]:
    """Reads ncu's raw page as CSV: a line a kernel, with the NVTX ranges around its launch in one column."""
    by_ranges = {tuple(map(range_label, (row.workload, row.shape, row.variant))): row for row in rows}
    found = []
    for line in csv.DictReader(text for text in output.splitlines() if text.startswith('"')):
        ranges = next(value for column, value in line.items() if "Push/Pop_Range" in column)
        labels = re.findall(r"<default domain>:([^:]+):", ranges)
        if row := by_ranges.get(tuple(labels[:3])):
            kernel = KernelCounters(
                workload=row.workload,
                shape=row.shape,
                variant=row.variant,
                kernel=line["Kernel Name"],
                values=_values_in(line),
            )
            found.append(kernel)
    return found


def _run_ncu(ncu: str, metrics: Sequence[str], program: Sequence[str], timeout_s: float) -> CompletedProcess[str]:
    command = [
        ncu, "--clock-control", "none", "--nvtx", "--nvtx-include", "profile/", "--metrics", ",".join(metrics),
        "--csv", "--page", "raw", "--print-units", "base", *program,
    ]  # fmt: skip
    environment = os.environ | {"LC_ALL": "C"}  # ncu writes numbers as the locale does, such as 1.234,5
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout_s, env=environment
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"ncu took longer than build_timeout_s={timeout_s:g}; choose fewer variants") from None


def _refused(metrics: Sequence[str], done: CompletedProcess[str]) -> list[str]:
    """Lists the metrics that ncu's errors name."""
    refusals = " ".join(re.findall(r"==ERROR== (.*metric.*)", done.stdout + done.stderr))
    words = re.findall(r"\w+", refusals)
    return [metric for metric in metrics if metric.partition(".")[0] in words]


def collect(program: Sequence[str], rows: Sequence[Row], machine: Machine, timeout_s: float) -> list[KernelCounters]:
    """Runs `program`, which calls each row's variant, under ncu, and returns each kernel's counters."""
    if not machine.capability:
        raise UsageError(f"this sweep ran on a CPU, and Nsight Compute profiles only NVIDIA GPUs. {NOT_NEEDED}")
    ncu = shutil.which("ncu")
    if not ncu:
        raise UsageError(f"ncu is not on the PATH; install Nsight Compute. {NOT_NEEDED}")
    metrics = [ON_SM_120.get(metric, metric) if machine.capability >= 120 else metric for metric in METRICS]
    while True:  # ncu refuses the whole list for one metric that this GPU lacks
        done = _run_ncu(ncu, metrics, program, timeout_s)
        lacking = _refused(metrics, done)
        if not lacking or lacking == metrics:
            break
        metrics = [metric for metric in metrics if metric not in lacking]
        metrics += [ON_SM_120[metric] for metric in lacking if metric in ON_SM_120]
        print(f"ncu has no {' or '.join(lacking)} for this GPU", flush=True)
    found = [] if done.returncode else parse(done.stdout, rows)
    if not found:
        said = done.stderr.splitlines()[-1:] + re.findall(r"==(?:ERROR|WARNING)== (.*)", done.stdout)[:1]
        raise UsageError(f"ncu gave no counters: {' '.join(said) or 'it gave no reason.'} {NOT_NEEDED}")
    return found


def merged(old: Counters, new: Sequence[KernelCounters]) -> Counters:
    """Adds new counters to the old. A row that was profiled again loses those that it had."""
    again = {(kernel.workload, kernel.shape, kernel.variant) for kernel in new}
    kept = [kernel for kernel in old.kernels if (kernel.workload, kernel.shape, kernel.variant) not in again]
    return Counters(kernels=(*kept, *new))
