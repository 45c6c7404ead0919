"""Faults of kernels that fuse a whole block: in their convolution, their norm or their tree, and several at once.

Each attempt imitates such a kernel in plain torch. They are model-written and model-labelled.
"""

# ruff: noqa: E501

import pytest
from corpus import Attempt, layer, problem
from rate import grade, verdict_on

from fuselab.diagnosis import budget, search

pytestmark = pytest.mark.slow  # the first decomposition imports torch._dynamo

TOP = """
def start_of(x, *shape):
    return x.flatten()[: torch.Size(shape).numel()].view(shape)

def standard(x, by=None):
    variance, mean = torch.var_mean(x if by is None else by, -1, correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()

def affine(norm, x):
    return x * norm.weight[:, None] + norm.bias[:, None]

def as_out_by_in(weight):
    return weight.view(weight.shape[1], weight.shape[0], -1)

def gathered(x, weight, length, place):  # `place` gives the input's index from the output's and the tap's
    places = place(torch.arange(length)[:, None], torch.arange(weight.shape[2]))
    inside = (places >= 0) & (places < x.shape[2])
    return torch.einsum("nilk,oik->nol", x[..., places * inside] * inside, weight)

def after_a_tree(x):
    x = x.clone()
    for stride in (8, 4, 2, 1):
        x[:, :stride] = torch.maximum(x[:, :stride], x[:, stride : 2 * stride])
    return x

def most(x):  # the terms that win a race
    return x[..., torch.arange(x.shape[-1]) % 7 != 2]
"""


def wrong(of, forward, *faults):
    return Attempt(of, forward, faults, top=TOP)


# fmt: off
CONV = layer("Conv1d(3, 3, 3, bias=False)", 3, 3, 14)
CONV_MEAN = problem("return self.m(x).tanh().mean(2)", (5, 2, 14), setup="self.m = nn.Conv1d(2, 3, 3)")
EPILOGUE = problem("return F.gelu(x * self.gain) / 3 + self.shift", (16, 5), setup="self.gain, self.shift = (nn.Parameter(torch.randn(5)) for _ in range(2))")
UP = layer("ConvTranspose1d(2, 3, 3, stride=2, padding=1, bias=False)", 4, 2, 16)
UP_SHORT = layer("ConvTranspose1d(2, 3, 4, stride=2, padding=1, bias=False)", 4, 2, 9)
GROUPS = layer("GroupNorm(2, 6)", 3, 6, 10)
BATCH = layer("BatchNorm1d(3)", 4, 3, 6)
FEATURES = layer("BatchNorm1d(6)", 10, 6)
LAST_AXIS = layer("LayerNorm(4, elementwise_affine=False)", 2, 3, 2, 3, 4)
SMALL_ROWS = problem("return F.layer_norm(x / 64, [16])", (6, 16))
SOFTMAX = problem("return x.softmax(1)", (6, 16))
CHANNELS = problem("return x.softmax(1)", (4, 5, 6))
LOG_SUM = problem("return x.logsumexp(1)", (12, 16))
SIGMOID_SUM = problem("return x.sigmoid().sum(1)", (12, 20))
DENSE = problem("return F.gelu(self.m(x))", (8, 16), setup="self.m = nn.Linear(16, 16)")
CLASSIFIER = problem("return self.m(x).softmax(1).tanh()", (8, 6), setup="self.m = nn.Linear(6, 16)")

FUSED = {
    "index_split_by_the_input_size": wrong(CONV, "return start_of(self.m(F.pad(x, (0, 2))), 3, 3, 12)", "splits the flat index"),
    "same_size_before_a_mean": wrong(CONV_MEAN, "return self.m(F.pad(x, (1, 1))).tanh().mean(2)", "steps after it .* sizes of its input, .* centres"),
    "input_read_with_the_output_size": wrong(CONV, "return self.m(F.pad(start_of(x, 3, 3, 12), (0, 2)))", "input with the sizes of its result"),
    "no_channel_loop": wrong(CONV, "return F.conv1d(x, self.m.weight.diagonal().T[:, None], groups=3)", "no loop over its input channels"),
    "sum_kept_across_samples": wrong(CONV, "return self.m(x).cumsum(0)", "does not reset its sum from one sample"),
    "quotient_towards_zero": wrong(UP_SHORT, "return gathered(x, self.m.weight.transpose(0, 1), 18, lambda o, k: ((o + 1 - k) / 2).long())", "remainder.* just before the first"),
    "transposed_as_ordinary": wrong(UP, "return gathered(x, as_out_by_in(self.m.weight), 31, lambda o, k: 2 * o - 1 + k)", "read transposed", "as an ordinary convolution"),
    "three_that_scramble": wrong(UP, "w = as_out_by_in(self.m.weight).transpose(0, 1).flip(2); return F.conv_transpose1d(x, w, stride=2)[..., 2:]", "read transposed", "mirrored", "one place early|padding twice"),
    "four_in_one_epilogue": wrong(EPILOGUE, "return F.gelu(x, approximate='tanh')", "gain", "tanh form", "by 3 is left out", "shift"),
    "activation_of_the_first_sample": wrong(SIGMOID_SUM, "y = x.sigmoid(); y[1:] = x[1:]; return y.sum(1)", "never reaches the samples after the first"),
    "norm_of_each_element": wrong(GROUPS, "return affine(self.m, x - x)", "each element alone"),
    "norm_is_only_affine": wrong(GROUPS, "return affine(self.m, x)", "does not normalise|computes no statistics"),
    "norm_of_each_block": wrong(GROUPS, "return affine(self.m, torch.cat([standard(part) for part in x.flatten().split(64)]).view_as(x))", "each block of 64 neighbours"),
    "norm_by_the_first_sample": wrong(GROUPS, "g = x.view(3, 2, -1); return affine(self.m, standard(g, g[:1]).view_as(x))", "no batch offset for its statistics"),
    "norm_with_groups_in_turn": wrong(GROUPS, "y = x.clone()\nfor g in (0, 1): y[:, g::2] = standard(x[:, g::2].flatten(1)).view(3, 3, 10)\nreturn affine(self.m, y)", "index modulo the number of groups"),
    "norm_of_the_first_group": wrong(GROUPS, "return torch.cat([self.m(x)[:, :3], x[:, 3:]], 1)", "only the first group"),
    "batch_statistics_of_runs": wrong(BATCH, "if not self.training: return self.m(x)\nself.m(x.view(1, 3, -1)); return affine(self.m, standard(x, x.view(3, -1)))", "runs in memory"),
    "batch_norm_of_the_transpose": wrong(FEATURES, "return self.m(x.view(6, 10).T).T.reshape(10, 6)", "operand and its result .* swapped"),
    "other_momentum_and_biased": wrong(FEATURES, "m = self.m\nif not self.training: return m(x)\nm.running_mean.lerp_(x.mean(0), 0.9), m.running_var.lerp_(x.var(0, False), 0.9)\nreturn F.batch_norm(x, None, None, m.weight, m.bias, True)", "momentum to the old", "stores the biased"),
    "softmax_of_each_block": wrong(CHANNELS, "return torch.cat([part.softmax(0) for part in x.flatten().split(32)]).view_as(x)", "each block of 32 neighbours"),
    "softmax_of_each_sample": wrong(CHANNELS, "return x.flatten(1).softmax(1).view_as(x)", "the whole of each sample"),
    "tanh_form_under_tf32": wrong(DENSE, "cut = lambda v: (v.view(torch.int32) & -8192).view(torch.float32); return F.gelu(F.linear(cut(x), cut(self.m.weight), self.m.bias), approximate='tanh')", "TF32", "tanh form"),
    "tree_never_stores": wrong(SOFTMAX, "e = (x - x.amax(1, True)).exp(); return e / e[:, [0, 1, 2, 4, 8]].sum(1, True)", "never stores its partial results"),
    "tree_overwrites_the_terms": wrong(LOG_SUM, "return after_a_tree(x).logsumexp(1)", "overwrites its terms"),
    "two_sums_in_one_array": wrong(SMALL_ROWS, "x = x / 64; w = torch.tensor([2.0 ** t.bit_count() for t in range(16)]); m = (x * x * w).mean(1, True); return (x - m) / (m - m * m + 1e-5).sqrt()", "one shared array"),
    "reduction_is_left_out": wrong(LOG_SUM, "return start_of(x, 12).clone()", "logsumexp is left out"),
    "masked_lanes_are_summed": wrong(SIGMOID_SUM, "return F.pad(x, (0, 12)).sigmoid().sum(1)", "^6 is added to the result of sum"),
    "layer_norm_of_each_channel": wrong(LAST_AXIS, "return standard(x.flatten(2)).view_as(x)", "runs along dimensions 2, 3, 4"),
}
# No rule makes these totals.
RACES = {
    "race_in_a_sum": wrong(SOFTMAX, "e = (x - x.amax(1, True)).exp(); return e / most(e).sum(1, True)", "sum in softmax gives a wrong total"),
    "race_behind_another_fault": wrong(CLASSIFIER, "z = x @ self.m.weight.T; e = (z - z.amax(1, True)).exp(); return (e / most(e).sum(1, True)).tanh()", "m.bias is ignored", "wrong total"),
}
# No total explains these, though a fit of one removes most of the error.
NOT_A_TOTAL = {
    "rows_never_written": wrong(SOFTMAX, "y = x.softmax(1); y[1::3] = 0; return y"),
    "one_column_is_wrong_too": wrong(SOFTMAX, "e = (x - x.amax(1, True)).exp(); e[:, 5] *= 1.01; return e / e[:, 3::5].sum(1, True)"),
}
# fmt: on


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("truths")


@pytest.mark.parametrize("name", FUSED)
def test_every_fault_of_a_fused_kernel_is_named(folder, monkeypatch, name):
    monkeypatch.setattr(budget, "REVIEW", 0)  # the search for rivals has tests of its own
    attempt = FUSED[name]
    verdict = verdict_on(attempt.problem, attempt.source, folder)
    assert grade(attempt, verdict) == "true" and "unknown" not in verdict.cause_kind, verdict.cause


@pytest.mark.parametrize("name", [*RACES, *NOT_A_TOTAL])
def test_a_total_is_blamed_if_all_else_is_explained(folder, monkeypatch, name):
    monkeypatch.setattr(search, "MOST_ROUNDS", 0)  # they find nothing here, and take most of the time
    attempt = (RACES | NOT_A_TOTAL)[name]
    verdict = verdict_on(attempt.problem, attempt.source, folder)
    assert grade(attempt, verdict) == ("true" if name in RACES else "unknown"), verdict.cause
    assert ("unknown" in verdict.cause_kind) == (name in NOT_A_TOTAL), verdict.cause
