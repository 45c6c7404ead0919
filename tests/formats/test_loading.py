"""A built-in workload and a user's file are one kind of thing."""

from dataclasses import replace

import pytest
import torch

from attempts import LINEAR
from fuselab.pytorch import loading
from fuselab.pytorch.flags import Flags
from fuselab.spec.cases import Case
from fuselab.spec.files import Source
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import WORKLOADS, Workload

USERS = Workload("mine", "", Source("mine.py", LINEAR.reference))


@pytest.mark.parametrize("workload", [*WORKLOADS.values(), USERS], ids=lambda workload: workload.name)
def test_any_workload_runs_at_a_gemms_sizes_and_at_its_own_names_for_them(workload):
    by_gemm = Case(workload, Shape.of_gemm(3, 5, 7), "cpu", 0)
    (named,) = loading.shapes_of(workload, [workload.assignments(by_gemm.shape)])
    one, other = (loading.model_of(c)[0](*loading.inputs_of(c, 0)) for c in (by_gemm, replace(by_gemm, shape=named)))
    assert one.shape == (3, 7) and torch.equal(one, other)
    assert named.gemm == (3, 5, 7) and str(named).startswith("batch_size=3,") and str(by_gemm.shape) == "3x5x7"


def test_a_size_that_the_file_derives_follows_the_one_that_was_set():
    assert loading.execute(Source("sizes.py", "n = 2\narea = n * n"), (("n", 5),)).area == 25
    layers = Source("sizes.py", "hidden = [8, 8]\nwidths = [1] + hidden")
    assert loading.execute(layers, (("hidden", (2, 3)),)).widths == [1, 2, 3]


def test_flags_hold_inside_their_block_and_nowhere_else():
    flags = Flags()
    with flags.applied():
        torch.set_float32_matmul_precision("high")
    assert torch.get_float32_matmul_precision() == "highest"
    with flags.applied():
        assert torch.get_float32_matmul_precision() == "high"
