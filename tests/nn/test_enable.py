"""`enable` serves ATen's own products, and nothing but the time and the rounding shows it."""

import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fuselab.nn
from fuselab.nn import disable, enable, rule
from fuselab.pytorch.flags import Flags
from profiled import assert_same, launches


@pytest.fixture(autouse=True)
def randn(device, our_kernels):
    with enable():
        torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)  # the first product also tries the library
    yield lambda *shape, **options: torch.randn(*shape, device=device, **options)
    disable()


def assert_served(call, count=None):
    expected = call()
    assert launches(call) == 0
    with enable():
        assert_same(call(), expected)
        assert launches(call) == count if count is not None else launches(call) > 0


def is_on(randn):
    return launches(lambda: randn(8, 8) @ randn(8, 8)) == 1


def test_blocks_nest_and_can_be_undone(randn):
    with enable():
        with enable():
            assert is_on(randn)
        assert is_on(randn)
        with disable():
            assert not is_on(randn)
            with enable():
                assert is_on(randn)
            assert not is_on(randn)
        assert is_on(randn)
    assert not is_on(randn)
    enable(), enable()
    with pytest.raises(KeyError), enable():
        raise KeyError
    assert is_on(randn)
    disable()
    assert not is_on(randn)


def test_a_block_that_ends_while_it_is_disabled_does_not_come_back(randn):
    block = enable()
    with disable():
        block.undo()
    assert not is_on(randn)


def test_blocks_in_threads_may_overlap(randn):
    x, both_inside, one_has_left = randn(70, 70), threading.Barrier(2), threading.Event()

    def leaves_first():
        with enable():
            both_inside.wait()
        one_has_left.set()

    def stays():
        with enable():
            both_inside.wait()
            one_has_left.wait()
            return launches(lambda: x @ x)

    with ThreadPoolExecutor(2) as threads:
        threads.submit(leaves_first)
        assert threads.submit(stays).result() == 1
    assert not is_on(randn)


def test_switching_does_not_disturb_other_threads(randn):
    x = randn(40, 40)
    with ThreadPoolExecutor(2) as threads:
        products = [threads.submit(lambda: [x @ x for _ in range(500)]) for _ in range(2)]
        while not all(one.done() for one in products):
            enable().undo()
    for one in products:
        assert_same(torch.stack(one.result()), (x @ x).expand(500, 40, 40))


@pytest.mark.parametrize(
    "equation", ["ij,jk->ik", "bij,bjk->bik", "bji,bkj->bik", "bikc,bjkc->bijc", "bkic,bkjc->bijc", "aihd,ajhd->ahij"]
)
def test_einsum_with_its_gradients(randn, equation):
    sizes = {"a": 1, "b": 2, "c": 5, "d": 24, "h": 3, "i": 36, "j": 41, "k": 28}
    operands = [randn(*map(sizes.get, term), requires_grad=True) for term in equation.split("->")[0].split(",")]

    def step():
        y = torch.einsum(equation, *operands)
        return y, torch.autograd.grad(y.square().sum(), operands)

    assert_served(step, 3)


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0, 1), (0.5, -2), (0, 3)])
@pytest.mark.parametrize("addend", [(), (20,), (30, 1), (30, 20)], ids=str)
@pytest.mark.parametrize("stack", [(), (3,)], ids=str)
def test_an_addend_and_factors(randn, stack, addend, beta, alpha):
    added, left, right = randn(addend), randn(*stack, 30, 40), randn(*stack, 40, 20)
    if beta == 0:
        added.fill_(math.nan)
    assert_served(lambda: (torch.baddbmm if stack else torch.addmm)(added, left, right, beta=beta, alpha=alpha), 1)


def test_an_output_that_is_the_addend_or_is_strided(randn):
    added, left, right = randn(30, 20), randn(30, 40), randn(40, 20)
    assert_served(lambda: added.clone().addmm_(left, right, beta=2), 1)
    assert_served(lambda: torch.addmm(own := added.clone(), left, right, out=own), 1)
    assert_served(lambda: torch.mm(left, right, out=added.new_zeros(20, 30).T), 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r(4, 5) @ r(6, 7),
        lambda r: r(4, 5) @ r(5, 7).double(),
        lambda r: torch.mm(r(2, 4, 5), r(2, 5, 7)),
        lambda r: torch.mm(r(()), r(())),
        lambda r: torch.bmm(r(2, 4, 5), r(3, 5, 7)),
        lambda r: torch.addmm(r(3), r(4, 5), r(5, 7)),
        lambda r: r(7).addmm_(r(4, 5), r(5, 7)),
        lambda r: torch.mm(r(4, 5), r(5, 7), out=r(4, 7).double()),
    ],
)
def test_an_error_is_pytorchs_own(randn, call):
    with pytest.raises(RuntimeError) as theirs:
        call(randn)
    with enable(), pytest.raises(RuntimeError) as ours:
        call(randn)
    assert str(ours.value) == str(theirs.value)


def test_transforms_modes_and_second_derivatives(randn):
    x, w, tangent = randn(30, 40), randn(40, 20, requires_grad=True), randn(30, 40)
    assert_served(lambda: torch.func.jvp(lambda x: (x @ w).sin(), (x,), (tangent,)))
    assert_served(lambda: torch.func.vmap(torch.func.grad(lambda x: (x @ w).sin().sum()))(x.view(3, 10, 40)))

    def penalised():
        (first,) = torch.autograd.grad((x @ w).sin().sum(), w, create_graph=True)
        return torch.autograd.grad(first.square().sum(), w)

    assert_served(penalised)
    with enable(), FlopCounterMode(display=False) as counter:
        x @ w
    assert counter.get_total_flops() == 2 * 30 * 40 * 20


def test_a_checkpoint_may_be_recomputed_outside_the_block(randn):
    layer = nn.TransformerEncoderLayer(64, 2, 32, dropout=0, device=randn(1).device)
    x = randn(70, 2, 64, requires_grad=True)
    with enable():
        y = checkpoint(layer, x, use_reentrant=False)
    assert_same(torch.autograd.grad(y[..., 0].sum(), x), torch.autograd.grad(layer(x)[..., 0].sum(), x))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_transformers_fast_path(randn, device, no_grad, activation):
    layer = nn.TransformerEncoderLayer(64, 2, 96, activation=activation, batch_first=True, device=device).eval()
    x = randn(2, 70, 64)
    assert_served(lambda: layer(x))
    with enable():
        assert launches(lambda: layer(x)) >= 5  # the four layers, and attention or its products


def test_less_precision_is_pytorchs(randn):
    x = randn(32, 32)
    with enable():
        with torch.autocast(x.device.type, torch.bfloat16):
            assert launches(lambda: x @ x) == 0
        flags = torch.backends.mkldnn.matmul if x.is_cpu else torch.backends.cuda.matmul
        before, flags.fp32_precision = flags.fp32_precision, "bf16" if x.is_cpu else "tf32"
        count = launches(lambda: x @ x)
        flags.fp32_precision = before
    assert count == 0


def test_bfx9_is_pytorchs_only_on_a_gpu_where_cublas_has_it(monkeypatch):
    flags = torch.backends.cuda.matmul
    x = torch.randn(32, 32)

    def objection_on(capability):
        monkeypatch.setattr(rule, "capability_of", lambda _: capability)
        return rule.objection(rule.Product(4096, 4096, 4096, matrices=1), torch.device("cuda"))

    with Flags().applied():  # which restores the setting
        try:
            flags.fp32_precision = "bfx9"
        except RuntimeError:
            pytest.skip("this torch has no bfx9")
        with enable():
            assert launches(lambda: x @ x) == 1
        monkeypatch.setattr(rule, "kernels_of", lambda _: rule.Kernels.TRITON)
        assert (objection_on(90), objection_on(100)) == (None, "fp32_precision is bfx9")
    assert flags.fp32_precision != "bfx9"


@pytest.mark.slow
def test_stock_inductors_calls(randn):
    x, w, stack = randn(30, 40), randn(40, 20), randn(3, 24, 24)
    compiled = torch.compile(lambda: ((x @ w).relu(), stack @ stack))
    assert_served(compiled, 2)


def test_streams_and_cuda_graphs(randn, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    x, stack, heads = randn(300, 300), randn(4, 200, 200), randn(2, 2, 200, 64)

    def call():
        return x @ x, stack @ stack.mT, nn.functional.scaled_dot_product_attention(heads, heads, heads)

    graph = torch.cuda.CUDAGraph()
    with enable():
        call()
        with torch.cuda.graph(graph):  # on a stream of its own
            results = call()
    for one in (x, stack, heads):
        one.normal_()
    graph.replay()
    assert_same(results, call())


@pytest.mark.slow
def test_pytorchs_own_samples(device):
    program = Path(__file__).with_name("operator_samples.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, program, device], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    reached = {name: int(ours) for name, _, ours in map(str.split, done.stdout.splitlines())}
    assert len(reached) == 9 and all(reached.values()), reached


def test_a_layer_of_accelerate_keeps_working_under_it(randn, device):
    layer, x = fuselab.nn.Linear(40, 20, device=device), randn(30, 40, requires_grad=True)
    with enable():
        assert launches(lambda: layer(x).sum().backward()) == 3
