"""Our attention, behind scaled_dot_product_attention, against PyTorch's and against float64."""

import math
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fuselab.nn
from fuselab.nn.compiler import backend
from fuselab.testing import assert_correct
from profiled import assert_same, operators_used

pytestmark = pytest.mark.gpu
LOWEST = torch.finfo(torch.float32).min
randn = partial(torch.randn, device="cuda")


@pytest.fixture(autouse=True)
def on_hopper(our_kernels):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def operands(batch=2, heads=3, queries=300, keys=None, depth=64, value_depth=None, key_heads=None):
    """The query, the key, the value and the output's gradient."""
    keys, value_depth, key_heads = keys or queries, value_depth or depth, key_heads or heads
    sizes = [(heads, queries, depth), (key_heads, keys, depth), (key_heads, keys, value_depth)]
    return [randn(batch, *size) for size in (*sizes, (heads, queries, value_depth))]


def step(tensors, attend=sdpa, **options):
    *inputs, gradient = tensors
    inputs = [one.detach().requires_grad_() for one in inputs]
    output = attend(*inputs, **options)
    return [output.detach(), *torch.autograd.grad(output, inputs, gradient)]


def our_passes(call):
    return sum(name.startswith("fuselab_cuda_attention") for name in operators_used(call))


def our_step(tensors, **options):
    with fuselab.nn.enable():
        results = step(tensors, **options)
        assert our_passes(lambda: step(tensors, **options)) == 2
    return results


def exact_step(tensors, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    return step([one.double() for one in tensors], attn_mask=attn_mask, **options)


def assert_no_worse(tensors, by=None, **options):
    """Compares the errors in norm. With `by`, each slice along that dimension counts by its own size."""
    results = zip(our_step(tensors, **options), step(tensors, **options), exact_step(tensors, **options), strict=True)
    for name, (ours, theirs, exact) in zip(("output", "query", "key", "value"), results, strict=True):
        size = 1 if by is None else exact.norm(dim=by, keepdim=True).clamp_min(1e-25)
        assert ours.stride() == theirs.stride() or options.get("enable_gqa")
        assert ((ours - exact) / size).norm() <= ((theirs - exact) / size).norm(), name


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("depth", [32, 48, 64, 68, 96, 128])
@pytest.mark.parametrize("lengths", [(64, 64), (65, 129), (200, 70), (1, 700), (513, 513)], ids=str)
def test_any_lengths_and_head_sizes(lengths, depth, is_causal):
    if is_causal and lengths[0] == 1:
        lengths = (33, 700)
    assert_no_worse(operands(3, 5, *lengths, depth), is_causal=is_causal)


@pytest.mark.parametrize(("depth", "value_depth"), [(32, 128), (128, 64)])
def test_values_of_another_size_and_a_given_scale(depth, value_depth):
    assert_no_worse(operands(depth=depth, value_depth=value_depth), scale=0.3)


def test_more_heads_than_one_band_and_a_single_key():
    assert_no_worse(operands(37, 11, 130, depth=32), is_causal=True)
    tensors = operands(keys=1)
    assert_same(our_step(tensors), step(tensors))


def test_transposed_sliced_and_expanded_operands():
    query, key, value = randn(2, 300, 3, 4, 64).permute(2, 0, 3, 1, 4)
    assert_no_worse([query, key, value[:1].expand_as(key), randn(2, 4, 64, 300).mT])
    assert_no_worse([query, key, value, randn(2, 4, 300, 1).expand_as(query)])


def window(length=400):
    distance = torch.arange(length, device="cuda")[:, None] - torch.arange(length, device="cuda")
    return (distance >= 0) & (distance < 100)


MASKS = {
    "random": lambda: randn(2, 3, 400, 400) > 0,
    "causal": lambda: torch.ones(400, 400, dtype=torch.bool, device="cuda").tril(),
    "window": window,
    "padding": lambda: (torch.arange(400, device="cuda") < torch.tensor([[130], [400]], device="cuda"))[:, None, None],
    "bias of each head": lambda: 3 * randn(1, 3, 400, 400),
    "lowest": lambda: torch.where(window(), 0.0, LOWEST).expand(2, 1, -1, -1),
    "whole rows": lambda: window() & (torch.arange(400, device="cuda")[:, None] % 256 > 140),
}


@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, depth):
    assert_no_worse(operands(queries=400, depth=depth), attn_mask=MASKS[mask]())


@pytest.mark.parametrize("key_heads", [3, 1])
@pytest.mark.parametrize("value", [-math.inf, LOWEST])
def test_a_masked_row_gives_what_pytorch_gives(value, key_heads):
    """For float's lowest that is zeros, but with grouped queries the mean of the values."""
    tensors, mask = operands(queries=200, key_heads=key_heads), torch.zeros(200, 200, device="cuda")
    mask[5] = mask[64:140] = value
    options = {"attn_mask": mask, "enable_gqa": key_heads == 1}
    assert_same(our_step(tensors, **options), step(tensors, **options))


def test_a_row_whose_mask_swallows_its_scores_has_the_gradients_of_unfused_attention():
    tensors, mask = operands(queries=200), torch.zeros(200, 200, device="cuda")
    mask[7] = -1e12
    with sdpa_kernel(SDPBackend.MATH):
        expected = step(tensors, attn_mask=mask)
    assert_same(our_step(tensors, attn_mask=mask), expected)


def spread(count, decades):
    return torch.logspace(-decades / 2, decades / 2, count, device="cuda")[torch.randperm(count)]


@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("decades", [3, 6, 16])
def test_features_of_very_different_sizes(decades, depth):
    query, key, value, gradient = operands(depth=depth)
    sizes = spread(depth, decades)
    assert_no_worse([query * sizes, key / sizes, value * sizes, gradient / sizes], by=2)


@pytest.mark.parametrize("decades", [6, 20])
def test_tokens_of_very_different_sizes(decades):
    query, key, value, gradient = operands()
    rising = spread(300, decades).sort().values[:, None]
    assert_no_worse([query, key, value * rising, gradient / rising], by=3, attn_mask=window(300).roll(3, 1))


def test_one_tiny_feature_and_one_sparse_row():
    query, key, value, gradient = operands()
    value[0, 0, :, 5] *= 1e-12
    query[1, 1, 9], key[1, 1, :, 0] = 0, 0
    query[1, 1, 9, :2] = torch.tensor([1e11, 9.0])
    ours, exact = our_step([query, key, value, gradient])[0], exact_step([query, key, value, gradient])[0]
    for place in ((0, 0, slice(None), 5), (1, 1, 9)):
        assert (ours[place] - exact[place]).norm() < 1e-6 * exact[place].norm()


@pytest.mark.parametrize("factor", [1e-15, 1e15])
def test_whole_tensors_far_from_one(factor):
    query, key, value, gradient = operands()
    assert_no_worse([query * factor, key / factor, value * factor, gradient / factor])


@pytest.mark.parametrize("key_heads", [3, 1])
@pytest.mark.parametrize("factor", [4, 30, 300])
def test_peaked_softmaxes(factor, key_heads):
    query, *rest = operands(key_heads=key_heads)
    assert_no_worse([query * factor, *rest], enable_gqa=key_heads == 1)


@pytest.mark.parametrize("key_heads", [3, 1])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("operand", range(4))
def test_nan_and_inf_give_what_they_give_in_pytorch(operand, bad, is_causal, key_heads):
    tensors, options = operands(queries=200, key_heads=key_heads), {"is_causal": is_causal, "enable_gqa": True}
    tensors[operand][1, 0, 100, 3] = bad
    pairs = zip(our_step(tensors, **options), step(tensors, **options), strict=True)
    for name, (ours, theirs) in zip(("output", "query", "key", "value"), pairs, strict=True):
        assert torch.equal(ours.isfinite(), theirs.isfinite()), name
        # In an unfused gradient, whether Inf meets -Inf depends on the order of the sums.
        assert torch.equal(ours.isnan(), theirs.isnan()) or (key_heads == 1 and name != "output"), name
        assert_same(ours.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0))


@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("mask", [None, "window", "lowest"])
def test_grouped_queries(mask, depth):
    options = {"attn_mask": MASKS[mask]()} if mask else {"is_causal": True}
    assert_no_worse(operands(heads=6, key_heads=2, queries=400, depth=depth), enable_gqa=True, **options)


def test_grouped_queries_keep_their_second_derivative_and_may_be_changed_in_place():
    *inputs, _ = (one.requires_grad_() for one in operands(heads=4, key_heads=2, queries=70))

    def penalised():
        output = sdpa(*inputs, is_causal=True, enable_gqa=True).mul_(2).view(-1)
        first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), inputs)

    expected = penalised()
    with fuselab.nn.enable():
        assert_same(penalised(), expected)
        assert our_passes(penalised) >= 1


@pytest.mark.parametrize("key_heads", [8, 2])
def test_memory_is_linear_in_the_length(key_heads):
    def peak(length):
        tensors = operands(1, 8, length, key_heads=key_heads)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        our_step(tensors, is_causal=True, enable_gqa=True)
        return torch.cuda.max_memory_allocated() - before

    assert peak(16384) < 4.5 * peak(4096)


def test_the_same_inputs_give_the_same_bits():
    tensors = operands(4, 8, 1000, depth=128)
    assert all(map(torch.equal, our_step(tensors, is_causal=True), our_step(tensors, is_causal=True)))


@pytest.mark.parametrize("ours", ["forward", "backward"])
def test_either_backward_pass_can_follow_either_forward_pass(ours):
    *inputs, gradient = tensors = operands(queries=201)
    theirs = step(tensors, is_causal=True)
    inputs = [one.requires_grad_() for one in inputs]
    with fuselab.nn.enable() if ours == "forward" else fuselab.nn.disable():
        output = sdpa(*inputs, is_causal=True)
    with fuselab.nn.enable() if ours == "backward" else fuselab.nn.disable():
        assert_same([output, *torch.autograd.grad(output, inputs, gradient)], theirs)
    assert torch.equal(output, theirs[0]) == (ours == "backward")


def test_the_rest_is_pytorchs():
    with fuselab.nn.enable():
        assert our_passes(lambda: step(operands(), dropout_p=0.1)) == 0
        assert our_passes(lambda: step(operands(depth=16))) == our_passes(lambda: step(operands(depth=256))) == 0
        assert our_passes(lambda: step([one.half() for one in operands()])) == 0
        with sdpa_kernel(SDPBackend.MATH):
            assert our_passes(lambda: step(operands(key_heads=1), enable_gqa=True)) == 0
        with pytest.raises(RuntimeError, match="must match"):
            sdpa(*operands()[:3], attn_mask=randn(7, 300))


def test_a_mask_gets_its_gradient():
    tensors, mask = operands(queries=128), randn(3, 128, 128, requires_grad=True)
    tensors[0].requires_grad_()  # PyTorch raises an error if only the mask wants one
    expected = torch.autograd.grad(sdpa(*tensors[:3], attn_mask=mask), mask, tensors[3])
    with fuselab.nn.enable():
        assert_same(torch.autograd.grad(sdpa(*tensors[:3], attn_mask=mask), mask, tensors[3]), expected)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"is_causal": True, "enable_gqa": True}], ids=str)
def test_it_passes_every_probe(options):
    def ours(query, key, value):
        with fuselab.nn.enable():
            return sdpa(query, key, value, **options)

    def reference(query, key, value):
        with fuselab.nn.disable():  # PyTorch's kernel crashes on a misaligned operand
            return sdpa(*(one.clone() for one in (query, key, value)), **options)

    # The switch is thrown in the backward pass too, by the node that runs first.
    def with_its_backward(attend, switch):
        def call(query, key, value):
            output = attend(query, key, value)
            if output.requires_grad:
                output.register_hook(lambda gradient: switch() and (gradient.clone() if attend is reference else None))
            return output

        return call

    inputs = operands(heads=4, queries=192, key_heads=2 if "enable_gqa" in options else 4)[:3]
    try:
        kernel, plain = with_its_backward(ours, fuselab.nn.enable), with_its_backward(reference, fuselab.nn.disable)
        assert our_passes(lambda: step([*inputs, inputs[0]], kernel)) >= 2
        assert {"strides", "sizes", "large_values"} <= set(
            assert_correct(kernel, plain, tuple(inputs), probes="all").passed
        )
    finally:
        fuselab.nn.disable()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("kind", ["causal", "masked", "grouped", "grouped and masked"])
def test_the_back_end_takes_it(kind, mode):
    torch.compiler.reset()
    tensors = operands(heads=4, queries=400, key_heads=2 if "grouped" in kind else 4)
    options = {"attn_mask": window()} if "masked" in kind else {"is_causal": True}

    def attend(query, key, value):
        return sdpa(query * 2, key, value, enable_gqa="grouped" in kind, **options).sin()

    compiled = torch.compile(attend, backend=backend, mode=mode, dynamic=kind == "causal")
    for _ in range(3):
        assert_same(step(tensors, compiled), step(tensors, attend))
    assert mode or our_passes(lambda: step(tensors, compiled)) == 2
