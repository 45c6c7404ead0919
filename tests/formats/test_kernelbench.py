"""The `kernelbench` column is what KernelBench's own test would say, also where that is not sensible."""

import pytest

from attempts import LINEAR, Problem, check

L = LINEAR.candidate


def plain(inputs, forward, setup="pass"):
    return Problem("", inputs, "", setup, forward)


HALF = plain("torch.rand(8, 8).half()", "return x * 2")
SLICED = plain("torch.rand(8, 8)[:, :4]", "return x * 2")
IN_EVAL_MODE = plain("torch.rand(9, 4)", "return self.bn(x)", "self.bn = nn.BatchNorm1d(4); self.eval()")
SCALED = LINEAR._replace(sizes=f"{LINEAR.sizes}\nGAIN = 3", forward="return self.fc(x) * GAIN")
TRITON = "if False:\n    import triton"
# By name: the reference, the precision, and for each candidate its text and whether it passes.
CASES = {
    "a half input arrives as float32": (
        HALF,
        "fp32",
        [
            (HALF.candidate("assert x.dtype == torch.float32; return x * 2"), True),
            (HALF.candidate("return (x * 2).half()"), False),
        ],
    ),
    "fp16 casts models and inputs": (LINEAR, "fp16", [(L(f"assert x.dtype == torch.half; {LINEAR.forward}"), True)]),
    "indices become floats": (plain("torch.arange(4)", "return torch.ones(4)[x]"), "fp32", [(None, False)]),
    "whole numbers that may be floats": (plain("torch.arange(4)", "return x * 2"), "fp32", [(None, True)]),
    "a tuple": (plain("torch.rand(4)", "return x, x * 2"), "fp32", [(None, False)]),
    "a NaN": (plain("torch.randn(9)", "return x.log()"), "fp32", [(None, False)]),
    "a dropout layer stays on": (
        plain("torch.rand(99)", "return self.drop(x)", "self.drop = nn.Dropout()"),
        "fp32",
        [(None, False)],
    ),
    "so does a call of dropout": (plain("torch.rand(99)", "return F.dropout(x)"), "fp32", [(None, False)]),
    "a slice arrives dense": (SLICED, "fp32", [(SLICED.candidate("return x.view(-1).view(8, 4) * 2"), True)]),
    "no mode is set": (
        IN_EVAL_MODE,
        "fp32",
        [(None, True), (IN_EVAL_MODE.candidate(setup="self.bn = nn.BatchNorm1d(4)"), False)],
    ),
    "names, flags and types": (
        SCALED,
        "fp32",
        [
            (SCALED.candidate(top="GAIN = 4"), True),  # it changes the reference too
            (SCALED.candidate(top=f"{TRITON}\nGAIN = 4"), False),
            (SCALED.candidate(top=f"{TRITON}\nGAIN = 3"), True),
            (SCALED.candidate(top=TRITON), False),  # it is given no names
            (SCALED.candidate(top="HERE = __file__"), False),
            (SCALED.candidate(top="assert torch.backends.cudnn.allow_tf32"), True),
            (SCALED.candidate("return (self.fc(x) * 3).double()"), False),
        ],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_its_casts_names_and_comparisons(name, tmp_path):
    problem, precision, attempts = CASES[name]
    texts = {f"c{place}": text or problem.candidate() for place, (text, _) in enumerate(attempts)}
    rows = check(tmp_path, problem, texts, "timed=false", f"precision={precision}")
    assert [rows[name].verdict.passes_allclose for name in texts] == [passes for _, passes in attempts]


@pytest.mark.gpu
def test_models_are_constructed_on_the_host_and_a_plain_attribute_stays_there(tmp_path):
    three = "self.three = torch.full((hidden_size,), 3.0)"
    attempts = {
        "same": L(),
        "draws_on_the_gpu": L(setup="self.fc = nn.Linear(input_size, hidden_size, device='cuda')"),
        "plain_attribute": L("return torch.tanh(self.fc(x)) * self.three", more=three),
    }
    rows = check(tmp_path, LINEAR, attempts, "timed=false", "device=cuda")
    assert {rows[name].verdict.status for name in attempts} == {"correct"}
    assert [rows[name].verdict.passes_allclose for name in attempts] == [True, False, False]


@pytest.mark.slow
def test_a_candidate_that_raises_only_in_eval_mode_passes_there(tmp_path):
    attempts = {
        "eval": LINEAR.candidate(f"assert self.training; {LINEAR.forward}"),
        "always": LINEAR.candidate("1 / 0"),
    }
    rows = check(tmp_path, LINEAR, attempts, "timed=false")
    assert [(rows[name].verdict.status, rows[name].verdict.passes_allclose) for name in attempts] == [
        ("crashed", True),
        ("crashed", False),
    ]
