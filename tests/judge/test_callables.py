"""The judge, the diagnosis and the timer work on plain callables, in the caller's process, with torch alone."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from fuselab.diagnosis import cause
from fuselab.judge.contender import Contender
from fuselab.judge.counting import Counter
from fuselab.judge.float64 import compute_truth
from fuselab.judge.judging import judge
from fuselab.judge.policy import Policy
from fuselab.judge.subject import Subject
from fuselab.judge.trials import survey_of, trials_for
from fuselab.judge.truth import InMemory, OnDisk, collect_truths
from fuselab.measure.timing import Timed, TimingPolicy, time_together
from fuselab.verdicts import fold

SWIGLU = Subject(make_model=lambda: lambda a, b: F.silu(a) * b, draw_inputs=lambda: torch.randn(2, 20, 30).unbind())


def verdict_on(kernel, subject=SWIGLU, folder=None):
    policy = Policy()
    compute = partial(compute_truth, subject, policy=policy, precisions=["fp32"], folder=folder)
    truths = collect_truths(trials_for(subject, policy), compute, policy).found
    assert all(isinstance(kept, OnDisk if folder else InMemory) for kept in truths[0].tensors.values())
    findings, wrong = judge(subject, Contender(name="mine", make=lambda _: kernel), truths, policy)
    return fold.verdict_of([*findings, cause.search(subject, wrong, truths)] if wrong else findings)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_function_is_judged_and_its_mistake_named(on_disk, tmp_path):
    folder = tmp_path if on_disk else None
    assert verdict_on(lambda a, b: a * torch.sigmoid(a) * b, folder=folder).status == "correct"
    wrong = verdict_on(lambda a, b: a * b, folder=folder)
    assert (wrong.status, wrong.cause_kind) == ("wrong", "omission") and "silu" in wrong.cause


def test_a_buffer_that_is_called_output_is_still_a_buffer():
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("output", torch.zeros(3))

        def forward(self, x):
            return x * 2

    verdict = verdict_on(lambda x: x + x, Subject(make_model=Counts, draw_inputs=lambda: [torch.randn(40)]))
    assert verdict.status == "correct" and [check.role for check in verdict.checks[:2]] == ["output", "buffer"]


def test_callables_are_timed_by_turns():
    calls = []
    callables = {name: Timed(partial(calls.append, name)) for name in "ab"}
    measured = time_together(callables, "cpu", TimingPolicy(precision=0.5, budget_s=1, is_warm=True))
    assert len(measured["a"].samples_ms) == len(measured["b"].samples_ms) >= 20 and set(calls[-2:]) == {"a", "b"}


def backward_of_a_linear():
    x, weight = torch.ones(500, 8, requires_grad=True), torch.ones(4, 8, requires_grad=True)
    torch.autograd.grad(F.linear(x, weight), (x, weight), torch.ones(500, 4))


def attention():
    F.scaled_dot_product_attention(torch.ones(1, 2, 4, 8), *torch.ones(2, 1, 2, 300, 8))


@pytest.mark.parametrize(
    ("work", "longest_sum", "flops"),
    [
        (lambda: torch.einsum("ikc,jkc->ij", torch.ones(3, 20, 10), torch.ones(5, 20, 10)), 200, 2 * 3 * 5 * 200),
        (attention, 300, 2 * 2 * (2 * 4 * 300 * 8)),
        (backward_of_a_linear, 500, 3 * (2 * 500 * 8 * 4)),
        (lambda: F.conv2d(torch.ones(1, 6, 5, 5), torch.ones(2, 6, 3, 3)), 54, 2 * 18 * 54),
        (lambda: torch.ones(7, 90).max(1), 90, 0),
        (lambda: torch.ones(7, 90) @ torch.ones(90), 90, 2 * 7 * 90),
        (torch.inference_mode()(lambda: F.linear(torch.ones(3, 90), torch.ones(40, 90))), 90, 2 * 3 * 40 * 90),
        (lambda: F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 80, 8), is_causal=True), 80, 2 * 80 * 80 * 8),
    ],
    ids=["einsum", "attention", "backward", "convolution", "a tuple", "a vector", "inference mode", "causal"],
)
def test_sums_and_operations_are_counted_wherever_they_come_from(work, longest_sum, flops):
    with Counter() as counter:
        work()
    assert (counter.longest_sum, counter.flops) == (longest_sum, flops)


@pytest.mark.parametrize(
    ("model", "shapes", "sums"),
    [
        (torch.nn.TripletMarginLoss, [(6, 300)] * 3, (6 * 300, 0)),
        (partial(torch.nn.RMSNorm, 20), [(3, 8, 20)], (8 * 20, 0)),
        (partial(torch.nn.BatchNorm2d, 2), [(3, 2, 200, 200)], (0, 2**16)),
        (partial(torch.nn.BatchNorm1d, 2), [(100_000, 2)], (0, 100_000)),
    ],
    ids=["a loss", "a norm", "many pixels", "many samples"],
)
def test_the_survey_allows_for_the_longest_loop_that_a_kernel_may_have(model, shapes, sums):
    survey = survey_of(Subject(make_model=model, draw_inputs=lambda: [torch.rand(shape) for shape in shapes]))
    assert (survey.longest_sum, survey.longest_batch_sum) == sums


@pytest.mark.slow
def test_they_need_no_package_beside_torchs_own(tmp_path):
    others = ["numpy", "pydantic", "hydra", "pandas", "psutil", "nvtx", "pynvml"]
    program = f"""
import sys, tempfile, pathlib
sys.modules.update(dict.fromkeys({others}))
sys.path.insert(0, {str(Path(__file__).parent)!r})
import test_callables as tests
tests.test_a_function_is_judged_and_its_mistake_named(True, pathlib.Path(tempfile.mkdtemp(dir=".")))
tests.test_callables_are_timed_by_turns()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
