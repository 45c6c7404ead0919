"""A timing is marked if another program disturbed it, and only then."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from cases import built_in_case, timed_with
from fuselab.measure.readings import Measurement
from fuselab.profiling import contention, monitor
from fuselab.run.timer import ATTEMPTS, Timer
from fuselab.verdicts import wording
from fuselab.verdicts.remarks import BusyGpu, OtherGpuUsers

US, WORKER, STRANGER, MPS_SERVER, ON_THE_HOST = os.getpid(), 10**7, 10**7 + 1, 10**7 + 2, 10**7 + 3


@pytest.fixture(autouse=True)
def watchful(monkeypatch):
    monkeypatch.delenv("FUSELAB_BUSY_MACHINE")


def marks(device="cpu", size=2, forward=None, names=("eager",), budget_s=0.001):
    """What a timing says of disturbances, by variant."""
    forwards = dict.fromkeys(names) | {names[0]: forward}
    since = time.time()
    measured = timed_with(built_in_case(shape=(size, size, size), device=device), forwards, budget_s)
    measured = monitor.with_gpu_neighbours(measured, torch.device(device), since)
    return {name: wording.of_disturbance(one.disturbance) if one.disturbance else "" for name, one in measured.items()}


@contextmanager
def neighbour(code):
    """Runs a program that prints a line once it is at work."""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


class FakeGpu:
    """NVML, a clock and a table of processes. Our own kernels end at time 0, in the worst part of a sample period."""

    def __init__(self, monkeypatch, listed, active, others_percent=0, period_s=1.0):
        self.now = 0.0

        def rates(_):
            return SimpleNamespace(gpu=others_percent if self.now >= 2 * period_s else 95)

        def samples(*_):
            if not active:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return [SimpleNamespace(pid=pid, smUtil=percent) for pid, percent in active.items()]

        def process(pid):
            name = "nvidia-cuda-mps-server" if pid == MPS_SERVER else "python"
            workers = [SimpleNamespace(pid=US), SimpleNamespace(pid=WORKER)]
            return SimpleNamespace(name=lambda: name, children=lambda recursive: workers)

        processes = [SimpleNamespace(pid=pid) for pid in listed]
        monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: processes)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetProcessUtilization", samples)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates)
        monkeypatch.setattr(contention.psutil, "Process", process)
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep, perf_counter=time.perf_counter)
        monkeypatch.setattr(contention, "time", clock)

    def sleep(self, seconds):
        self.now += seconds


# What NVML lists as running, and whom it credits with kernels, while fuselab alone is at work.
VIEWS = {
    "on the host": ([US, WORKER], {US: 80, WORKER: 15}),
    "beside an idle stranger": ([US, STRANGER], {US: 80, STRANGER: 1}),
    "with nothing listed": ([], {}),
    "with the host's ids": ([ON_THE_HOST, ON_THE_HOST + 1, ON_THE_HOST + 2], {ON_THE_HOST: 80, ON_THE_HOST + 1: 15}),
    "with the host's ids in the samples alone": ([US, WORKER], {ON_THE_HOST: 80}),
    "under MPS": ([US, MPS_SERVER], {MPS_SERVER: 80}),
}


@pytest.mark.parametrize("view", VIEWS)
def test_our_own_work_is_not_taken_for_a_neighbours(monkeypatch, view):
    FakeGpu(monkeypatch, *VIEWS[view])
    assert contention.gpu_disturbance("handle", 0) is None


@pytest.mark.parametrize("view", VIEWS)
def test_a_neighbour_that_nvml_does_not_name_is_seen(monkeypatch, view):
    FakeGpu(monkeypatch, *VIEWS[view], others_percent=40)
    assert contention.gpu_disturbance("handle", 0) == BusyGpu(40)


def test_a_named_neighbour_is_seen_even_if_it_has_stopped(monkeypatch):
    FakeGpu(monkeypatch, [US, WORKER, STRANGER], {US: 50, WORKER: 10, STRANGER: 30})
    assert contention.gpu_disturbance("handle", 0) == OtherGpuUsers(1)


def test_the_wait_ends_as_soon_as_the_gpu_is_quiet(monkeypatch):
    gpu = FakeGpu(monkeypatch, [US], {US: 80}, period_s=0.1)
    assert contention.gpu_disturbance("handle", 0) is None and 0.19 < gpu.now < 0.25


def test_a_driver_that_refuses_marks_nothing(monkeypatch):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name in ("nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetUtilizationRates"):
        monkeypatch.setattr(pynvml, name, refuse)
    assert contention.gpu_disturbance("handle", 0) is None


def test_a_busy_gpu_marks_every_variant_of_a_timing(monkeypatch):
    FakeGpu(monkeypatch, [], {}, others_percent=40)
    log = SimpleNamespace(handle="handle", poll=lambda: None, clock_mhz=None, reasons=None)
    monkeypatch.setattr(monitor, "ThrottleLog", lambda _: log)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    assert ["40% busy" in mark for mark in marks(names=("eager", "eager_bf16")).values()] == [True, True]


@pytest.mark.parametrize(
    ("waits_ms", "other_cores", "marked"),
    [([10**4], 2, True), ([10**4], 0, False), ([0.1], 2, False), ([10**4, 0, 0, 0, 0], 2, False)],
    ids=["held up by others", "held up by its own threads", "others on other cores", "held up now and then"],
)
def test_a_cpu_is_disturbed_if_most_calls_wait_while_others_work(monkeypatch, waits_ms, other_cores, marked):
    waited = []
    monkeypatch.setattr(contention.RunQueue, "waited_ms", lambda _: sum(waited))
    monkeypatch.setattr(contention, "_busy_elsewhere_s", lambda: other_cores * time.perf_counter())

    def forward(_):
        waited.append(waits_ms[len(waited) % len(waits_ms)])

    found = marks(forward=forward, names=("eager", "eager_bf16"))
    assert ("most of its calls" in found["eager"], "most of eager's calls" in found["eager_bf16"]) == (marked, marked)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs the scheduler's statistics")
def test_programs_that_spin_on_our_core_are_seen(threads):
    def work(_):  # for longer than the scheduler's time slice
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    threads(1)
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})  # the neighbours inherit it
        for _ in range(4):
            stack.enter_context(neighbour("print(flush=True)\nwhile True: pass"))
        assert "kept the CPU busy" in marks(forward=work)["eager"]


@pytest.mark.parametrize(("disturbed", "made", "mark"), [(0, 1, None), (1, 2, None), (ATTEMPTS, ATTEMPTS, BusyGpu(9))])
def test_a_disturbed_timing_is_made_again_and_the_last_keeps_its_mark(disturbed, made, mark):
    timings = []

    def timed(*_):
        disturbance = BusyGpu(9) if len(timings) < disturbed else None
        timings.append(Measurement(samples_ms=(1.0,) * 6, calls_a_sample=1, launch_ms=None, disturbance=disturbance))
        return {"eager": timings[-1]}

    outcomes = Timer._time_undisturbed(SimpleNamespace(_time=timed), "worker", None, [])
    assert (len(timings), outcomes["eager"].disturbance) == (made, mark)


MULTIPLIES = """
import torch
x = torch.ones(4096, 4096, device="cuda:0")
(x @ x).sum().item()
print(flush=True)
while True:
    (x @ x).sum().item()
"""


def hide_processes(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [])


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [False, True], ids=["as listed", "with the list hidden"])
def test_a_timing_on_a_quiet_gpu_is_not_marked(monkeypatch, hidden):
    """It needs the GPU to itself."""
    if hidden:
        hide_processes(monkeypatch)
    assert [marks("cuda:0", size, budget_s=0.3)["eager"] for size in (64, 4096)] == ["", ""]


@pytest.mark.gpu
def test_a_second_process_on_the_gpu_is_seen_even_if_it_is_not_listed(monkeypatch):
    with neighbour(MULTIPLIES):
        assert "process" in marks("cuda:0", 1024, budget_s=0.3)["eager"]
        hide_processes(monkeypatch)
        assert "% busy" in marks("cuda:0", 1024, budget_s=0.3)["eager"]
