"""The search names every fault and no other, within its bounds. `rate.py` runs the whole corpus."""

import re
import typing
from pathlib import Path

import corpus
import pytest
import torch
from lookalikes import LOOKALIKES
from rate import ATTEMPTS, grade, verdict_on

from attempts import LINEAR, MLP, Problem
from fuselab.diagnosis import Kind, budget, mistakes, operators, search
from fuselab.diagnosis.graph import list_operators
from fuselab.diagnosis.mistakes import changes
from fuselab.diagnosis.mutant import Original, mutant
from fuselab.judge.counting import Counter
from fuselab.judge.subject import Setup, Subject
from fuselab.verdicts import Result, Status

pytestmark = pytest.mark.slow  # the first decomposition imports torch._dynamo

KINDS = {
    "matmul_overwrites_its_accumulator": "reduction",
    "matmul_stages_tiles_in_half": "precision",
    "bmm_forgets_the_batch_offset_of_b": "indexing",
    "triangle_leaves_out_the_diagonal": "mask",
    "softmax_sum_stays_in_the_first_warp": "reduction",
    "selu_has_no_alpha": "constant",
    "softplus_has_no_threshold": "overflow",
    "swish_skips_the_tail_after_float4": "unwritten",
    "layer_norm_never_broadcasts_its_mean": "reduction",
    "layer_norm_is_unbiased_and_has_no_bias": "omission+statistics",
    "max_pool_ignores_its_dilation": "indexing",
    "minimum_starts_from_zero": "reduction",
    "conv_clamps_at_the_edge": "boundary",
    "cumsum_carries_only_the_previous_block": "scan",
    "masked_cumsum_restarts_and_ignores_the_mask": "scan+omission",
    "triplet_uses_squared_distances": "omission",
    "flash_attention_does_not_rescale": "reduction",
    "shuffle_is_left_out": "layout",
    "lstm_has_its_gates_in_another_order": "order",
    "gru_mixes_the_other_way_round": "operation",
    "matmul_half_accumulator": "precision",
    "matmul_nt_k_loads_unmasked": "mask",
    "matmul_tn_wrong_leading_dimension": "layout",
    "matvec_only_first_warp": "reduction",
    "log_softmax_masked_lanes_zero": "mask",
    "log_softmax_max_not_added_back": "order",
    "rms_norm_channels_assumed_contiguous": "indexing",
    "layer_norm_last_axis_only": "indexing",
    "frobenius_root_per_block": "reduction",
    "kl_mean_over_elements": "reduction",
    "l1_norm_no_abs": "omission",  # its sums cancel, and no fitted factor may stand in for that error
    "conv_2d_columns_unchecked": "boundary",
    "conv_2d_padding_swapped_bias_per_channel": "indexing+constant",
    "group_norm_count_and_no_affine": "omission+reduction",
    "up_1d_padding_sign": "boundary",
    "up_2d_no_divisibility_check": "indexing",
    "vgg_tile_halo_missing": "boundary",
    "fire_padding_reads_bias": "boundary",
    "fire_concat_ignores_batch": "layout",
    "mlp_k_tail_dropped": "reduction",
    "mlp_bias_after_relu": "order",
    "shuffle_inverse_permutation": "layout",
    "stage_norm_per_sample": "statistics",
    "causal_mask_by_block": "mask",
    "vision_attention_strided_residual": "layout",
    "rnn_state_not_carried": "recurrence",
    "bi_gru_backward_outputs_reversed": "recurrence",
    "gru_bias_outside_reset": "order",
    "nearly_the_tanh_form": "approximation",
    "median_for_mean": "reduction",
}
UNKNOWN = (
    "slight_noise",
    "noise_on_a_loss",
    "fast_exponential",
    "spikes_on_large_inputs",
    "race_on_shared_memory",
    "nan_from_a_root",
    "variance_of_large_inputs_is_doubled",
)
BY_HAND = """
m = self.m
mean, var = m.running_mean, m.running_var
if {training}:
    mean, var = x.mean((0, 2, 3)), {variance}
    {update}
return F.batch_norm(x, mean, var, m.weight, m.bias){end}
"""
UPDATE = "m.running_mean.lerp_(mean, 0.1), m.running_var.lerp_({}, 0.1)"


def batch_norm(training="self.training", variance="x.var((0, 2, 3), False)", update=None, end=""):
    update = update or UPDATE.format("x.var((0, 2, 3))")
    return corpus.BATCH_NORM.candidate(BY_HAND.format(training=training, variance=variance, update=update, end=end))


def setup_with(model, *inputs):
    return Setup(Subject(make_model=lambda: model, draw_inputs=lambda: inputs), model, inputs)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("truths")


@pytest.mark.parametrize("name", KINDS)
def test_a_fault_gets_its_true_cause_and_kind(folder, name):
    attempt = ATTEMPTS[name]
    verdict = verdict_on(attempt.problem, attempt.source, folder)
    assert grade(attempt, verdict) == "true", verdict.cause
    assert set(verdict.cause_kind.split("+")) == set(KINDS[name].split("+")), verdict.cause


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_fault_without_a_hypothesis_gets_no_false_cause(folder, name):
    verdict = verdict_on(ATTEMPTS[name].problem, ATTEMPTS[name].source, folder)
    assert verdict.cause.startswith("The cause is unknown") and verdict.cause_kind == "unknown", verdict.cause


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_mistake_that_only_looks_alike_is_not_named(folder, name):
    attempt = LOOKALIKES[name]
    verdict = verdict_on(attempt.problem, attempt.source, folder)
    allowed = {"unknown"} if attempt.faults == ("nothing",) else {"true"}
    if name.startswith("cap_"):  # their errors are near the limit, and depend on the processor's exp
        allowed = {"true", "unknown", "correct"}
    assert grade(attempt, verdict) in allowed, verdict.cause


@pytest.mark.parametrize(
    ("name", "rival"),
    [
        ("one_of_two_halvings", "the division by 2 is left out"),
        ("symmetric_result_transposed", "operands the other way round"),
        ("max_pool_starts_from_zero", None),  # a relu after it is the same mistake in other words
    ],
)
def test_a_cause_is_only_probable_if_a_different_mistake_fits_as_well(folder, name, rival):
    cause = verdict_on(ATTEMPTS[name].problem, ATTEMPTS[name].source, folder).cause
    if rival:
        assert re.search(f"^The cause is probably .* would also fit .*{rival}", cause)
    else:
        assert cause.startswith("The cause is that") and "also fit" not in cause


def test_every_size_of_a_tile_that_fits_is_named(folder):
    attempt = ATTEMPTS["matmul_drops_the_partial_tile"]
    assert "whole tiles of 4, 8 or 16, and" in verdict_on(attempt.problem, attempt.source, folder).cause


@pytest.mark.parametrize(("mean", "cancels"), [(0, False), (100, True)])
@torch.no_grad()
def test_a_variance_in_one_pass_has_an_effect_only_where_it_cancels(mean, cancels):
    x = torch.randn(8, 200, generator=torch.Generator().manual_seed(0)).add(mean).double()
    setup = setup_with(torch.nn.LayerNorm(200).double(), x)
    (mistake,) = (
        h for h in mistakes.derive(setup.model, list_operators(setup), []) if getattr(h, "kind", "") == "cancellation"
    )
    right, wrong = (mutant(Original(setup), some)[Result("output", "output")] for some in ([], [mistake]))
    assert ((right - wrong).abs().max() > 1e-12) == cancels


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        (batch_norm("True", update="pass"), "statistics+mode", "never updates.* batch's statistics in eval mode"),
        (
            batch_norm(variance="(x * x).mean((0, 2, 3)) - x.mean((0, 2, 3)) ** 2", update=UPDATE.format("var")),
            "statistics+cancellation",
            r"biased variance in running_var.* E\[z\^2\]",
        ),
        (batch_norm("False", end=".relu()"), "mode+operation", "(?=.*wrong mode)(?=.*a relu after)"),
        (
            batch_norm(update=UPDATE.format("var"), end=" + (not self.training) * x.sin()"),
            "statistics+unknown",
            r"biased variance.* Another fault, of unknown cause, .* \(eval mode\) input",
        ),
    ],
    ids=["in eval mode", "on the offset input", "in the same output", "of unknown cause"],
)
def test_a_fault_behind_another_is_named(folder, source, kind, cause):
    verdict = verdict_on(corpus.BATCH_NORM, source, folder)
    assert re.search(cause, verdict.cause) and set(verdict.cause_kind.split("+")) == set(kind.split("+")), verdict.cause


@pytest.mark.parametrize("found_backwards", [False, True])
@pytest.mark.parametrize(
    ("problem", "forward", "order"),
    [
        (LINEAR, "return torch.tanh(x @ self.fc.weight.T)", "bias is ignored.*, and that .* by 3 is left out"),
        (MLP, "return F.linear(self.up(x), self.down.weight) + x", "gelu is left out.* down.bias is ignored"),
        (corpus.LAYER_NORM, None, "unbiased variance.* m.bias is ignored"),
    ],
    ids=["a parameter first", "a step first", "inside a norm"],
)
def test_faults_are_named_in_the_models_order(folder, monkeypatch, problem, forward, order, found_backwards):
    explain = search.Search._explain
    if found_backwards:
        monkeypatch.setattr(search.Search, "_explain", lambda *args: explain(*args)[::-1])
    source = problem.candidate(forward) if forward else ATTEMPTS["layer_norm_is_unbiased_and_has_no_bias"].source
    assert re.search(order, verdict_on(problem, source, folder).cause)


def test_a_mistake_in_a_lower_precision_has_both_causes_and_meets_no_class(folder):
    source = corpus.MATMUL.candidate("return a[:, 1:].bfloat16().float() @ b[1:].bfloat16().float()")
    verdict = verdict_on(corpus.MATMUL, source, folder)
    assert (verdict.cause_kind, verdict.meets) == ("reduction+precision", None), verdict.cause


def test_the_scale_of_fused_attention_is_given_as_a_kernel_has_it(folder):
    verdict = verdict_on(corpus.ATTENTION, corpus.ATTENTION.candidate("return (q @ k.mT).softmax(-1) @ v"), folder)
    assert "are scaled by 1, and not by 0.25" in verdict.cause


def test_an_overflow_is_certain_only_where_large_values_show_its_pattern(folder):
    softmax = verdict_on(corpus.SOFTMAX, corpus.SOFTMAX.candidate("return x.exp() / x.exp().sum(1, True)"), folder)
    logarithm = verdict_on(corpus.LOG_SOFTMAX, ATTEMPTS["log_softmax_has_no_maximum"].source, folder)  # all is -inf
    assert softmax.cause.startswith("The cause is that exp in softmax does not subtract")
    assert logarithm.cause.startswith("The cause is probably that exp in log_softmax does not subtract")


def test_a_mutant_with_other_channels_never_reaches_batch_norm():
    """PyTorch's operator would write past the running statistics."""
    args = torch.rand(2, 8, 3), None, None, torch.zeros(6), torch.ones(6), True, 0.1, 1e-5
    operation = operators.Operation((), torch.ops.aten.native_batch_norm.default, args, {}, id)
    for call in (operation, operation.as_call({})):
        with pytest.raises(ValueError, match="channels"):
            call()


def test_a_mistake_along_k_is_refused_where_another_has_shortened_k():
    with torch.no_grad():
        model = torch.nn.Linear(40, 3, bias=False).double()
        node = next(n for n in list_operators(setup_with(model, torch.rand(2, 40).double())) if n.name == "mm")
    (change,) = next(mistakes.tiles.k_loop(node)).changes.values()
    with pytest.raises(ValueError, match="changed K"):
        change(operators.Call(id, {"self": torch.rand(2, 40), "mat2": torch.rand(30, 3)}))


@pytest.mark.parametrize("layer", [torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM])
@torch.no_grad()
def test_a_longer_sequence_has_no_more_hypotheses(layer):
    model = torch.nn.Sequential(layer(6, 10, 2)).double()
    graphs = (list_operators(setup_with(model, torch.rand(steps, 3, 6).double())) for steps in (11, 47))
    short, long = (len(mistakes.derive(model, nodes, [0.0])) for nodes in graphs)
    assert long < 1.1 * short


def test_a_search_that_is_cut_short_says_so_and_repeats(folder, monkeypatch):
    attempt = ATTEMPTS["int8_weights"]
    whole = verdict_on(attempt.problem, attempt.source, folder)
    monkeypatch.setattr(budget, "SEARCH", 0.05)
    first, again = (verdict_on(attempt.problem, attempt.source, folder) for _ in range(2))
    assert 0 < first.diagnosis.tried == again.diagnosis.tried < whole.diagnosis.tried
    assert "cut short" in first.cause and "cut short" not in whole.cause


@pytest.mark.parametrize("layer", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
@torch.no_grad()
def test_a_convolution_counts_only_when_it_is_computed(layer):
    model = torch.nn.Sequential(layer(4, 6, 3, stride=2, groups=2), torch.nn.ReLU())
    setup = setup_with(model, torch.rand(5, 4, 9, 9))
    with Counter() as counter:
        model(*setup.inputs)
    original = Original(setup)
    convolution, relu = (
        node.mistake("constant", "", lambda call: call()) for node in list_operators(original.restored())
    )
    runs = []
    for mistake in (relu, relu, convolution):
        mutant(original, [mistake])
        runs.append(original.convolved_flops / counter.flops)
    assert runs == [1, 1, 2]


def test_an_operator_with_a_large_operand_is_not_opened(folder, monkeypatch):
    monkeypatch.setitem(operators.LARGEST_OPENED, "cpu", 100)
    attempt = ATTEMPTS["softmax_sum_stays_in_the_first_warp"]
    assert verdict_on(attempt.problem, attempt.source, folder).cause_kind == "unknown"


def test_the_docs_list_every_kind():
    text = (Path(__file__).parents[2] / "docs" / "causes.md").read_text().partition("## Kinds")[2]
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", text, re.M))))
    assert {*typing.get_args(Kind), "unknown", *typing.get_args(Status)} - {"correct", "wrong"} <= listed


def test_a_stride_that_reaches_far_past_a_tensor_takes_no_more_memory():
    x = torch.arange(1.0, 7)
    assert changes.strided((3, 2), (2**40, 1), x, start=-1).tolist() == [[0, 1], [0, 0], [0, 0]]


def test_a_tile_that_is_loaded_with_one_thread_index_for_both_is_named(folder):
    problem = corpus.problem("return a @ b.T", (32, 64), (48, 64), takes="a, b")
    loads = "k = torch.arange(64); n = torch.arange(48)[:, None] // 16 * 16 + k % 16; return a @ b[n, k].T"
    cause = verdict_on(problem, problem.candidate(loads), folder).cause
    assert "loads only the diagonal of each tile of 16 of its second operand" in cause


def test_one_norm_of_several_in_the_wrong_mode_is_named(folder):
    layers = "self.first, self.second = nn.BatchNorm1d(20), nn.BatchNorm1d(20)"
    problem = Problem("", "torch.rand(40, 20)", "", layers, "return self.second(self.first(x).relu())")
    fused = (
        "n = self.second; return F.batch_norm(self.first(x).relu(), n.running_mean, n.running_var, n.weight, n.bias)"
    )
    verdict = verdict_on(problem, problem.candidate(fused), folder)
    assert verdict.cause_kind == "mode" and "that second is in the wrong mode" in verdict.cause
