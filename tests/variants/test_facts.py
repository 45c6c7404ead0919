from dataclasses import replace

import pytest

from cases import built_in_case
from fuselab.spec.shapes import Gemm
from fuselab.spec.workloads import Outline
from fuselab.store.records import Work
from fuselab.variants.facts import work_of
from fuselab.variants.registry import VARIANTS


@pytest.mark.parametrize(
    ("workload", "batch", "device", "passes"),
    [
        ("sigmoid_residual", 64, "cuda:0", (3, 1, 1)),
        ("sigmoid_residual", 4096, "cuda:0", (1, 3, 1)),
        ("scale_batchnorm", 4096, "cuda:0", (3, 1, 1)),
        ("scale_batchnorm", 20000, "cuda:0", (3, 1, 3)),
        ("scale_batchnorm", 4096, "cpu", (1, 1, 3)),
    ],
)
def test_how_often_the_tuned_kernel_moves_x_the_weight_and_y(workload, batch, device, passes):
    case = built_in_case(workload, (batch, 100, 300), device)
    x, weight, y = passes
    assert work_of(VARIANTS["tuned"], case).bytes == 4 * (x * batch * 100 + weight * 300 * 100 + y * batch * 300)


def test_only_the_tuned_gemm_is_counted_by_an_outlines_figure_for_it():
    outline = Outline(gemms=(Gemm(8, 10, 30),), moved=(("inside", 720), ("tuned", 240)))
    case = replace(built_in_case(shape=(8, 10, 30)), outline=outline)
    assert work_of(VARIANTS["manual_tiled"], case).bytes - work_of(VARIANTS["tuned"], case).bytes == 4 * 480


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_a_built_in_model_in_a_half_type_is_counted_from_its_outline_at_two_bytes_a_value(half):
    outline = Outline(gemms=(Gemm(8, 10, 30),), moved=(("fused", 1000),))
    case = replace(built_in_case(shape=(8, 10, 30), device="cuda:0"), half_type=half, outline=outline)
    found = work_of(replace(VARIANTS["fused"], precision=half), case)
    assert found == Work(unit=half, flops=2 * 8 * 10 * 30, bytes=2 * (1000 + 8 * 10 + 30 * 10))
