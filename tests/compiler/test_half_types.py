"""Traced epilogues in bf16 and fp16."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from epilogues import Many, assert_no_tie_is_lost
from fuselab.variants import traced
from fuselab.verdicts.endings import Halt

pytestmark = pytest.mark.usefixtures("no_grad")
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def of_rows(z, model, matrix, column):
    y = F.gelu(z * model.vector + matrix) * column - model.number
    return [y, y.sum(-1), y.amin(-1), y.softmax(-1), F.layer_norm(y, y.shape[-1:]), F.max_pool1d(y[:, None], 2)]


def of_features(z, model, matrix, _):
    y = (z.float().exp() * 1e30 * 1e-30).to(z.dtype) + z  # past the range of fp16, on the way
    return [y, z + 1e3 * matrix.sign() > 0, model.norm(y)]


def same_bits(one, other):
    return torch.equal(one.isnan(), other.isnan()) and torch.equal(
        *(tensor.nan_to_num(0, math.inf, -math.inf).view(torch.int16) for tensor in (one, other))
    )


def exact_z(functions, width, dtype, device):
    """Makes a model whose z is its one input feature, in every column."""
    model = Many(functions, 1, width).to(device, dtype)
    for layer in model.layers:
        layer.weight.fill_(1)
        layer.register_parameter("bias", None)
    return model


def assert_as_accurate_as_eager(model, inputs, gemm, placement):
    ours = copy.deepcopy(model)
    exact = copy.deepcopy(model).double()
    truths = exact(*(given.double() for given in inputs)), list(exact.buffers())
    found = traced.compose(ours, "standard", gemm, placement)(*inputs), list(ours.buffers())
    assert_no_tie_is_lost(*map(tree_leaves, (truths, (model(*inputs), list(model.buffers())), found)), floor=0)


def steps_and_reductions(dtype, device, rows, depth, width):
    torch.manual_seed(0)
    model = Many([of_rows, of_features], depth, width).to(device, dtype)
    shapes = (rows, depth), (rows, width), (rows, 1)
    return model, tuple(torch.randn(shape).to(device, dtype) for shape in shapes)


@pytest.mark.slow
@HALVES
def test_every_value_is_read_and_rounded_as_pytorch_does(device, dtype):
    """The sums are exact in float32. They fall on ties, beside them, among the subnormals and past the largest."""
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)[:, None]
    model = exact_z([lambda z, model, matrix: matrix * model.vector * z], 8, dtype, device)
    model.vector.copy_(torch.tensor([1, 1.5, 1 + 2**-7, 1 - 2**-8, 0.75, 2**-3, 3 * 2**-12, -2]))
    inputs = torch.ones_like(every_value), every_value.repeat(1, 8)
    assert traced.outline(model, inputs).left == ()
    (found,) = traced.compose(model, "standard", None, "fused")(*inputs)
    assert same_bits(found, model(*inputs)[0])


@pytest.mark.slow
@HALVES
def test_a_cast_rounds_and_a_number_is_compared_in_the_half_type(device, dtype):
    def rounding_error(z, _):
        wide = z.float() * 1.001
        return (wide - wide.to(dtype).float()).to(dtype)

    def above_a_float32(z, _):
        return z * (z >= torch.full((), 0.7, device=z.device))

    functions = [
        rounding_error,
        lambda z, _: z * (z.clamp(max=0.7) == 0.7),
        lambda z, _: z * (z > 0.3),
        above_a_float32,
    ]
    model = exact_z(functions, 4, dtype, device)
    x = torch.tensor([0.1, 0.3, 0.7, 0.9, 3.3] * 8).to(device, dtype)[:, None]
    assert traced.outline(model, (x,)).left == ()
    for placement in ("fused", "separate"):
        assert all(map(torch.equal, traced.compose(model, "standard", None, placement)(x), model(x)))


@pytest.mark.slow
@pytest.mark.parametrize(("placement", "dtype"), [("separate", torch.float16), ("fused", torch.bfloat16)])
def test_steps_and_reductions_on_the_cpu(placement, dtype):
    model, inputs = steps_and_reductions(dtype, "cpu", 141, 70, 150)
    assert traced.outline(model, inputs).gathered == (
        "sum",
        "amin",
        "softmax",
        "layer_norm",
        "max_pool1d",
        "batch_norm",
    )
    assert_as_accurate_as_eager(model, inputs, None, placement)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gemm", "placement", "dtype"), [(None, "fused", torch.float16), ("tensor_cores", "inside", torch.bfloat16)]
)
def test_steps_and_reductions_in_cuda(cuda, gemm, placement, dtype):
    for sizes in ((141, 70, 150), (130, 72, 140)):  # rows that no vector access fits, and rows that it does
        assert_as_accurate_as_eager(*steps_and_reductions(dtype, cuda, *sizes), gemm, placement)


@pytest.mark.slow
def test_the_tensor_cores_take_a_plain_and_a_batched_product_at_any_address(cuda):
    class Products(nn.Module):
        def forward(self, x, weights):
            return F.linear(x[0], weights[0]).tanh(), x @ weights.mT

    for shift in (0, 1):
        x = torch.randn(2 * 9 * 40 + 1).to(cuda, torch.float16)[shift:][: 2 * 9 * 40].view(2, 9, 40)
        assert_as_accurate_as_eager(Products(), (x, torch.randn(2, 5, 40).to(x)), "tensor_cores", "separate")


def test_an_epilogue_stores_the_half_type_and_not_a_decompositions_float32_copy():
    model = nn.Sequential(nn.Linear(5, 32), nn.GELU(), nn.Softmax(-1)).bfloat16()
    outline = traced.outline(model, (torch.randn(6, 5).bfloat16(),))
    assert (outline.inside, outline.gathered) == (("gelu",), ("softmax",)) and "save(" not in outline.source


def test_a_model_in_float32_leaves_its_half_type_steps_and_products_to_inductor():
    model = Many([lambda z, model: z.relu().bfloat16().tanh() @ model.layers[0].weight.bfloat16()], 5, 12)
    outline = traced.outline(model, (torch.randn(6, 5),))
    assert (len(outline.gemms), outline.inside) == (1, ("relu",))


@pytest.mark.parametrize(("gemm", "dtype"), [("naive", torch.bfloat16), ("tensor_cores", torch.float32)])
def test_a_gemm_refuses_a_type_that_it_does_not_multiply(gemm, dtype):
    forward = traced.compose(nn.Linear(5, 4).to(dtype), "standard", gemm, "inside")
    with pytest.raises(Halt) as halt:
        forward(torch.ones(2, 5, dtype=dtype))
    assert str(dtype).removeprefix("torch.") in halt.value.ending.reason
