"""What is said of a wrong result that no mistake reproduces: an approximation, or else its place."""

import pytest
import torch
from torch.nn import functional as F

from fuselab.pytorch import private
from fuselab.testing import WrongKernel, assert_correct


def cause_of(kernel, reference, *shapes, device="cpu"):
    torch.manual_seed(0)
    with pytest.raises(WrongKernel) as caught:
        assert_correct(kernel, reference, [torch.randn(shape, device=device) for shape in shapes], probes=())
    return caught.value.verdict


def block(x, w):
    return (x @ w).relu().softmax(-1) + x.sin()


def scrambled(values):
    return values * (1 + 0.1 * torch.arange(values.numel()).view(values.shape).square().sin())


def launch(function, x):
    """Writes through a pointer, as a kernel does, so that no operator shows."""
    output = torch.empty_like(x)
    output.numpy()[:] = function(x.numpy())
    return output


def test_the_place_is_the_first_kernel_whose_value_matches_no_step():
    def kernel(x, w):
        product = x @ w
        rectified = launch(lambda z: z.clip(0), product)
        with private.without_dispatch_modes():
            wrong = scrambled(rectified.softmax(-1)).numpy()
        chances = torch.empty_like(x)
        chances.numpy()[:] = wrong
        return chances + x.sin()

    cause = cause_of(kernel, block, (20, 24), (24, 24)).cause
    assert "It is right up to relu, and its next value that matches no step comes from a kernel of its own" in cause
    assert "of test_places.py: `chances.numpy()[:] = wrong`" in cause


def test_the_place_is_the_launch_and_not_the_grid_function_that_the_library_calls():
    library = {}
    source = "def run(grid, output, values):\n    grid()\n    output[:] = values"
    exec(compile(source, "/site-packages/triton/runtime/jit.py", "exec"), library)

    def kernel(x):
        def grid():
            return (1,)

        with private.without_dispatch_modes():
            wrong = scrambled(x.sin()).numpy()
        output = torch.empty_like(x)
        library["run"](grid, output.numpy(), wrong)
        return output

    assert 'of test_places.py: `library["run"](grid,' in cause_of(kernel, torch.sin, (20, 24)).cause


def test_a_value_from_which_it_finds_its_way_back_is_not_the_place():
    def kernel(x, w):
        halves = x[:, :12] @ w[:12], x[:, 12:] @ w[12:]
        chances = sum(halves).relu().softmax(-1)
        return scrambled(chances) + x.sin()

    cause = cause_of(kernel, block, (20, 24), (24, 24)).cause
    assert "right up to softmax" in cause and "its mul, at line" in cause and "`return values * (1" in cause


def test_a_right_branch_that_runs_later_does_not_move_the_place():
    def kernel(x, w):
        chances = scrambled(x @ w).relu().softmax(-1)
        return chances + x.sin()

    assert "right up to matmul" in cause_of(kernel, block, (20, 24), (24, 24)).cause


def rational_tanh(z):
    z = z.clamp(-4.9, 4.9)
    square = z * z
    return (
        z
        * (135135 + square * (17325 + square * (378 + square)))
        / (135135 + square * (62370 + square * (3150 + 28 * square)))
    )


def exp_by_bits(z):
    return (z.clamp(-80, 80) * 12102203 + 1064866805).int().view(torch.float32)


@pytest.mark.parametrize(
    ("kernel", "reference", "step"),
    [
        (lambda x, w: 3 * rational_tanh(x @ w), lambda x, w: 3 * (x @ w).tanh(), "tanh"),
        (lambda x, w: 1 / (1 + exp_by_bits(-x @ w)) + x, lambda x, w: (x @ w).sigmoid() + x, "sigmoid"),
    ],
)
def test_an_approximation_is_known_by_its_smooth_error(kernel, reference, step):
    verdict = cause_of(kernel, reference, (100, 12), (12, 12))
    assert verdict.cause_kind == "approximation" and f"probably that {step} is computed by an approx" in verdict.cause


def test_a_slight_error_that_follows_the_index_is_no_approximation():
    def kernel(x):
        return F.gelu(x) + 1e-3 * (scrambled(x) - x)

    assert cause_of(kernel, F.gelu, (100, 12)).cause_kind == "unknown"


@pytest.mark.gpu
def test_the_gpus_approximate_tanh_is_named_before_a_reduction():
    source = (
        'template <typename T> T own(T x) { float y; asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }'
    )
    fast_tanh = private.elementwise_kernel(source)
    verdict = cause_of(lambda x: fast_tanh(x).sum(1), lambda x: x.tanh().sum(1), (500, 4), device="cuda:0")
    assert verdict.cause_kind == "approximation" and "--use_fast_math" in verdict.cause


def test_a_shift_that_no_rule_makes_is_no_approximation():
    assert "approx" not in cause_of(lambda x: (x.exp() + 0.013) * 1.01 * x, lambda x: x.exp() * x, (100, 12)).cause_kind


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_store_at_an_index_that_was_divided_is_named_only_if_the_values_are_right(factor):
    def kernel(x):
        output = torch.zeros(x.numel())
        output[:12] = factor * x.sin()[:, :, 2, 3].flatten()  # whichever thread came last
        return output.view(x.shape)

    verdict = cause_of(kernel, torch.sin, (3, 4, 5, 6))
    assert ("flat index divided by 30, and so writes only the first 12" in verdict.cause) == (factor == 1)


def test_a_constant_output_gets_a_place_too():
    def kernel(x, w):
        return launch(lambda z: 0 * z, x @ w)

    verdict = cause_of(kernel, block, (16, 16), (16, 16))
    assert verdict.cause_kind == "unwritten" and "comes from a kernel of its own" in verdict.cause


def test_the_error_beside_a_truth_of_zero_is_given_as_a_value():
    cause = cause_of(lambda x: (x * 2, x.sign() * 1e-3), lambda x: (x * 2, x * 0), (8, 8)).cause
    assert "output 1 has values as large as 1.0e-03, where the truth is zero" in cause
