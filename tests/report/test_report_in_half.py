"""What the report and the terminal say of a sweep in a half type, and of fusion against depth."""

import re
from dataclasses import replace

import pytest

from fuselab.analysis import depth, fusion, kernels, timings
from fuselab.report import page, terminal
from fuselab.spec.workloads import Outline
from fuselab.store import results
from made_up import CEILINGS, CPU, in_half, row, sweep, with_manifest

NAME = "sigmoid_residual"
FAST = replace(CEILINGS, flops_per_s={"fp32": 1e12, "bf16": 1e13})
SLOW = replace(CEILINGS, flops_per_s={"fp32": 8e10, "bf16": 1e10})
TIMES = {"eager": 4, "separate": 3, "fused": 2, "manual_tensor_cores_unfused": 7, "manual_tensor_cores": 5}


def render(made):
    html, figure = page.render(made, results.table(made))
    return re.sub(r'data:image[^"]*', "", html), figure


def of_a_user(made):
    return with_manifest(made, workload_paths={NAME: "mlp.py"})


def at_depth(in_features):
    """The product's time grows with the depth, and the epilogue's does not."""
    shape, gemm_ms = (64, in_features, 128), in_features / 100
    traced = [("gemm", "gemm", gemm_ms), ("fuselab::pass", "epilogue", 3)]
    return [
        row("compiled", gemm_ms + 2, shape=shape),
        row("separate", gemm_ms + 3, shape=shape, kernels=traced),
        row("fused", gemm_ms + 1, shape=shape),
    ]


def test_every_comparison_is_within_the_half_type_and_what_was_not_tried_is_said():
    made = in_half(sweep(*(row(name, ms) for name, ms in TIMES.items()), ceilings=FAST))
    html, figure = render(made)
    assert "cuBLAS is 2.50x faster than a tensor-core manual GEMM" in html and "All of these compute in bf16." in html
    assert "fused wins in bf16" in html and "eager, the best bf16 baseline" in html
    assert "and the ladder of fp32 GEMMs does not run" in html and "This device is slow" not in html
    assert "Test GPU, bf16" in figure.svg
    assert "4.3% of the bf16 ceiling" in figure.svg  # 2 x 1024^3 operations in 5 ms, of 1e13 a second
    assert re.findall(r"\w+ \w+ fp32 \w+", html.partition('id="all"')[0]) == ["ladder of fp32 GEMMs"]
    assert "the fastest in bf16" in terminal.of_variants(results.table(made), [])


def test_only_the_claims_that_a_half_type_can_test_are_listed_and_only_for_a_whole_epilogue():
    made = sweep(row("separate", 3), row("fused", 2))
    html, _ = render(in_half(made))
    assert "Fusing the element-wise steps is a large gain" in html and not re.search("Atomics|can match", html)
    assert 'id="claims"' not in render(in_half(made, outline=Outline(left=("batch_norm",))))[0]


def test_a_cpu_that_is_slow_in_the_type_is_named_and_held_to_its_fp32_units():
    made = in_half(with_manifest(sweep(row("eager", 300), row("fused", 250), ceilings=SLOW), machine=CPU))
    html, _ = render(of_a_user(made))
    assert "slow in bf16: the library&#39;s GEMM reaches 10.0 GFLOP/s, where fp32 reaches 80.0" in html
    assert "other types than bf16" in html and "compiled_fuselab" not in html
    assert kernels.share_of_ceiling(made.rows[1], SLOW) == pytest.approx(2 * 1024**3 / 0.25 / 8e10)


def test_a_model_that_is_written_in_a_half_type_is_explained_in_it():
    made = with_manifest(in_half(sweep(row("eager", 2), row("fused", 1)), "fp16"), config={"precision": "fp32"})
    html, _ = render(of_a_user(made))
    assert f"{NAME} is written in fp16" in html and "fused wins in fp16" in html


def test_an_output_in_a_half_type_takes_half_the_cache():
    made = sweep(*(row(name, 1, shape=(512, 64, 1024)) for name in ("separate", "fused")))
    fit = [fusion.prediction(timings.cases(one)[0], CEILINGS, on_gpu=True).fits_cache for one in (made, in_half(made))]
    assert fit == [False, True]


def test_fusion_against_depth_has_the_gain_and_the_room_over_the_best_baseline():
    another_batch = [row(name, 1, shape=(8, 100, 128)) for name in ("separate", "fused")]
    (curve,) = depth.curves(timings.cases(sweep(*at_depth(400), *another_batch, *at_depth(100))))
    assert [point.case.gemm.in_features for point in curve] == [100, 400]
    assert [point.gain.value for point in curve] == pytest.approx([4 / 2, 7 / 5])
    assert [point.room for point in curve] == pytest.approx([3 / 1, 6 / 4])


def test_the_figure_of_depths_says_where_it_has_no_bound():
    untraced = [row(name, 1, shape=(64, 200, 128)) for name in ("separate", "fused")]
    html, _ = render(sweep(*at_depth(100), *untraced, *at_depth(400)))
    assert "It has no point at 200, for want of" in html


def test_a_sweep_of_the_depth_alone_opens_with_that_figure():
    html, figure = render(in_half(sweep(*at_depth(100), *at_depth(400))))
    assert "<h1>What is fusion worth at each depth, in bf16?" in html and "1.40x at 64x400x128 to 2.00x at" in html
    assert "at 64 x n x 128, on Test GPU, bf16" in figure.svg
    assert html.count("<figcaption>What fusion is worth against the depth") == 1
