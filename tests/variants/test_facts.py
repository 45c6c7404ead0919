import pytest

from cases import built_in_case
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
