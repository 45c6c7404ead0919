"""Epilogues that join two parts of one product, as SwiGLU does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from epilogues import Gates, Many, assert_no_tie_is_lost, clamped, swiglu
from fuselab.compiler.export import export
from fuselab.variants import traced
from profiled import assert_same


def half_of(z):
    return z.shape[-1] // 2


WAYS_TO_CUT = {
    "chunk": (lambda z, _: swiglu(*z.chunk(2, -1)), "kHalves"),
    "split": (lambda z, _: swiglu(*z.split([half_of(z), half_of(z)], -1)[::-1]), "kHalves"),
    "slices": (lambda z, _: F.gelu(z[..., : half_of(z)]) * z[..., half_of(z) :], "kHalves"),
    "glu": (lambda z, _: F.glu(z), "kHalves"),
    "unflatten": (lambda z, _: swiglu(*z.unflatten(-1, (2, -1)).unbind(-2)), "kHalves"),
    "copies": (lambda z, _: swiglu(*(side.contiguous() for side in z.chunk(2, -1))), "kHalves"),
    "one step on both": (lambda z, _: torch.add(*map(torch.tanh, z.chunk(2, -1))), "kHalves"),
    "strides": (clamped, "kInterleaved"),
    "pairs": (lambda z, _: swiglu(*z.unflatten(-1, (-1, 2)).unbind(-1)), "kInterleaved"),
}
NO_GATES = {
    "keys and values": lambda z, _: z[..., ::2].relu() @ z[..., 1::2].mT,
    "thirds": lambda z, _: swiglu(*z.chunk(3, -1)[:2]),
    "rows": lambda z, _: swiglu(*z.chunk(2, 0)),
    "halves of each head": lambda z, _: swiglu(*z.unflatten(-1, (2, 2, -1)).unbind(-2)),
    "overlapping": lambda z, _: swiglu(z[..., : half_of(z)], z[..., 1 : half_of(z) + 1]),
    "an operand from the whole": lambda z, _: z[..., ::2] * z.sum(-1, keepdim=True) * z[..., 1::2],
}


def programs_of(model, *inputs):
    return [fusion.program for fusion in export(model, inputs).stages.fusions]


def assert_gates_are_right(way, sizes, device, dtype=torch.float32):
    for rows, depth, width in sizes:
        torch.manual_seed(0)
        model = Gates(depth, width).to(device, dtype)
        inputs = [torch.randn(rows, size).to(device, dtype) for size in (depth, width)]
        with torch.no_grad():
            truths = copy.deepcopy(model).double()(*(given.double() for given in inputs))
            results = truths, model(*inputs), traced.compose(model, *way)(*inputs)
        assert_no_tie_is_lost(*map(tree_leaves, results), floor=2e-7)


def test_every_way_to_cut_a_product_in_two_is_fused_whole(no_grad):
    functions, gates = zip(*WAYS_TO_CUT.values(), strict=True)
    model, x = Many(functions, 5, 12), torch.randn(2, 3, 5)
    assert tuple(program.gate for program in programs_of(model, x)) == gates
    assert traced.outline(model, (x,)).left == ()
    assert_same(traced.compose(model, "standard", None, "fused")(x), model(x))


def test_parts_that_are_not_two_sides_of_each_feature_are_no_gate(no_grad):
    model, x = Many(NO_GATES.values(), 5, 12), torch.randn(6, 5)
    assert {program.gate for program in programs_of(model, x)} == {"kNone"}
    assert_same(traced.compose(model, "standard", None, "fused")(x), model(x))


def test_z_is_stored_only_for_another_reader_and_the_bytes_are_counted_so(no_grad):
    assert [program.saved for program in programs_of(Gates(5, 6), torch.randn(3, 5), torch.randn(3, 6))] == [
        (),
        ("z",),
        ("z",),
        (),
    ]
    outline = traced.outline(Many([WAYS_TO_CUT["chunk"][0]], 5, 12), (torch.randn(10, 5),))
    assert outline.gemms == ((10, 5, 12),)
    assert dict(outline.moved) == {"inside": 60, "fused": 5 * 60, "separate": 7 * 60}


def test_a_step_that_reads_only_a_mask_is_as_wide_as_the_gate(no_grad):
    def epilogue(z, _):
        a, b = z.chunk(2, -1)
        mask, joined = a > 0, a * b
        return torch.where(mask, 2.0, 3.0) + joined

    model, x = Many([epilogue], 5, 12), torch.randn(6, 5)
    assert traced.outline(model, (x,)).left == ()
    assert_same(traced.compose(model, "standard", None, "separate")(x), model(x))


def test_a_side_that_meets_a_pick_from_its_repetition_stays_with_inductor(no_grad):
    def epilogue(z, _):
        a, b = z.chunk(2, -1)
        return (F.gelu(a) * b) >= (F.gelu(z.chunk(2, -1)[0]) * b).amax(-1, keepdim=True)

    assert traced.outline(Many([epilogue], 5, 12), (torch.randn(6, 5),)).inside == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [("standard", None, "separate"), ("standard", "registers", "inside"), ("tuned", "tuned", "inside")], ids=str
)
def test_gates_at_sizes_that_end_in_short_tiles(device, way):
    if way[0] == "tuned" and device != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    # For the tuned CPU GEMM: a skinny product, several slabs and blocks of features, and several blocks of rows.
    assert_gates_are_right(way, [(3, 70, 37), (141, 300, 550), (3200, 9, 2)], device)


@pytest.mark.slow
def test_gates_in_a_half_type_on_the_cpu():
    assert_gates_are_right(("standard", None, "fused"), [(41, 30, 37)], "cpu", torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gemm", "placement", "dtype"),
    [(None, "fused", torch.float32), (None, "separate", torch.bfloat16), ("tensor_cores", "inside", torch.float16)],
)
def test_gates_in_cuda(cuda, gemm, placement, dtype):
    assert_gates_are_right(("standard", gemm, placement), [(141, 70, 149), (130, 72, 140)], cuda, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_training_step_fuses_the_gate_and_keeps_z_for_the_backward_pass(device, dtype):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(24, 80), nn.Linear(40, 24)

        def forward(self, x):
            return self.down(swiglu(*self.up(x).chunk(2, -1)))

    def step(model, call, x):
        y = call(x.requires_grad_())
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y))]

    model, x = Block().to(device, dtype), torch.randn(3, 10, 24).to(device, dtype)
    assert "save_sides" in traced.outline_of_training(model, (x,)).source
    exact = copy.deepcopy(model).double()
    ours = traced.compose(model, "standard", *(("registers", "inside") if dtype == torch.float32 else (None, "fused")))
    assert_no_tie_is_lost(step(exact, exact, x.double()), step(model, model, x), step(model, ours, x), floor=2e-7)
