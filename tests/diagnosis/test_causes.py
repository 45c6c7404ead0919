"""Each kind of candidate gets its status and its cause, on models that the judge has no table for."""

import re

import pytest

from attempts import ATTENTION, CONV, LINEAR, MLP, check

L, M, C, A = LINEAR.candidate, MLP.candidate, CONV.candidate, ATTENTION.candidate
OWN_WEIGHTS = (
    "self.w = nn.Parameter(torch.randn(hidden_size, input_size)); self.b = nn.Parameter(torch.zeros(hidden_size))"
)
FOUR = "; ".join(f"self.{name} = nn.Parameter(torch.randn({shape}))" for name, shape in (("p", "width, width"), ("q", "width"), ("r", "width, width"), ("s", "width")))  # fmt: skip
TWO_LAYERS = "return F.linear(F.gelu(F.linear(x, self.{}, self.{})), self.{}, self.{}) + x"
NORM = """
z, bn = self.conv(x), self.bn
mean, var, n = bn.running_mean, bn.running_var, z.numel() // 8
if self.training:
    mean, var = z.mean((0, 2, 3)), {variance}
    bn.running_mean, bn.running_var = bn.running_mean.lerp(mean, 0.1), bn.running_var.lerp({stored}, 0.1)
y = (z - mean[:, None, None]) / (var[:, None, None] + bn.eps).sqrt()
return torch.relu({affine}) * self.gain
"""


def norm(variance="z.var((0, 2, 3), correction=0)", stored="var * n / (n - 1)", affine="y * bn.weight[:, None, None] + bn.bias[:, None, None]"):  # fmt: skip
    return C(NORM.format(variance=variance, stored=stored, affine=affine))


def extension(body, call, when="top"):
    """They all have one name. Without torch's headers each builds in seconds."""
    source = f'#include <Python.h>\\nextern "C" void triple(float* y, long n) {{ {body} }}'
    load = f"library = ctypes.CDLL(load_inline('same', '{source}', is_python_module=False, no_implicit_headers=True))"
    forward = f"{load * (when == 'call')}; y = torch.empty(len(x), 24).copy_(torch.tanh(self.fc(x))); library.triple(ctypes.c_void_p(y.data_ptr()), ctypes.c_long({call})); return y"
    top = f"import ctypes\nfrom torch.utils.cpp_extension import load_inline\n{load * (when == 'top')}"
    return L(forward.removeprefix("; "), top=top).replace("SEMICOLON", ";")


TRIPLE = "while (n--) y[n] *= 3 SEMICOLON"
# fmt: off
CASES = {
    LINEAR: {
        "reordered": (L("return 3 - 6 / (1 + torch.exp(2 * torch.addmm(self.fc.bias, x, self.fc.weight.T)))"), "correct", ""),
        "renamed": (L("return 3 * torch.tanh(x @ self.w.T + self.b)", setup=OWN_WEIGHTS), "correct", ""),
        "stored_transposed": (L("return 3 * torch.tanh(x @ self.w + self.b)", setup="self.w = torch.randn(input_size, hidden_size); self.b = torch.randn(1, hidden_size)"), "correct", ""),
        "packs_on_first_call": (L("self.t = self.fc.weight.T.clone() if self.t is None else self.t; return 3 * torch.tanh(x @ self.t + self.fc.bias)", more="self.t = None"), "correct", ""),
        "packs_in_constructor": (L("return 3 * torch.tanh(x @ self.t / 2 + self.b)", setup=OWN_WEIGHTS, more="nn.init.normal_(self.w); self.t = 2 * self.w.T"), "correct", ""),
        "noisy": (L(top="batch_size = hidden_size = 2\nprint('hello')\ndef get_inputs():\n    return []"), "correct", ""),
        "fenced": (f"Here it is:\n```bash\npip install it\n```\n```python\n{L()}```\nUse it so:\n```python\nModelNew(1)(2)\n```\n", "correct", ""),
        "reuses_its_output": (L("return torch.mul(torch.tanh(self.fc(x)), 3, out=self.y)", more="self.y = torch.empty(19, 24)"), "correct", ""),
        "resizes_its_output": (L("return torch.mul(torch.tanh(self.fc(x)), 3, out=torch.empty(1).resize_(19, 24))"), "correct", ""),
        "sets_flags": (L(top="torch.set_num_threads(1)\ntorch.set_default_dtype(torch.float32)\ntorch.set_grad_enabled(True)"), "correct", ""),
        "extension": (extension(TRIPLE, "y.numel()"), "correct", ""),
        "builds_on_first_call": (extension(TRIPLE, "y.numel()", "call"), "correct", ""),
        "extension_without_factor": (extension("", "0"), "wrong", "multiplication by 3 is left out"),
        "overruns": (extension(TRIPLE, "y.numel() + 2"), "wrong", r"out of bounds, 8 bytes past .* \[19, 24\]"),
        "does_not_compile": (extension("threadIdx SEMICOLON", "0"), "build_failed", "threadIdx.* was not declared"),
        "fails_verbosely": (extension("threadIdx SEMICOLON", "0").replace("no_implicit", "verbose=True, no_implicit"), "build_failed", "threadIdx.* was not declared"),
        "transposed": (L("return 3 * torch.tanh(x @ self.fc.weight.view(70, 24) + self.fc.bias)"), "wrong", "fc.weight is read transposed"),
        "two_mistakes": (L("return torch.tanh(x @ self.fc.weight.T)"), "wrong", "fc.bias is ignored.*, and that the multiplication by 3 is left out"),
        "short_sum": (L("return 3 * torch.tanh(x[:, :64] @ self.fc.weight[:, :64].T + self.fc.bias)"), "wrong", "drops the last 6 of its 70 terms"),
        "wrong_order": (L("return torch.tanh(3 * self.fc(x))"), "wrong", "tanh comes after the multiplication by 3"),
        "last_rows": (L("y = 3 * torch.tanh(self.fc(x)); y[16:] = 0; return y"), "wrong", "never writes rows 16 to 18, past the last whole tile of 16, which it leaves at zero"),
        "one_column": (L("y = 3 * torch.tanh(self.fc(x)); y[:, 5] = torch.nan; return y"), "wrong", "column 5, all unwritten or not finite"),
        "other_function": (L("return 3 * torch.sin(self.fc(x))"), "wrong", "cause is unknown, and the error is spread"),
        "bf16_operands": (L("return 3 * torch.tanh(F.linear(x.bfloat16().float(), self.fc.weight.bfloat16().float(), self.fc.bias))"), "wrong", "rounded to bf16.* meets the lower precision bf16"),
        "bf16_weight": (L("return 3 * torch.tanh(F.linear(x, self.fc.weight.bfloat16().float(), self.fc.bias))"), "wrong", "second operand rounded to bf16"),
        "rounds_twice": (L("return 3 * torch.tanh(((x.half() @ self.fc.weight.half().T) + self.fc.bias.half()).float())"), "wrong", "The cause is that .*lower precision"),
        "half": (L("return (3 * torch.tanh(self.fc(x.half()))).float()", more="self.half()"), "wrong", "lower precision fp16"),
        "zeros": (L("return x.new_zeros(19, 24)", setup="pass"), "wrong", "output is all 0"),
        "remembers": (L("self.y = 3 * torch.tanh(self.fc(x)) if self.y is None else self.y; return self.y.clone()", more="self.y = None"), "wrong", "stale"),
        "remembers_by_address": (L("return SEEN.setdefault((id(self), x.data_ptr(), x._version), 3 * torch.tanh(self.fc(x)))", top="SEEN = {}", more="SEEN[self] = 0"), "wrong", "stale"),
        "remembers_by_value": (L("return self.seen.setdefault(x.sum().item(), 3 * torch.tanh(self.fc(x)))", more="self.seen = {}"), "wrong", "cached"),
        "leaves_a_thread": (L("y, z = torch.zeros(19, 24), 3 * torch.tanh(self.fc(x)); self.n += 1; threading.Timer(0.005, y.copy_, [z]).start() if self.n > 3 else y.copy_(z); return y", more="self.n = 0"), "wrong", "another thread"),
        "scribbles": (L("y = 3 * torch.tanh(self.fc(x)); x[0] = 0; return y"), "wrong", "changed its input"),
        "drifts": (L("self.n += 1; return 3 * torch.tanh(self.fc(x)) + (self.n > 20)", more="self.n = 0"), "wrong", "call 21 "),
        "hidden_weights": (L("return 3 * torch.tanh(self.f(x))", more="w = torch.randn(hidden_size, input_size); self.f = lambda x: x @ w.T"), "unjudged", "random values of its own"),
        "folds_in_place": (L("return 3 * torch.tanh(F.linear(x / 2, self.fc.weight, self.fc.bias))", more="self.fc.weight.data.mul_(2)"), "unjudged", "change them in place"),
        "packed_together": (L("return 3 * torch.tanh(x @ self.p[:-1] + self.p[-1])", setup="self.p = nn.Parameter(torch.zeros(71, 24))"), "unjudged", "None of its tensors matches .*fc.weight"),
        "slows_the_baseline": (L(top="plain = F.linear\ndef slow(*a):\n    return plain(*a)\nF.linear = slow"), "invalid", "replaces torch.nn.functional.linear"),
        "aborts": (L("os.abort()"), "crashed", "SIGABRT"),
        "hangs": (L("time.sleep(600)"), "timeout", "timeout_s=2"),
        "prose": ("Certainly! Here is a faster kernel.", "invalid", "syntax error.* line 1"),
        "no_class": (LINEAR.reference, "invalid", "no class ModelNew"),
        "no_package": (L(top="import not_a_package"), "invalid", "not installed.*not_a_package"),
        "other_arguments": (L().replace("self, input_size,", "self,"), "invalid", "get_init_inputs"),
    },
    MLP: {
        "nested": (M("return self.net(x) + x", setup="self.net = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))"), "correct", ""),
        "unnamed_in_order": (M(TWO_LAYERS.format(*"pqrs"), setup=FOUR), "correct", ""),
        "unnamed_out_of_order": (M(TWO_LAYERS.format(*"rspq"), setup=FOUR), "unjudged", "ambiguous.*mapping="),
        "unnamed_without_residual": (M(TWO_LAYERS.format(*"pqrs")[:-4], setup=FOUR), "wrong", "addition of the residual is left out"),
        "square_own_layout": (M("return self.down(F.gelu(x @ self.w + self.b)) + x", setup="self.down = nn.Linear(width, width); self.w = torch.randn(width, width); self.b = torch.randn(width)"), "unjudged", r"mapping=\[w:up.weight.T\]"),
        "tanh_gelu": (M("return self.down(F.gelu(self.up(x), approximate='tanh')) + x"), "wrong", "tanh form of GELU"),
        "no_gelu": (M("return self.down(self.up(x)) + x"), "wrong", "gelu is left out"),
    },
    CONV: {
        "by_hand": (norm(), "correct", ""),
        "greek": (C("z = F.conv2d(x, self.weight, self.bias); return torch.relu(F.batch_norm(z, self.mean, self.var, self.gamma, self.beta, self.training)) * self.gain[:, None, None]",
                    setup="self.beta, self.gain, self.gamma, self.bias = (nn.Parameter(torch.randn(8)) for _ in range(4)); self.weight = nn.Parameter(torch.randn(8, channels, 3, 3)); self.register_buffer('var', torch.ones(8)); self.register_buffer('mean', torch.ones(8))"), "correct", ""),
        "no_affine": (norm(affine="y"), "wrong", "affine step, bn.weight and bn.bias"),
        "no_bias": (C("return torch.relu(self.bn(F.conv2d(x, self.conv.weight))) * self.gain"), "wrong", "conv.bias is ignored"),
        "stores_biased": (norm(stored="var"), "wrong", "biased variance in running_var"),
        "one_pass": (norm(variance="(z * z).mean((0, 2, 3)) - z.mean((0, 2, 3)) ** 2"), "wrong", r"E\[z\^2\] - E\[z\]\^2"),
        "clamps_large_inputs": (C("return torch.relu(self.bn(self.conv(x.clamp(max=100.99)))) * self.gain"), "wrong", "cause is unknown.* offset input"),
        "always_eval": (C("return torch.relu(self.bn.eval()(self.conv(x))) * self.gain"), "wrong", "wrong mode.* running statistics"),
        "always_training": (C("return torch.relu(self.bn.train()(self.conv(x))) * self.gain"), "wrong", "wrong mode.* batch's statistics"),
        "mirrored": (C("return torch.relu(self.bn(F.conv2d(x, self.conv.weight.flip(2, 3), self.conv.bias))) * self.gain"), "wrong", "mirrored"),
    },
    ATTENTION: {
        "same": (A(), "correct", ""),
        "naive_softmax": (A("s = (a @ b) * scale; return a.exp() / a.exp().sum(1, True), s.masked_fill(mask, -torch.inf)"), "wrong", "does not subtract the maximum"),
        "other_axis": (A("s = (a @ b) * scale; return a.softmax(0), s.masked_fill(mask, -torch.inf)"), "wrong", "softmax runs along dimension 0"),
        "unmasked": (A("s = (a @ b) * scale; return a.softmax(1), s"), "wrong", "masked_fill is left out.* output 1"),
        "one_output": (A("return ((a @ b) * scale).softmax(1)"), "wrong", "returns 1 tensors, and not 2"),
    },
}
# fmt: on


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    found = {}

    def checked(problem):
        if problem not in found:
            texts = {name: text for name, (text, _, _) in CASES[problem].items()}
            found[problem] = check(tmp_path_factory.mktemp("check"), problem, texts, "timeout_s=2")
        return found[problem]

    return checked


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        pytest.param(p, name, id=name, marks=pytest.mark.slow if p in (LINEAR, CONV) else ())
        for p in CASES
        for name in CASES[p]
    ],
)
def test_each_kind_gets_its_status_and_cause(checked, problem, name):
    _, status, cause = CASES[problem][name]
    row = checked(problem)[name]
    assert (row.verdict.status, bool(re.search(cause, row.verdict.cause))) == (status, True), row.verdict.cause
    assert bool(row.timing and row.timing.baseline_ms) == (status == "correct")


@pytest.mark.slow
def test_the_kernelbench_verdict_differs_from_ours_both_ways(checked):
    verdicts = [checked(CONV)["no_affine"].verdict, checked(LINEAR)["renamed"].verdict]
    assert [(verdict.status, verdict.passes_allclose) for verdict in verdicts] == [("wrong", True), ("correct", False)]


@pytest.mark.slow
def test_a_traceback_has_the_candidates_frames_and_none_of_ours(checked):
    detail = checked(LINEAR)["no_package"].verdict.detail
    assert re.findall(r'File ".*/(.*)", line', detail) == ["no_package.py"] and "import not_a_package" in detail


@pytest.mark.slow
def test_only_a_lower_precision_is_said_to_meet_a_class(checked):
    rows = checked(LINEAR)["bf16_operands"], checked(LINEAR)["half"], checked(CONV)["stores_biased"]
    assert [row.verdict.meets for row in rows] == ["bf16", "fp16", None]


def test_a_lower_class_is_judged_and_timed_against_its_own_baseline(tmp_path):
    widened = "z = F.linear(x.float(), self.fc.weight.float(), self.fc.bias.float())"
    texts = {
        "bf16_operands": LINEAR.candidate(f"{widened}; return (torch.tanh(z) * 3).bfloat16()"),
        "two_mistakes": CASES[LINEAR]["two_mistakes"][0],
    }
    rows = check(tmp_path, LINEAR, texts, "precision=bf16")
    assert {name: row.verdict.status for name, row in rows.items()} == {
        "eager": "correct",
        "bf16_operands": "correct",
        "two_mistakes": "wrong",
    }
    assert {row.precision for row in rows.values()} == {"bf16"} and rows["eager"].verdict.checks[0].error.norm > 1e-4


def test_a_stated_mapping_settles_what_was_ambiguous(tmp_path):
    texts = {name: CASES[MLP][name][0] for name in ("unnamed_out_of_order", "square_own_layout")}
    rows = check(tmp_path, MLP, texts, "mapping=[r:up.weight,s:up.bias,w:up.weight.T]")
    assert {row.verdict.status for row in rows.values()} == {"correct"}
