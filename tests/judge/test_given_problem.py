"""A candidate gets the problem as its author wrote it: with its strides, its types, its NaNs and its closures."""

import re

import pytest
import torch
from torch import nn

from attempts import LINEAR, Problem, check
from fuselab.pytorch.layout import copy_with_layout, may_overlap, overwrite
from fuselab.pytorch.state import copy_of, state_of
from fuselab.verdicts.wording import told_apart

VIEWS = {
    "sliced": "torch.randn(12, 48)[:, 16:32]",
    "strided": "torch.randn(24, 16)[::2]",
    "transposed": "torch.randn(16, 12).t()",
    "expanded": "torch.randn(12, 16)[:, :1].expand(12, 16)",
    "overlapping": "torch.randn(400)[200:].unfold(0, 16, 4)[:12]",
}


def statuses(rows):
    return {name: row.verdict.status for name, row in rows.items()}


@pytest.mark.parametrize("name", VIEWS)
def test_a_copy_keeps_its_layout_and_can_be_overwritten(name):
    x = eval(VIEWS[name])
    copy = copy_with_layout(x, torch.float64)
    assert (copy.stride(), copy.storage_offset()) == (x.stride(), x.storage_offset()) and copy.float().equal(x)
    assert may_overlap(x) == (name in ("expanded", "overlapping"))
    overwrite(copy, other := eval(VIEWS[name]))
    assert copy.float().equal(other) and not x.equal(other)


@pytest.mark.parametrize("name", ["sliced", "transposed", "expanded"])
def test_an_input_arrives_with_its_strides_in_every_call(name, tmp_path, device):
    problem = Problem("", VIEWS[name], "", "self.fc = nn.Linear(16, 8)", "return self.fc(x).tanh()")
    x = eval(VIEWS[name])
    layout = f"(x.stride(), x.storage_offset()) == {x.stride(), x.storage_offset()}"
    # A dense copy stands in for the memory past an expanded input, which a real kernel would read.
    misread = "x.as_strided(x.shape, (16, 1))" if name != "expanded" else "x if x.is_contiguous() else x.flip(0)"
    texts = {
        "sees_them": problem.candidate(f"assert {layout}; {problem.forward}"),
        "ignores_them": problem.candidate(f"x = {misread}; {problem.forward}"),
    }
    rows = check(tmp_path, problem, texts, "trace=false", f"device={device}")
    assert statuses(rows) == {"eager": "correct", "sees_them": "correct", "ignores_them": "wrong"}
    assert rows["ignores_them"].verdict.cause_kind == "layout" and "strides" in rows["ignores_them"].verdict.cause


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_half_precision_casts_the_model_and_the_real_inputs(precision, dtype, tmp_path, device):
    problem = Problem(
        "",
        "torch.randn(40, 64), torch.randint(0, 40, (30,))",
        "",
        "self.fc = nn.Linear(64, 24); self.bn = nn.BatchNorm1d(24)",
        "return self.bn(self.fc(x))[rows]",
        "x, rows",
    )
    types = f"x.dtype == self.fc.weight.dtype == self.bn.running_var.dtype == {dtype} and rows.dtype == torch.int64"
    in_fp32 = "F.linear(x.float(), self.fc.weight.float(), self.fc.bias.float()).to(x.dtype)"
    texts = {
        "for_halves": problem.candidate(f"assert {types}; return self.bn({in_fp32})[rows]"),
        "broken_in_halves": problem.candidate("return self.bn(self.fc(x))[rows] * (1 if x.itemsize == 4 else 0.8)"),
    }
    rows = check(tmp_path, problem, texts, f"precision={precision}", "trace=false", f"device={device}")
    assert statuses(rows) == {"eager": "correct", "for_halves": "correct", "broken_in_halves": "wrong"}
    assert {row.precision for row in rows.values()} == {precision}


def test_a_model_in_bf16_is_labelled_so_and_a_result_that_it_keeps_in_fp32_is_held_to_that(tmp_path):
    problem = Problem(
        "",
        "torch.rand(16, 512).bfloat16()",
        "",
        "self.gain = nn.Parameter(torch.ones(512))",
        "return x * self.gain.to(x.dtype), x.float().sum(1)",
    )
    texts = {
        "same": problem.candidate(f"assert self.gain.dtype == torch.float32; {problem.forward}"),
        "short_sum": problem.candidate("return x * self.gain.to(x.dtype), x.sum(1).float()"),
    }
    rows = check(tmp_path, problem, texts, "timed=false")
    assert statuses(rows) == {"eager": "correct", "same": "correct", "short_sum": "wrong"}
    assert {row.precision for row in rows.values()} == {"bf16"}


HOLDS_A_NAN = "torch.randn(24, 40).index_put_((torch.tensor(2), torch.tensor(7)), torch.tensor(torch.nan))"


@pytest.mark.parametrize(
    ("inputs", "forward", "wrong"),
    [
        (HOLDS_A_NAN, "return x.amax(1)", "return x.nan_to_num(-9).amax(1)"),
        (HOLDS_A_NAN, "return x / x.sum()", "return x / x.mean()"),
        ("torch.randn(24, 40)", "return x.masked_fill(x < 2, -torch.inf).softmax(1)", "return x.softmax(1)"),
    ],
    ids=["in one row", "it reaches every output", "wholly masked rows"],
)
def test_a_nan_that_belongs_to_the_problem_is_judged(inputs, forward, wrong, tmp_path):
    problem = Problem("", inputs, "", "pass", forward)
    rows = check(tmp_path, problem, {"same": problem.candidate(), "wrong": problem.candidate(wrong)}, "trace=false")
    assert statuses(rows) == {"eager": "correct", "same": "correct", "wrong": "wrong"}
    assert ("drops a NaN" in rows["wrong"].verdict.cause) == ("nan_to_num" in wrong)


def test_a_reference_with_no_finite_output_is_not_judged(tmp_path):
    problem = LINEAR._replace(forward="return (-self.fc(x).abs() - 1).log()")
    verdict = check(tmp_path, problem, {"same": problem.candidate()}, "timed=false")["same"].verdict
    assert verdict.status == "unjudged" and "not finite" in verdict.cause


class Keeper(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.fc = fc = nn.Linear(3, 3)
        hidden, shift = nn.Linear(3, 3), torch.randn(3)
        self.steps = {
            "self": [lambda x: self.fc(x)],
            "layer": [lambda x: fc(x)],
            "default": [lambda x, layer=fc: layer(x)],
            "unregistered": [lambda x: hidden(x) + shift],
            "plain list": [hidden],
            "hook": [fc],
        }[how]
        if how == "hook":
            fc.register_forward_hook(lambda _, __, y: y @ fc.weight)

    def forward(self, x):
        return self.steps[0](x)


@pytest.mark.parametrize("how", ["self", "layer", "default", "unregistered", "plain list", "hook"])
def test_a_copy_of_a_model_shares_nothing_with_it(how, no_grad):
    model, x = Keeper(how), torch.randn(2, 3)
    expected, copy = model(x), copy_of(model, torch.float64)
    for tensor in state_of(model).values():
        tensor.zero_()
    torch.testing.assert_close(copy(x.double()).float(), expected)


def test_a_model_with_a_closure_or_a_top_level_tensor_is_judged(tmp_path):
    problem = LINEAR._replace(
        sizes=f"{LINEAR.sizes}\nMIX = torch.eye(hidden_size).flip(0)",
        setup=f"{LINEAR.setup}; shift = torch.randn(hidden_size); self.block = lambda x: self.fc(x) + shift",
        forward="return self.block(x).tanh() @ MIX",
    )
    texts = {"same": problem.candidate(), "no_tanh": problem.candidate("return self.block(x) @ MIX")}
    rows = check(tmp_path, problem, texts, "timed=false")
    assert statuses(rows) == {"eager": "correct", "same": "correct", "no_tanh": "wrong"}
    assert re.search("tanh.* left out", rows["no_tanh"].verdict.cause)


def test_a_model_that_passes_its_operands_by_keyword_is_judged(tmp_path):
    problem = LINEAR._replace(forward="return F.linear(input=x, weight=self.fc.weight, bias=self.fc.bias)")
    verdict = check(tmp_path, problem, {"same": problem.candidate()}, "timed=false")["same"].verdict
    assert verdict.status == "correct" and "wide 1e4" in {check.trial for check in verdict.checks}


def test_an_error_never_reads_the_same_as_its_limit():
    assert told_apart(2.4e-6, 1.1e-6) == ("2.4e-06", "1.1e-06")
    assert told_apart(2.4312e-6, 2.4291e-6) == ("2.431e-06", "2.429e-06")
