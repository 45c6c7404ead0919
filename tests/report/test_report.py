import re
from dataclasses import replace

import pytest

from fuselab.analysis import timings
from fuselab.report import canvas, figures
from fuselab.report import page as report
from fuselab.store import results
from fuselab.store.records import Sweep
from made_up import row, sweep, with_manifest

ATTACK = "<script>alert(1)</script>"


def render(made):
    return report.render(made, results.table(made))


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([], "Nothing was timed"),
        ([row("eager", 1)], "The only fp32 variant timed is eager"),
        ([row("eager", status="crashed", checks=()), row("eager_bf16", 1)], "No fp32 variant was timed"),
        ([row("fused", 1, error=0), row("tuned", 2, error=0)], "no fp32 baseline"),
        ([row("fused", status="crashed", cause="It fell over.", checks=())], "It fell over."),
    ],
    ids=["no rows", "one row", "no fp32", "no baseline", "failures only"],
)
def test_a_thin_sweep_gives_a_sensible_page(rows, words):
    page = re.sub(r"data:image[^\"]*", "", render(sweep(*rows, ceilings=None))[0])
    assert words in page and "not measured, so there is no roofline" in page
    assert not re.search(r"\b(nan|None)\b", page) and page.count("Not tested here") >= (7 if rows else 0)


def test_names_and_compiler_output_stay_text():
    made = sweep(
        row("fused", status="build_failed", cause=ATTACK, detail=ATTACK), row("tuned", 1, kernels=[(ATTACK, "gemm", 1)])
    )
    text = made.model_dump_json().replace("Test GPU", f"{ATTACK} $x^$").replace('"tuned":', f'"{ATTACK}":')
    text = text.replace('"variant":"tuned"', f'"variant":"{ATTACK}"')
    page, figure = render(Sweep.model_validate_json(text))
    assert ATTACK not in page + figure.svg and page.count("&lt;script&gt;alert") >= 6


def check_of(*rows):
    """Each row is a candidate named after a built-in variant, but for eager."""
    made = sweep(*(one if one.variant == "eager" else one.model_copy(update={"family": "candidate"}) for one in rows))
    return with_manifest(made, command="check", files=("model.py",), config={"precision": "fp32", "mode": "train"})


def test_a_candidate_that_is_right_at_one_size_only_is_wrong_and_not_the_fastest():
    small, large = (8, 8, 8), (64, 64, 64)
    both = [row(name, ms, shape=shape) for shape in (small, large) for name, ms in (("eager", 4), ("fused", 3))]
    made = check_of(*both, row("tuned", status="wrong", cause="Off.", shape=small), row("tuned", 1, shape=large))
    page, figure = render(made)
    assert "1 of 2 candidates is correct." in page and "The fastest correct candidate is fused" in page
    assert "It is wrong at 8x8x8." in page and ">tuned<" not in figure.svg and ">fused<" in figure.svg


def test_terms_are_defined_for_the_check_that_failed_whatever_a_cause_says():
    wrong = row("fused", status="wrong", error=0.5, cause="Off.")
    checks = (replace(wrong.verdict.checks[0], trial="offset"),)
    on_offset = wrong.model_copy(update={"verdict": replace(wrong.verdict, checks=checks)})
    page = render(sweep(on_offset, row("tuned", status="crashed", cause="It raised: the timed input", checks=()))).html
    assert "The offset input is" in page and "An error in norm is" in page and "The timed input is" not in page


def test_a_users_model_is_shown_by_its_path():
    paths = {"workloads": {"sigmoid_residual": ""}, "workload_paths": {"sigmoid_residual": "/mine/model.py"}}
    assert "<code>/mine/model.py</code>" in render(with_manifest(sweep(row("eager", 1)), **paths)).html


def test_a_candidates_speed_up_can_be_worked_out_from_its_figure():
    slow = row("fused", 5.24)
    slow = slow.model_copy(update={"timing": slow.timing.model_copy(update={"baseline_ms": (5.3,) * 6})})
    assert "5.24 ms against 5.30 ms: 1.01x" in render(check_of(row("eager", 3.6), slow))[1].svg


def test_errors_that_are_nearly_equal_get_ticks_that_differ():
    (case,) = timings.cases(sweep(row("eager", 2, error=7.1e-7), row("fused", 1, error=7.2e-7)))
    with canvas.style():
        ticks = re.findall(r">(\de-\d)<", figures.accuracy(case, "fp32").svg)
    assert len(ticks) == len(set(ticks)) > 1


@pytest.mark.filterwarnings("error")
def test_a_name_in_chinese_is_drawn_without_a_warning():
    text = sweep(row("eager", 2), row("fused", 1)).model_dump_json().replace("sigmoid_residual", "模型")
    assert "模型" in render(Sweep.model_validate_json(text))[1].svg
