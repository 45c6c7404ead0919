"""Traced epilogues against float64, in every GEMM and as passes of their own."""

import copy
import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from epilogues import BINARY, REDUCTIONS, TIES, UNARY, Many, Staged, assert_no_tie_is_lost, random_epilogue, spread
from fuselab.build import libraries
from fuselab.compiler import operators, source
from fuselab.compiler.export import export
from fuselab.testing import assert_correct
from fuselab.variants import traced
from fuselab.variants.registry import VARIANTS, for_users_models
from profiled import launches

pytestmark = pytest.mark.usefixtures("no_grad")
SPECIAL = [0.0, 1e-30, 0.3, 0.5, 1.0, 1.5, 2.5, 3.0, 20.0, 88.0, 100.0, 1e4, 1e19, 3e38, math.inf]
SPECIAL = torch.tensor([*SPECIAL, *(-value for value in SPECIAL[1:]), math.nan])
WAYS = ["separate", "fused", "manual_naive", "manual_registers", "manual_registers_unfused", "tuned"]


def made(name, model, device):
    if name == "tuned" and device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return for_users_models(VARIANTS[name]).make(model)


def run(name, model, *inputs):
    return made(name, model, inputs[0].device)(*inputs)


def assert_variant_is_correct(name, model, *inputs):
    """A variant is made for one model, so the judge is given it as a function, and the buffers are compared here."""
    plain, ours = copy.deepcopy(model), copy.deepcopy(model)
    forward = made(name, ours, inputs[0].device)
    forward(*inputs), plain(*inputs)
    torch.testing.assert_close(list(ours.buffers()), list(plain.buffers()), rtol=1e-6, atol=1e-6)
    assert_correct(lambda *given: forward(*given), plain, inputs, probes=(), backward=False)


@pytest.mark.slow
def test_every_operator_agrees_with_pytorch_on_nan_inf_and_large_arguments(device):
    """z is exactly a special value in each row, and the vector is one in each feature."""
    functions = {name: lambda z, _, f=f: f(z).float() for name, f in UNARY.items()}
    functions |= {name: lambda z, model, f=f: f(z, model.vector).float() for name, f in BINARY.items()}
    model, x = Many(functions.values(), 1, len(SPECIAL)).to(device), SPECIAL[:, None].to(device)
    model.vector.copy_(SPECIAL)
    for layer in model.layers:
        layer.weight.fill_(1), layer.register_parameter("bias", None)
    assert traced.outline(model, (x,)).left == ()
    exact = copy.deepcopy(model).double()(x.double())
    wrong = {}
    for name, got, eager, truth in zip(functions, run("fused", model, x), model(x), exact, strict=True):
        agrees = (torch.isclose(got, want, 1e-6, 2e-7, equal_nan=True) for want in (truth, eager))
        if len(places := (~torch.logical_or(*agrees)).nonzero()):
            wrong[name] = [
                (SPECIAL[r].item(), SPECIAL[f].item(), got[r, f].item(), eager[r, f].item()) for r, f in places[:3]
            ]
    assert wrong == {}


@pytest.fixture(scope="module")
def random_model():
    torch.manual_seed(0)
    return Many(map(random_epilogue, range(12)), 70, 150)


@pytest.mark.slow
@pytest.mark.parametrize("name", WAYS)
def test_random_epilogues_on_an_input_of_rank_3(name, device, random_model):
    inputs = [given.to(device) for given in (torch.randn(3, 47, 70), spread(3, 47, 150), torch.randn(3, 47, 1))]
    model = copy.deepcopy(random_model).to(device)
    assert len(traced.outline(model, tuple(inputs)).gemms) == 12
    truths = copy.deepcopy(model).double()(*(given.double() for given in inputs))
    results = truths, model(*inputs), run(name, model, *inputs)
    assert_no_tie_is_lost(*map(tree_leaves, results), floor=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", WAYS)
def test_reductions_read_partial_results(name, device):
    """150 features end in a short chunk, and 141 rows in a short tile."""
    torch.manual_seed(0)
    model, x = Many(REDUCTIONS.values(), 70, 150).to(device), torch.randn(141, 70, device=device)
    assert traced.outline(model, (x,)).gathered == tuple(REDUCTIONS)
    assert_variant_is_correct(name, model, x)


@pytest.mark.slow
def test_a_nan_or_an_inf_reaches_just_the_reductions_that_it_reaches_in_pytorch(device):
    model, x = Many(REDUCTIONS.values(), 70, 150).to(device), torch.randn(141, 70, device=device)
    for layer, value in zip(model.layers, [math.nan, math.inf, -math.inf] * 5, strict=False):
        layer.weight[40, 0] = value
    for got, eager in zip(run("fused", copy.deepcopy(model), x), model(x), strict=True):
        torch.testing.assert_close(got, eager, equal_nan=True, rtol=1e-3, atol=1e-3)


def with_odd_values(rows, width):
    """Returns zeros, but for lines that hold an Inf first or last, both signs, a NaN, one huge value, or only Inf."""
    matrix = torch.zeros(rows, width)
    for lines, start in ((matrix, 20), (matrix.T, 40)):
        lines[start, 0] = lines[start + 1, -1] = lines[start + 2, 1] = math.inf
        lines[start + 2, -2] = lines[start + 3, 2] = lines[start + 4, :17] = -math.inf
        lines[start + 5, 3], lines[start + 6, 18] = math.nan, 3e38
    matrix[30, 60:], matrix[31, :] = math.inf, -math.inf
    return matrix


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "manual_registers", "tuned"])
def test_infinities_wherever_they_lie_give_pytorchs_statistics(name, device):
    def of_rows(z, _, matrix):
        y = z + matrix
        pooled = [pool(y[:, None], 2) for pool in (F.max_pool1d, F.avg_pool1d)]
        return y.sum(1), y.mean(1), y.amax(1), y.amin(1), y.var(1), y.logsumexp(1), y.softmax(1), pooled

    def of_features(z, _, matrix):
        y = z + matrix
        return y.mean(0), y.var(0)

    def shifted_by_the_minimum(z, _, matrix):
        y = z + matrix
        return (y - y.amin(1, keepdim=True)).exp().sum(1)

    model = Many([of_rows, of_features, shifted_by_the_minimum], 70, 150).to(device)
    x, matrix = torch.randn(300, 70, device=device), with_odd_values(300, 150).to(device)
    assert {"mean", "var", "logsumexp"} <= set(traced.outline(model, (x, matrix)).gathered)
    for row_31 in (-math.inf, 0):  # the first hides all else in a feature's statistics
        matrix[31] = row_31
        found, expected = tree_leaves(run(name, model, x, matrix)), tree_leaves(model(x, matrix))
        for got, eager in zip(found, expected, strict=True):
            torch.testing.assert_close(got, eager, equal_nan=True, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_tuned_kernel_stages_tiles_of_every_height():
    torch.manual_seed(0)
    with torch.device("cuda:0"):
        cases = [(Staged(k, n), torch.randn(m, k), torch.randn(m, n)) for m, k, n in Staged.SHAPES]
    outline = traced.outline(cases[0][0], cases[0][1:])
    assert {"gt", "mish"} <= set(outline.inside) and outline.gathered == ("logsumexp", "var", "max_pool1d", "softmax")
    with torch.profiler.profile() as profiler:
        for case in cases:
            assert_variant_is_correct("tuned", *case)
    found = re.findall(r"split_gemm<(\d+), fuselab::Epilogue", " ".join(event.name for event in profiler.events()))
    assert set(found) == {"32", "64", "128", "256"} or torch.cuda.get_device_properties(0).multi_processor_count != 132

    for model, x, matrix in cases:
        x[0, -1], x[-1, 3], matrix[5, -1], matrix[6, 0] = math.nan, math.inf, math.inf, -math.inf
        for got, eager in zip(run("tuned", model, x, matrix), model(x, matrix), strict=True):
            torch.testing.assert_close(got, eager, equal_nan=True, rtol=1e-4, atol=1e-4)


class Elementwise(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.linear, self.weight = nn.Linear(depth, width), nn.Parameter(torch.randn(depth, width) / depth**0.5)
        self.gain = nn.Parameter(torch.randn(width))

    def forward(self, x, matrix, column):
        z = self.linear(x)
        return [F.gelu(z * self.gain) + matrix, z + 1e3 * matrix.sign() > 0, (x @ self.weight).relu() * column]


@pytest.mark.gpu
@pytest.mark.slow
def test_the_tuned_kernel_finds_every_operand_when_it_swaps_a_tall_product():
    torch.manual_seed(0)
    for m, k, n in [(8204, 201, 252), (3001, 300, 1004), (1029, 4100, 252)]:
        with torch.device("cuda:0"):
            model, inputs = Elementwise(k, n), (torch.randn(m, k), torch.randn(m, n), torch.randn(m, 1))
        assert traced.outline(model, inputs).left == ()
        assert_variant_is_correct("tuned", model, *inputs)


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.weight = nn.Linear(24, 40), nn.Parameter(torch.randn(40, 24) / 5)
        self.plain_attribute = torch.randn(24)

    def forward(self, x):
        hidden = self.first(x)
        gated = F.silu(hidden) * F.linear(x, self.weight)
        y = torch.addmm(x, gated, self.weight, alpha=0.5, beta=2).relu_() + self.plain_attribute
        return [hidden, torch.matmul(y.cumsum(1), self.weight.T).sort().values, (x.T @ gated) * torch.tensor(3.0)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["separate", "tuned"])
def test_every_way_to_write_a_product_and_operators_that_stay_with_inductor(name, device):
    with torch.device(device):
        model, x = Products(), torch.randn(33, 24)
    outline = traced.outline(model, (x,))
    assert len(outline.gemms) == 5 and outline.left == ("cumsum", "sort") and {"silu", "relu"} <= set(outline.inside)
    assert_variant_is_correct(name, model, x)


@pytest.mark.parametrize(
    ("function", "gathered"),
    [
        (lambda z, _: z.max(-1).indices, ()),
        (lambda z, _: F.max_pool1d(z[:, None], 3, 2), ()),
        (lambda z, _: F.avg_pool1d(z[:, None], 2, padding=1), ()),
        (lambda z, _: F.group_norm(z, 4), ()),  # groups of three features
        (lambda z, _: z.sum(), ()),
        (lambda z, _: z.view(3, 2, 12).mean(1), ()),
        (lambda z, _: z.view(6, 3, 4).amax(1), ()),
        (lambda z, _: z.view(6, 3, 4).amax(2), ("amax",)),
        (lambda z, _: z.view(torch.int32).sum(1, dtype=torch.float32), ()),
    ],
)
def test_only_whole_runs_of_features_are_gathered(function, gathered):
    assert traced.outline(Many([function], 5, 12), (torch.randn(6, 5),)).gathered == gathered


def test_batchnorm_in_eval_mode_is_all_epilogue_and_the_source_has_no_sizes():
    model = nn.Sequential(nn.Linear(5, 12), nn.BatchNorm1d(12), nn.GELU()).eval()
    other = nn.Sequential(nn.Linear(7, 30), nn.BatchNorm1d(30), nn.GELU()).eval()
    outline = traced.outline(model, (torch.randn(6, 5),))
    assert (outline.inside, outline.left) == (("batch_norm", "gelu"), ())
    assert outline.source == traced.outline(other, (torch.randn(9, 7),)).source
    assert dict(outline.moved) == {"inside": 72, "fused": 3 * 72, "separate": 5 * 72}


def test_only_a_few_instructions_on_nothing_but_z_and_vectors_are_short():
    is_short = {
        lambda z, *_: 2 * z.sigmoid() + z: True,
        lambda z, model, _: (z * model.vector.tanh()).relu(): True,  # the tanh is once for a feature
        lambda z, *_: F.silu(z[:, :6]) * z[:, 6:]: True,
        lambda z, *_: z.tanh(): False,
        lambda z, *_: z.sigmoid().sigmoid().sigmoid(): False,
        lambda z, _, matrix: z + matrix: False,
        lambda z, *_: z.relu().sum(1): False,
    }
    fusions = export(Many(is_short, 5, 12), (torch.randn(6, 5), torch.randn(6, 12))).stages.fusions
    assert [fusion.program.is_short for fusion in fusions] == list(is_short.values())


def test_a_product_whose_size_depends_on_the_data_is_left_to_inductor():
    model = Many([lambda z, model: (z.relu()[z[:, 0] > 0] @ model.layers[0].weight).sum()], 5, 12)
    outline = traced.outline(model, (torch.randn(6, 5),))
    assert outline.gemms == ((6, 5, 12),) and "matmul" in outline.left


def test_a_number_in_a_tensor_on_the_cpu_joins_the_epilogue_on_another_device():
    model = Many([lambda z, _: torch.minimum(z * torch.tensor(3), torch.tensor(0.25))], 5, 12).to("meta")
    outline = traced.outline(model, (torch.randn(6, 5, device="meta"),))
    assert outline.left == () and "multiply(z, 3.f)" in outline.source and "0.25f" in outline.source


@pytest.mark.slow
def test_a_constant_has_its_own_type_and_a_product_is_rounded_before_it_is_used(device):
    def constants(z, _):
        def full(number, dtype):
            return torch.full((40,), number, dtype=dtype, device=z.device)

        scaled = [z * full(2.7, dtype) for dtype in (torch.bool, torch.int64, torch.float16, torch.bfloat16)]
        return sum(scaled) + full(-1, torch.uint8) + torch.tensor(0.1, dtype=torch.float64)

    functions = [
        constants,
        lambda z, _: z * (z.clamp(max=0.1) > torch.full_like(z, 0.1, dtype=torch.float64)),  # float32's 0.1 is larger
        lambda z, _: z * (torch.full_like(z, 2**24 + 1, dtype=torch.int64) > 2**24),
        lambda z, _: z * torch.full_like(z, 1e-60, dtype=torch.float64).bool(),
        lambda z, _: (1e5 * z - (1e5 * z).floor()) + (z * z - z.abs().square()),
    ]
    model, x = Many(functions, 1, 40).to(device), torch.randn(30, 1, device=device)
    for layer in model.layers:  # so that z is exact
        layer.weight.fill_(1), layer.register_parameter("bias", None)
    for got, eager in zip(run("fused", model, x), model(x), strict=True):
        assert torch.equal(got, eager)


@pytest.mark.parametrize("tie", ["top-k mask", "equal at the argmax", "root", "hard softmax"])
def test_an_operand_that_meets_its_other_copy_is_read_and_not_computed_again(tie):
    def epilogue(z, _, matrix):
        shared = F.gelu(matrix)
        return z.tanh() * TIES[tie](shared, shared) + shared

    inside = traced.outline(Many([epilogue], 5, 12), (torch.randn(6, 5), torch.randn(6, 12))).inside
    assert "tanh" in inside and "gelu" not in inside


def test_a_product_that_meets_its_own_repetition_has_no_epilogue():
    """Gathering statistics can change a GPU's schedule, and with it the product's last bits."""

    def epilogue(z, model, x):
        return z.relu() >= model.layers[0](x).relu().amax(1, keepdim=True)

    outline = traced.outline(Many([epilogue], 5, 12), (torch.randn(6, 5),) * 2)
    assert (len(outline.gemms), outline.inside, outline.gathered) == (2, (), ())


def test_no_jump_follows_the_epilogues_own_rounding_of_an_operand():
    """The threshold may have been picked from another graph's GELU."""
    model = Many([lambda z, _, matrix, least: z * (F.gelu(matrix) >= least) + matrix.floor()], 5, 12)
    outline = traced.outline(model, (torch.randn(6, 5), torch.randn(6, 12), torch.randn(6, 1)))
    assert outline.left == ("gelu", "ge") and "floor" in outline.inside


def test_two_models_of_one_class_that_differ_in_a_setting_are_traced_apart():
    sources = {
        traced.outline(nn.Sequential(nn.Linear(5, 4), nn.LeakyReLU(n)), (torch.ones(2, 5),)).source for n in (0.1, 0.2)
    }
    assert len(sources) == 2


@pytest.mark.parametrize("number", [0, 2, -0.0, 0.1, 1.05e20, 100.0, 1e-45, 1e39, -3, 1e20, 1 / 3, 2**24 + 1])
def test_a_literal_is_the_float32_that_pytorch_would_use(number):
    text = operators.literal(number).strip("()").removesuffix("f").replace("INFINITY", "inf")
    assert np.float32(text).tobytes() == torch.tensor(number, dtype=torch.float64).float().numpy().tobytes()


@pytest.mark.slow
@pytest.mark.needs("nvcc")
def test_generated_cuda_compiles(tmp_path):
    def everything(z, model, matrix):
        y = torch.where(matrix.cummax(0).values > 0, z * model.vector, matrix).tanh()
        return z, y, y.logsumexp(-1), y.var(-1), y.amin(-1)

    def programs_of(model, dtype):
        inputs = torch.randn(6, 5, dtype=dtype), torch.randn(6, 32, dtype=dtype)
        return [fusion.program for fusion in export(model, inputs).stages.fusions]

    model = Many([everything, lambda z, model, _: model.norm(z)], 5, 32)
    programs = programs_of(model, torch.float32)
    assert programs[0].saved and len(programs[0].statistics) == 5 and programs[1].normalisation

    gates = Many([lambda z, *_: (F.glu(z), z), lambda z, *_: z[:, ::2] * z[:, 1::2]], 5, 32)
    halves = programs_of(model.bfloat16(), torch.bfloat16) + programs_of(gates.half(), torch.float16)
    by_gemm = {"tuned": programs[:1], None: programs + halves, "tensor_cores": halves}

    def compile_for(gemm):
        file = tmp_path / f"{gemm}.cu"
        file.write_text(source.translation_unit(by_gemm.get(gemm, programs), gemm, cuda=True))
        libraries.compile_generated(file, file.with_suffix(".so"), None, 90)
        return file.with_suffix(".so").stat().st_size

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(compile_for, ["tuned", None, "naive", "registers", "tensor_cores"]))


@pytest.mark.parametrize("name", ["fused", "manual_naive", "tuned"])
def test_a_batched_product_runs_on_the_variants_gemm(device, name):
    class Pairs(nn.Module):
        def forward(self, left, right):
            return torch.einsum("ikc,jkc->ijc", left, right).relu()

    inputs = torch.randn(24, 28, 3, device=device), torch.randn(20, 28, 3, device=device)
    assert_variant_is_correct(name, Pairs(), *inputs)
    assert [gemm.flops for gemm in traced.outline(Pairs(), inputs).gemms] == [2 * 3 * 24 * 28 * 20]
    forward = made(name, Pairs(), inputs[0].device)
    forward(*inputs)
    assert launches(lambda: forward(*inputs)) == {"fused": 0, "manual_naive": 3, "tuned": 1}[name]
