"""The script that draws the README's figure of fusion against depth."""

import runpy
from pathlib import Path

import pandas as pd

gains_in = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/draw_depth.py"))["gains_in"]
COLUMNS = ["variant", "family", "precision", "status", "latency_ms", "sustained_ms"]


def table(*lines):
    return pd.DataFrame(lines, columns=COLUMNS).assign(in_features=256, backward="yes", disturbed=None)


def test_gains_are_over_the_best_correct_baseline_under_each_load():
    gains = gains_in(
        table(
            ("eager", "baseline", "bf16", "correct", 4, 5),
            ("compiled", "baseline", "bf16", "correct", 3, 8),
            ("compiled_autotuned", "baseline", "bf16", "wrong", 1, 1),
            ("separate", "separate_kernels", "bf16", "correct", 6, None),
            ("fused", "fused_epilogue", "bf16", "correct", 3, None),
            ("tuned", "tuned", "bf16", "correct", 2, 4),
        )
    )
    assert gains.label == "bf16, training"
    assert (gains.one_pass[256], gains.inside[256], gains.inside_sustained[256]) == (2, 1.5, 1.25)


def test_the_gain_of_the_fp32_gemm_is_not_drawn_as_one_of_fusion():
    gains = gains_in(table(("eager", "baseline", "fp32", "correct", 4, 4), ("tuned", "tuned", "fp32", "correct", 1, 1)))
    assert gains.inside.empty and gains.inside_sustained.empty
