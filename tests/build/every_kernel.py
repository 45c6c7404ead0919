"""Calls the variants of the given families once on each path they have: the program that compute-sanitizer watches."""

import itertools
import sys

import torch
from test_tuned import MORE_SHAPES, SHAPES, sparse

from cases import built_in_case
from epilogues import Staged
from fuselab.build import libraries
from fuselab.formats.kernelbench.loading import subject_of
from fuselab.judge.trials import trials_for
from fuselab.plan import obstacles
from fuselab.spec.shapes import Gemm
from fuselab.tasks import machine
from fuselab.tasks.instances import side_by_side
from fuselab.variants import traced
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


def traced_epilogues(device):
    traced._compiled = lambda subgraph: subgraph.module.forward  # what Inductor writes is not ours to check
    for batch, width, out in Staged.SHAPES:
        with torch.device(device):
            model, inputs = Staged(width, out), (torch.randn(batch, width), torch.randn(batch, out))
        for_users_models(VARIANTS["tuned"]).make(model)(*inputs)
    return len(Staged.SHAPES)


def main(families):
    here, calls = machine.describe("cuda"), 0
    for variant in VARIANTS.values():
        if variant.family not in families or not variant.library or obstacles.in_the_machine(variant, here):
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
        calls += sparse_and_transposed(here.device) + traced_epilogues(here.device)
    print(f"{calls} calls")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:])
