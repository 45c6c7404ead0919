"""What the trace of a training step says of its two passes."""

from dataclasses import replace

import pytest

from cases import built_in_case
from fuselab.analysis.training import by_pass
from fuselab.report import page
from fuselab.store import results
from fuselab.tasks import tracing
from fuselab.variants.registry import VARIANTS
from made_up import row, sweep


@pytest.fixture
def footprint(device):
    case = replace(built_in_case("sigmoid_residual", (48, 80, 56), device), backward=True)
    return tracing.trace(case, [VARIANTS["eager"]], [1], None)["eager"]


def test_the_backward_products_count_as_products(footprint, device):
    products = [kernel.is_backward for kernel in footprint.kernels if kernel.role == "gemm"]
    assert products == sorted(products) and products.count(True) >= 2 and products.count(False) >= 1
    assert any(kernel.is_backward and kernel.role == "epilogue" for kernel in footprint.kernels)
    assert footprint.saved_bytes == pytest.approx(2 * 48 * 56 * 4, rel=0.05)  # the output, and the sigmoid


def test_the_report_splits_the_time_or_says_why_not(footprint):
    ms = sum(kernel.duration_ms for kernel in footprint.kernels)
    agrees, disagrees = (
        row(name, time).model_copy(update={"footprint": footprint, "backward": True})
        for name, time in (("eager", ms), ("fused", ms / 10))
    )
    assert sum(one.gemm_ms + one.other_ms for one in by_pass(agrees).passes) == pytest.approx(ms, rel=0.05)
    made = sweep(agrees, disagrees)
    text = page.render(made, results.table(made))[0]
    assert "The two passes of sigmoid_residual" in text and text.count("its trace disagrees with its timing") == 1
    assert 'id="claims"' not in text
