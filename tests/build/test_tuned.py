"""The tuned GEMMs on data that a split into fp16 finds hard."""

import itertools
import math
import random
import re

import pytest
import torch

from fuselab.build import libraries

# On a Hopper GPU of 132 multiprocessors these reach each path: test_the_shapes_reach_every_kernel says so.
SHAPES = {
    "small": (9, 328, 12),
    "split-K": (40, 4160, 300),
    "odd": (150, 333, 259),
    "clusters": (2040, 192, 2040),
    "swapped": (8204, 201, 252),
}
MORE_SHAPES = [(1024, 256, 1024), (2000, 128, 1000), (4090, 129, 2040)]
# With tiles of 256 rows, alone and in clusters; with tiles of 128 in several waves; with split-K.
SWAPPED_SHAPES = [(16500, 130, 250), (3000, 300, 1001), (17000, 130, 252), (1028, 4100, 252)]


@pytest.fixture(
    params=[
        ("tuned", "cpu"),
        pytest.param(("tuned", "cuda:0"), marks=pytest.mark.gpu),
        pytest.param(("triton", "cuda:0"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def library(request):
    name, device = request.param
    if request.param == ("tuned", "cuda:0") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    with torch.device(device):
        yield libraries.operators(name, torch.device(device))


@pytest.fixture(params=SHAPES)
def operands(request, library):
    batch, width, out = SHAPES[request.param]
    return torch.randn(batch, width), torch.randn(out, width)


@pytest.fixture(params=["row-major", "x transposed", "weight transposed", "both transposed"])
def layout(request):
    """Gives the same values, laid out that way. On a GPU a transposed weight needs a multiple of four features."""

    def layout(x, weight):
        flips_weight = request.param.startswith(("weight", "both")) and (len(weight) % 4 == 0 or not weight.is_cuda)
        flips_x = request.param.startswith(("x", "both"))
        return x.T.contiguous().T if flips_x else x, weight.T.contiguous().T if flips_weight else weight

    return layout


def linear(library, x, weight, bias=None):
    y = torch.full((len(x), len(weight)), math.nan)
    library.linear("tuned", x, weight, bias, y)
    return y


def assert_fp32_accurate(y, x, weight):
    """Element by element, against the size of that element's own terms: no large output can hide a small one."""
    x, weight = x.double(), weight.double()
    terms, root = (x**2 @ weight.T**2).sqrt(), math.sqrt(x.shape[1])
    exact = x @ weight.T
    allowed = 2**-24 * max(32, 4 * root) * (terms + exact.abs()) + 2**-149 * x.shape[1]
    assert ((y - exact).abs() <= allowed).all()


def spread(count, decades):
    return torch.logspace(-decades / 2, decades / 2, count)[torch.randperm(count)]


@pytest.mark.parametrize("decades", [4, 8, 12, 20])
@pytest.mark.parametrize("where", ["x", "weight", "both", "opposed"])
def test_columns_of_very_different_size(library, operands, where, decades):
    x, weight = operands
    columns = spread(x.shape[1], decades)
    x = x if where == "weight" else x * columns
    weight = {"x": weight, "opposed": weight / columns}.get(where, weight * columns)
    assert_fp32_accurate(linear(library, x, weight), x, weight)


@pytest.mark.parametrize(
    ("of_x", "of_weight"),
    [
        (1e-30, 1e34),
        (1e34, 1e-30),
        (1e17, 1e17),
        (1e-18, 1e-18),
        (1e-41, 1e30),
        (1e30, 1e-41),
        (1e-22, 1e-20),
        (3e37, 1e-3),
    ],
)
def test_huge_tiny_and_subnormal_values(library, operands, of_x, of_weight):
    x, weight = operands[0] * of_x, operands[1] * of_weight
    assert_fp32_accurate(linear(library, x, weight), x, weight)


def test_rows_of_very_different_size_and_rows_of_zeros(library, operands):
    x, weight = (matrix * spread(len(matrix), 30)[:, None] for matrix in operands)
    x[1], weight[2] = 0, 0
    y = linear(library, x, weight)
    assert_fp32_accurate(y, x, weight)
    assert not y[1].any() and not y[:, 2].any()


def test_one_output_whose_large_values_all_meet_zeros(library, operands):
    x, weight = operands
    x[3, 0], weight[:, 0] = 1e15, 0
    weight[4, 1], x[:, 1] = 1e15, 0
    assert_fp32_accurate(linear(library, x, weight), x, weight)


def test_inf_and_nan_land_where_eagers_do(library, operands):
    x, weight = operands
    bias = torch.randn(len(weight))
    x[0, 5], x[1, 6], x[2, 7], x[2, 8] = math.inf, math.nan, math.inf, -math.inf
    weight[0, 5], weight[1, 9], weight[2, 10], bias[3] = 0, -math.inf, math.nan, math.inf
    y, eager = linear(library, x, weight, bias), torch.nn.functional.linear(x, weight, bias)
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert kind(eager).any() and torch.equal(kind(y), kind(eager))
    assert_fp32_accurate(linear(library, x, weight)[3:, 4:], x[3:], weight[4:])


@pytest.mark.parametrize("shape", [(100, 72, 40), (2000, 70, 1001), (20000, 40, 130)], ids=str)
@pytest.mark.parametrize("row", [0, -1])
def test_an_inf_in_the_batch_makes_batchnorms_running_mean_infinite(library, shape, row):
    """On Hopper the shapes take one launch, tiles that wait for each other, and a second pass."""
    batch, width, out = shape
    x, weight, y = torch.randn(batch, width), torch.randn(out, width), torch.empty(batch, out)
    x[row, 5] = math.inf
    scale, gamma, beta, running_mean, running_var = torch.ones(5, out)
    buffers = running_mean, running_var, torch.zeros((), dtype=torch.int64)
    library.scale_batchnorm("tuned", x, weight, None, y, scale, gamma, beta, *buffers, 0.1, 1e-5, True)
    assert y.isnan().all() and torch.equal(running_mean, weight[:, 5] * math.inf)


def test_the_bias_is_added_once_to_outputs_that_are_recomputed(library, operands):
    """With split-K each split has its own fallback, and only the first has the bias."""
    x, weight = operands
    columns, bias = spread(x.shape[1], 12), torch.randn(len(weight))
    x, weight = x * columns, weight / columns
    with_ones, with_bias = torch.cat([x, torch.ones(len(x), 1)], 1), torch.cat([weight, bias[:, None]], 1)
    assert_fp32_accurate(linear(library, x, weight, bias), with_ones, with_bias)


def sparse(matrix, density):
    return matrix * (torch.rand_like(matrix) < density)


@pytest.mark.parametrize("count", [0, 1, 2, 4, 5, 40])
@pytest.mark.parametrize("where", ["x", "weight"])
def test_sparse_data_with_a_few_values_that_underflow(library, operands, layout, where, count):
    """Most outputs are true zeros. Some come wholly from a tiny value, which fp16 loses in part or altogether."""
    x, weight = (sparse(matrix, 3 / matrix.shape[1] ** 0.75) for matrix in operands)
    tiny = x if where == "x" else weight
    for row in (0, len(tiny) // 2, len(tiny) - 1):
        tiny[row, 7] = 1
        tiny[row, torch.randperm(x.shape[1])[:count]] = torch.randn(count) * torch.logspace(-14, -9, count)
    assert_fp32_accurate(linear(library, *layout(x, weight)), x, weight)


@pytest.mark.parametrize("where", ["x", "weight"])
def test_a_difference_of_tiny_values_that_underflow_alike_is_no_true_zero(library, operands, layout, where):
    x, weight = (torch.zeros_like(matrix) for matrix in operands)
    tiny, stencil = (x, weight) if where == "x" else (weight, x)
    tiny[-1, [0, 65, -1]], stencil[:, [65, -1]] = torch.tensor([1, 1e-10, 1.001e-10]), torch.tensor([1.0, -1.0])
    y = linear(library, *layout(x, weight))
    assert y.any()
    assert_fp32_accurate(y, x, weight)


@pytest.mark.parametrize("data", ["randn", "opposed", "rows", "not finite"])
def test_transposed_operands(library, operands, layout, data):
    x, weight = operands
    columns, rows = spread(x.shape[1], 12 * (data == "opposed")), spread(len(x), 30 * (data == "rows"))
    x, weight = x * columns * rows[:, None], weight / columns
    if data == "not finite":
        x[0, -1], x[1, 3], weight[0, -1], weight[1, 4] = math.nan, math.inf, math.nan, math.inf
    y = linear(library, *layout(x, weight))
    assert torch.equal(y.isnan(), (x @ weight.T).isnan())
    assert_fp32_accurate(y[2:, 2:], x[2:], weight[2:])


@pytest.mark.parametrize("floats", [1, 2, 3])
def test_operands_off_a_16_byte_boundary_and_among_nans(library, operands, floats):
    def shifted(matrix):
        memory = torch.full((matrix.numel() + 8,), math.nan)
        return memory, memory[floats : floats + matrix.numel()].view_as(matrix).copy_(matrix)

    x, weight = (shifted(matrix)[1] for matrix in operands)
    memory, y = shifted(torch.zeros(len(x), len(weight)))
    library.linear("tuned", x, weight, None, y)
    assert_fp32_accurate(y, x, weight)
    assert memory.isnan().sum() == 8


@pytest.mark.parametrize("shape", [(1, 1, 1), (300, 1, 300), (300, 3, 1), (1, 5000, 3)], ids=str)
def test_sides_of_one(library, shape):
    x, weight = torch.randn(shape[:2]), torch.randn(shape[2], shape[1])
    assert_fp32_accurate(linear(library, x, weight), x, weight)


def test_every_edge_of_the_cpu_tiles_is_stored_and_nothing_beyond():
    """Sizes on both sides of a vector, a register tile and a cache block, with few rows and with many."""
    library, draw = libraries.operators("tuned", torch.device("cpu")), random.Random(0)
    torch.manual_seed(0)
    edges = [edge + step for edge in (2, 6, 16, 32, 48, 64, 128, 256, 512) for step in (-1, 0, 1)]
    for _ in range(150):
        batch, width, out = draw.choices(edges, k=3)
        x, weight = torch.randn(batch, width), torch.randn(out, width)
        x, weight = (matrix.T.contiguous().T if draw.random() < 0.25 else matrix for matrix in (x, weight))
        memory = torch.full((batch * out + 128,), math.nan)
        library.linear("tuned", x, weight, None, y := memory[64:-64].view(batch, out))
        assert_fp32_accurate(y, x, weight)
        assert memory.isnan().sum() == 128


@pytest.mark.parametrize("count", [2, 3, 6, 16])
@pytest.mark.parametrize("shape", [(500, 300, 576), (770, 70, 330), (50, 260, 1100), (1000, 260, 20)], ids=str)
def test_the_cpu_gives_the_same_bits_however_threads_divide_the_output(threads, count, shape):
    """These divide the features, the rows or both. BatchNorm ends in another way where they divide the rows."""
    library, (batch, width, out) = libraries.operators("tuned", torch.device("cpu")), shape
    torch.manual_seed(0)
    x, weight, scale = torch.randn(batch, width), torch.randn(out, width), torch.randn(out)

    def results(count):
        threads(count)
        y, state = torch.full((batch, out), math.nan), (torch.zeros(out), torch.ones(out), torch.tensor(0))
        library.scale_batchnorm("tuned", x, weight, None, y, scale, scale, scale, *state, 0.1, 1e-5, True)
        return linear(library, x, weight), y, *state

    alone, shared = results(1), results(count)
    assert_fp32_accurate(shared[0], x, weight)
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_shapes_reach_every_kernel():
    if torch.cuda.get_device_capability() != (9, 0) or torch.cuda.get_device_properties(0).multi_processor_count != 132:
        pytest.skip("the choice of kernel depends on the GPU")
    library = libraries.operators("tuned", torch.device("cuda:0"))
    with torch.device("cuda:0"), torch.profiler.profile() as profiler:
        for batch, width, out in [*SHAPES.values(), *MORE_SHAPES]:
            x, weight = torch.randn(batch, width), torch.randn(out, width)
            for one in (weight, weight.T.contiguous().T)[: 1 + (out % 4 == 0)]:
                assert_fp32_accurate(linear(library, x, one), x, weight)
    names = " ".join(event.name for event in profiler.events())
    found = set(re.findall(r"split_gemm<(\d+), [\w:]+, [\w:]+::(\w+)>", names))
    assert found == set(itertools.product(["32", "64", "128", "256"], ["RowMajorWeight", "TransposedWeight"]))
    assert "small_gemm<" in names


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SWAPPED_SHAPES, ids=str)
def test_a_tall_product_splits_the_weight_instead_of_x(layout, shape):
    if torch.cuda.get_device_capability() != (9, 0) or torch.cuda.get_device_properties(0).multi_processor_count != 132:
        pytest.skip("the choice of kernel depends on the GPU")
    library, (batch, width, out) = libraries.operators("tuned", torch.device("cuda:0")), shape
    torch.manual_seed(0)
    with torch.device("cuda:0"):
        x, weight = layout(torch.randn(batch, width), torch.randn(out, width))
        bias, y = torch.randn(out), torch.full((batch, out), math.nan)
        torch.cuda.reset_peak_memory_stats()
        library.linear("tuned", x, weight, bias, y)
        scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert_fp32_accurate(y, torch.cat([x, torch.ones(batch, 1)], 1), torch.cat([weight, bias[:, None]], 1))
    assert scratch < x.nbytes or (weight.is_contiguous() and not x.is_contiguous())


def test_the_same_inputs_give_the_same_bits(library, operands):
    x, weight = operands

    def batchnorm():
        y, ones = torch.empty(len(x), len(weight)), torch.ones(len(weight))
        buffers = [ones.clone(), ones.clone(), torch.tensor(0)]
        library.scale_batchnorm("tuned", x, weight, None, y, ones, ones, ones, *buffers, 0.1, 1e-5, True)
        return [y, *buffers]

    first = batchnorm()
    for _ in range(5):
        assert all(map(torch.equal, batchnorm(), first))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(66_000, 33_000, 8), (8, 33_000, 66_000), (66_000, 8, 33_000)], ids=str)
def test_a_matrix_of_more_than_2_to_the_31_elements(library, shape):
    if not torch.empty(0).is_cuda or torch.cuda.get_device_properties(0).total_memory < 40 * 2**30:
        pytest.skip("needs a GPU with 40 GiB")
    x, weight = torch.randn(shape[:2]), torch.randn(shape[2], shape[1])
    y = linear(library, x, weight)
    assert not y.sum().isnan()
    assert_fp32_accurate(y[-300:, -300:], x[-300:], weight[-300:])
    assert_fp32_accurate(y[:300, :300], x[:300], weight[:300])
    if len(x) * len(weight) > 2**31:
        ones, z = torch.ones(len(weight)), y[:, -4:].double()
        buffers = [ones.clone(), ones.clone(), torch.tensor(0)]
        library.scale_batchnorm("tuned", x, weight, None, y, ones, ones, 0 * ones, *buffers, 0.1, 0.0, True)
        torch.testing.assert_close(y[:, -4:], ((z - z.mean(0)) / z.std(0, correction=0)).float())
