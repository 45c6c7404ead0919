"""A costly case is searched at a smaller size first, and what is found there must hold at its own."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from attempts import Problem, check
from cases import built_in_case
from fuselab.run import explainer

pytestmark = pytest.mark.slow  # the first decomposition imports torch._dynamo

SCALED = Problem(
    "rows, width = 512, 256", "torch.randn(rows, width)", "", "pass", "return (x.tanh() * 3).relu() + x.sigmoid()"
)
SWAPPED = "(x.sigmoid() * 3).relu() + x.sigmoid()"
NO_RELU = "x.tanh() * 3 + x.sigmoid()"


def test_a_large_step_between_small_inputs_and_outputs_makes_a_case_costly():
    case, truth = built_in_case(device="cuda:0"), SimpleNamespace(flops=1e6, bytes=1e6)
    assert not explainer._is_costly(case, truth)
    assert explainer._is_costly(replace(case, largest_step=2**26), truth)


def test_a_cause_from_a_smaller_size_is_named_only_if_it_holds_at_the_full_one(tmp_path, monkeypatch):
    monkeypatch.setattr(explainer, "COSTLY_ON_A_CPU", explainer._Work(flops=0, bytes=0))
    texts = {
        "everywhere": SCALED.candidate(f"return {SWAPPED}"),
        "only_large": SCALED.candidate(f"return {SWAPPED} if len(x) == 512 else (x.tanh() * 3).relu() + x.sigmoid()"),
        "misleading": SCALED.candidate(f"return {SWAPPED} if len(x) == 512 else {NO_RELU}"),
    }
    rows = check(tmp_path, SCALED, texts, "timed=false", "mode=eval")
    led, unled, misled = (rows[name].verdict for name in texts)
    assert led.cause == unled.cause == misled.cause and led.cause_kind == "operation"
    assert led.diagnosis.tried < unled.diagnosis.tried / 2
