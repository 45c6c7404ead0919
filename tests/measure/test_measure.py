import itertools
import math
import random
import subprocess
import sys

import pytest

from cases import built_in_case, timed_with
from fuselab.measure import timing
from fuselab.measure.sampling import MAX_ROUNDS, MIN_ROUNDS, interleave
from fuselab.measure.statistics import FEWEST_SAMPLES
from fuselab.measure.stopwatch import Reading, Stopwatch
from fuselab.measure.timing import sample_of
from fuselab.profiling import counters, ptxas
from fuselab.profiling.trace import footprint
from fuselab.variants.registry import VARIANTS
from made_up import row


def sample(costs, noise=0.0, budget_s=1e9):
    now, order, draw = 0.0, [], random.Random(0).uniform

    def sampler(name):
        nonlocal now
        now += costs[name]
        order.append(name)
        return draw(1 - noise, 1 + noise)

    found = interleave({name: lambda name=name: sampler(name) for name in costs}, 0.005, budget_s, 0, lambda: now)
    return {name: len(samples) for name, samples in found.items()}, order


def test_each_round_has_every_variant_and_the_order_changes():
    counts, order = sample(dict.fromkeys("abc", 1))
    rounds = [tuple(order[start : start + 3]) for start in range(0, len(order), 3)]
    assert set(counts.values()) == {MIN_ROUNDS}
    assert all(sorted(one) == list("abc") for one in rounds) and len(set(rounds)) > 3


def test_sampling_goes_on_until_the_interval_is_tight_or_the_budget_ends():
    assert MIN_ROUNDS < sample({"a": 1}, noise=0.03)[0]["a"] < MAX_ROUNDS
    assert sample({"quick": 1, "slow": 500}, noise=0.5, budget_s=50)[0] == {"quick": 50, "slow": FEWEST_SAMPLES}


def test_a_sample_of_short_calls_leaves_out_those_that_the_host_held_up_and_the_slowest():
    calls = [Reading(8, 0), Reading(9, 0), Reading(10, 0), Reading(70, 0), Reading(30, 0, late=True)]
    assert (sample_of(calls), sample_of(calls[:1]), sample_of(calls[-1:])) == (9, 8, 30)


@pytest.mark.parametrize(("call_ms", "between_flushes"), [(0.1, 2), (3, 1)])
def test_a_short_call_on_a_cpu_follows_one_of_its_own_and_then_the_flush(monkeypatch, call_ms, between_flushes):
    events = []

    def noting(letter):
        return lambda _: events.append(letter)

    def timing_by_no_clock(_, call, expected_launch_ms):
        call()
        return Reading(call_ms, call_ms)

    monkeypatch.setattr(Stopwatch, "time", timing_by_no_clock)
    monkeypatch.setattr(timing, "WARM_S", math.inf)  # a busy machine must not cut the warm-up short
    monkeypatch.setattr(Stopwatch, "flush", lambda _: events.append("|"))
    timed_with(built_in_case(shape=(2, 2, 2)), {"eager": noting("a"), "eager_bf16": noting("b")}, budget_s=1000)
    *spans, _ = "".join(events).split("|")[-8:]
    assert all(len(span) == between_flushes for span in spans)
    assert between_flushes == 1 or all(one[-1] == following[0] for one, following in itertools.pairwise(spans))


FAULTS_OF_A_FIFTH_CALL = """
import resource, sys
from fuselab.measure.stopwatch import stopwatch_for
if sys.argv[1:]:
    stopwatch_for("cpu")
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [bytearray(2**24) for _ in range(6)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
def test_a_process_that_times_a_cpu_does_not_fault_its_freed_memory_in_again():
    command = [sys.executable, "-c", FAULTS_OF_A_FIFTH_CALL]
    plain, timing = (int(subprocess.check_output([*command, *more])) for more in ([], ["timing"]))
    assert timing < plain / 10


def test_gpu_kernels_are_matched_by_launch_and_attributed_by_operator():
    def event(cat, name, ts, dur=0, **args):
        return {"cat": cat, "name": name, "ts": ts, "dur": dur, "args": args}

    events = [
        event("cuda_runtime", "launch", 1, correlation=1),
        event("user_annotation", "eager", 10, 50),
        event("user_annotation", "trace", 10.5, 49),
        event("cpu_op", "aten::addmm", 11, 10),
        event("cpu_instant_event", "[memory]", 12, **{"Bytes": 100, "Device Type": 1}),
        event("cuda_driver", "launch", 13, correlation=2),
        event("cpu_instant_event", "[memory]", 25, **{"Bytes": 50, "Device Type": 1}),
        event("cpu_instant_event", "[memory]", 26, **{"Bytes": 999, "Device Type": 0}),
        event("cuda_runtime", "launch", 30, correlation=3),
        event("cpu_instant_event", "[memory]", 31, **{"Bytes": -100, "Device Type": 1}),
        event("kernel", "the flush", 15, 4, correlation=1),
        event("kernel", "nvjet", 20, 30, correlation=2, grid=[2, 3, 1]),
        event("kernel", "sigmoid", 70, 5, correlation=3),
    ]
    found = footprint(events, VARIANTS["eager"], "cuda")
    assert found.peak_bytes == 150
    assert [(k.name, k.role, k.start_ms, k.blocks) for k in found.kernels] == [
        ("nvjet", "gemm", 0, 6),
        ("sigmoid", "epilogue", 0.05, None),
    ]


def test_the_compilers_report_is_read_by_kernel():
    entry = "Compiling entry function '{}' for 'sm_90a'\n 0 bytes stack frame, {} bytes spill stores\nUsed {}\n"
    found = ptxas.parse(
        entry.format("_Z1ai", 0, "20 registers")
        + entry.format("_Z1bf", 8, "64 registers, used 1 barriers, 512 bytes smem")
    )
    assert {name: tuple(dict(r).values()) for name, r in found.items()} == {
        "a(int)": (20, 0, 0),
        "b(float)": (64, 512, 8),
    }


def test_counters_are_matched_to_rows_by_their_ranges():
    def line(variant, read):
        ranges = "  ".join(
            f'""<default domain>:{name}:none:none""'
            for name in ("sigmoid_residual", "1024x1024x1024", variant, "profile")
        )
        return f'"7 {ranges}","k<1, 2>","{read}"'

    header = '"thread Domain:Push/Pop_Range:PL_Type","Kernel Name","dram__bytes_read.sum"'
    output = "\n".join(
        ["==PROF== Connected", header, '"","","byte"', line("fused", "1,234"), line("other", "5"), line("eager", "n/a")]
    )
    found = counters.parse(output, [row("fused", 1), row("eager", 1)])
    assert [(k.variant, k.kernel, k.values) for k in found] == [
        ("fused", "k<1, 2>", {"dram_read_bytes": 1234}),
        ("eager", "k<1, 2>", {}),
    ]
