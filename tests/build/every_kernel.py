"""Calls the variants of the given families once on each path they have: the program that compute-sanitizer watches."""

import itertools
import sys

import test_batched
import torch
from test_tuned import MORE_SHAPES, SHAPES, sparse

from cases import built_in_case
from epilogues import Gates, Norms, Staged
from fuselab.build import libraries
from fuselab.formats.kernelbench.loading import subject_of
from fuselab.judge.trials import trials_for
from fuselab.models import ScaleBatchNorm, SigmoidResidual
from fuselab.plan import obstacles
from fuselab.spec.shapes import Gemm
from fuselab.tasks import machine
from fuselab.tasks.instances import side_by_side
from fuselab.variants import kernels, traced
from fuselab.variants.registry import VARIANTS, for_users_models

FOR_ALL = [(37, 101, 53), (132, 64, 136), (2200, 9, 21), (1100, 8, 24)]


def sparse_and_transposed(device):
    """The tuned kernel's other layouts, on data that takes every test of its fallback."""
    library, calls = libraries.operators("tuned", torch.device(device)), 0
    for batch, width, out in [(40, 1100, 300), (150, 333, 260), (2040, 70, 2040), (3000, 300, 1004)]:
        x, weight = (sparse(torch.randn(rows, width, device=device), 0.05) for rows in (batch, out))
        x[:3, :2], x[-1, -9:], weight[:3, 4:6], weight[-1, -9:] = 1e-9, 1e-9, 1e-9, 1e-9
        for pair in itertools.product((x, x.T.contiguous().T), (weight, weight.T.contiguous().T)):
            library.linear("tuned", *pair, None, x.new_empty(batch, out))
            calls += 1
    return calls


def batched_products(device):
    library, calls = libraries.operators("tuned", torch.device(device)), 0
    for (matrices, rows, width, out), lay in itertools.product(test_batched.SHAPES, test_batched.LAYOUTS.values()):
        x, weight = (lay(torch.randn(min(matrices, 5), side, width, device=device)) for side in (rows, out))
        library.batched(x, weight, x.new_empty(len(x), rows, out))
        calls += 1
    return calls


def attention(device):
    """Both passes at both depths, with each kind of mask. The last head is too wide for fp16 halves."""
    library, calls = libraries.attention(), 0
    for depth, masking in itertools.product((40, 128), ("none", "causal", "given")):
        query, key, value = (torch.randn(1, 2, length, depth, device=device) for length in (330, 270, 270))
        value[0, 1, :, 0] *= 1e-9
        mask = torch.full((330, 270), -torch.inf, device=device).triu(9).expand(1, 2, -1, -1)
        given = query, key, value, mask if masking == "given" else None, masking == "causal", 0.1, depth == 40
        output, logsumexp, *_ = library.forward(*given, True)
        library.backward(*given, output, logsumexp, query)
        calls += 2
    return calls


def traced_epilogues(device):
    for batch, width, out in Staged.SHAPES:
        with torch.device(device):
            model, inputs = Staged(width, out), (torch.randn(batch, width), torch.randn(batch, out))
        for_users_models(VARIANTS["tuned"]).make(model)(*inputs)
    for kind, (batch, width, out) in itertools.product((Gates, Norms), [*FOR_ALL, (150, 332, 260), (2040, 68, 1022)]):
        with torch.device(device):
            model, inputs = kind(width, out), (torch.randn(batch, width), torch.randn(batch, out))
        VARIANTS["tuned"].make(model)(*inputs)
    return len(Staged.SHAPES) + 2 * (len(FOR_ALL) + 2)


def layers(device):
    """The tuned kernel with the epilogues of fuselab.nn's layers, which no variant uses."""
    shapes = [*FOR_ALL, *SHAPES.values(), *MORE_SHAPES]
    for batch, width, out in shapes:
        with torch.device(device):
            for model in (SigmoidResidual(width, out), ScaleBatchNorm(width, out), ScaleBatchNorm(width, out).eval()):
                kernels.compose(model, "tuned", "tuned", None)(torch.randn(batch, width))
    return 3 * len(shapes)


def gates_in_a_half_type(device, gemm, placement, library="standard"):
    for batch, width, out in FOR_ALL:
        model = Gates(width, out).to(device, torch.bfloat16)
        inputs = [torch.randn(batch, size).to(device, torch.bfloat16) for size in (width, out)]
        traced.compose(model, library, gemm, placement)(*inputs)
    return len(FOR_ALL)


def tuned_in_a_half_type(device):
    """Statistics and further matrices, in vectors and singly. At the last shape each block has several tiles."""
    shapes = [*FOR_ALL[:2], (1100, 72, 4000)]
    for batch, width, out in shapes:
        model = Staged(width, out).to(device, torch.float16)
        inputs = [torch.randn(batch, size).to(device, torch.float16) for size in (width, out)]
        traced.compose(model, "tuned", "tuned", "inside")(*inputs)
    return len(shapes) + gates_in_a_half_type(device, "tuned", "inside", library="tuned")


def main(families):
    here, calls = machine.describe("cuda"), 0
    for variant in VARIANTS.values():
        if variant.family not in families or not variant.library or obstacles.in_the_machine(variant, here):
            continue
        if "fp32" not in variant.model_types:
            continue
        shapes = {"tuned": [*FOR_ALL, *SHAPES.values(), *MORE_SHAPES], "triton": FOR_ALL[:1]}.get(
            variant.library, FOR_ALL
        )
        for workload in variant.workloads:
            for shape in map(Gemm._make, shapes):
                case = built_in_case(workload, shape, here.device)
                # The widest input sends the tuned kernels down their fp64 fallback, which is slow.
                wanted = (
                    "timed",
                    "signed (eval mode)",
                    "wide 1e20" if shape.batch < 200 and shape.flops < 3e6 else "",
                )
                for trial in trials_for(subject_of(case), case.policy):
                    if trial.name in wanted:
                        (instance,) = side_by_side(case, [variant], trial)
                        instance()
                        calls += 1
    if "tuned" in families and here.capability == 90:
        calls += sparse_and_transposed(here.device) + traced_epilogues(here.device) + layers(here.device)
    # The passes follow our own GEMM. Under racecheck, PyTorch's alone faults in bf16 on Hopper (CUDA 13.0).
    if "separate_kernels" in families and here.capability >= 80:
        calls += gates_in_a_half_type(here.device, "tensor_cores", "separate")
    if "manual_gemm" in families and here.capability >= 80:
        calls += gates_in_a_half_type(here.device, "tensor_cores", "inside")
    if "half" in families and here.capability == 90:
        calls += tuned_in_a_half_type(here.device)
    if "batched" in families:
        calls += batched_products(here.device)
    if "attention" in families:
        calls += attention(here.device)
    print(f"{calls} calls")


if __name__ == "__main__":
    traced._compiled = lambda subgraph: subgraph.module.forward  # what Inductor writes is not ours to check
    with torch.no_grad():
        main(sys.argv[1:])
