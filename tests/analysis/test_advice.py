"""What a sweep recommends for a user's model."""

import re

import pytest

from fuselab.analysis import advice, models, timings, tuned
from fuselab.report import page, terminal
from fuselab.report.wording.on_advice import recommendation
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Outline
from fuselab.store import results
from made_up import held, row, sweep, with_manifest

NAME = "sigmoid_residual"
SMALL = (8, 64, 64)
GATED = Outline(inside=("tanh", "add"), left=("silu", "mul"))


def of_a_user(*rows, outline=GATED):
    made = with_manifest(sweep(*rows), workload_paths={NAME: "mlp.py"})
    return made.model_copy(update={"evidence": made.evidence.model_copy(update={"outlines": {NAME: outline}})})


def words(*rows, **more):
    made = of_a_user(*rows, **more)
    found = recommendation(advice.advice(made, timings.cases(made)))
    return found._make(map(" ".join, found))


@pytest.mark.parametrize(
    ("sustained_ms", "device", "said"),
    [
        (1.2, "cuda:0", "compiled_fuselab has 0.917x its speed"),
        (1.08, "cuda:0", "compiled_fuselab has 1.02x its speed"),
        (1.0, "cuda:0", 'backend="fuselab"'),
        (1.2, "cpu", 'backend="fuselab"'),
    ],
)
def test_a_gain_in_short_turns_is_recommended_only_if_it_lasts_under_load(sustained_ms, device, said):
    use = words(held("compiled", 1.1, 1.1, device=device), held("compiled_fuselab", 1, sustained_ms, device=device)).use
    assert said in use
    assert use.startswith("Use torch.compile(model).") == ("backend" not in said)


def separate(gemm, fusable, left):
    kernels = [("sgemm", "gemm", gemm), ("fuselab::pass", "epilogue", fusable), ("triton_poi_0", "epilogue", left)]
    return row("separate", gemm + fusable + left, kernels=kernels)


@pytest.mark.parametrize(
    ("times", "noise", "chosen"),
    [
        ({"eager": 2, "compiled": 1.5, "compiled_fuselab": 1}, 0.001, "compiled_fuselab"),
        ({"eager": 2, "compiled": 1.03, "compiled_fuselab": 1}, 0.001, "compiled"),
        ({"eager": 1.2, "compiled": 1.1, "compiled_fuselab": 1}, 0.3, "eager"),
        ({"eager": 2, "fused": 1, "tuned": 0.5, "eager_bf16": 0.1}, 0.001, "eager"),
    ],
    ids=["a clear gain", "a small gain", "noise", "what no call gives"],
)
def test_the_choice_is_the_least_trouble_that_nothing_beats(times, noise, chosen):
    (case,) = timings.cases(sweep(*(row(name, ms, noise=noise) for name, ms in times.items())))
    assert advice.choice(case).row.variant == chosen


def test_a_large_gain_within_the_noise_is_no_advice_to_stay():
    found = words(row("eager", 3, noise=0.9), row("compiled", 1, noise=0.9))
    assert found.use.startswith("These timings are too noisy") and "compiled reads 3.00x" in found.use


def test_the_bound_is_over_the_best_baseline_and_the_larger_steps_are_named():
    found = words(row("eager", 3), row("compiled", 1.5), separate(1, 0.2, 0.8), row("fused", 1.9))
    assert found.use.startswith("Use torch.compile(model).")
    assert "at most 1.50x over the best baseline" in found.fuse and "1.27x slower than compiled" in found.fuse
    assert "fuses tanh and add, which take 200 µs" in found.fuse
    assert "does not fuse silu and mul, which take 800 µs: a kernel of your own should start there" in found.fuse
    assert "start there" not in words(row("eager", 3), separate(1, 0.8, 0.2)).fuse


def test_a_step_that_is_split_with_inductor_is_not_called_both_fused_and_unfused():
    outline = Outline(gathered=("group_norm",), left=("group_norm", "hardtanh"))
    found = words(row("eager", 3), separate(1, 0.2, 0.8), outline=outline).fuse
    assert "fuses a part of group_norm, which takes 200 µs" in found
    assert "does not fuse hardtanh, and the rest of group_norm, which take 800 µs" in found


def test_the_back_end_does_not_stand_for_the_tuned_kernel_since_it_may_run_the_librarys():
    made = sweep(row("eager", 3), row("fused", 2), row("compiled_fuselab", 1))
    (case,) = timings.cases(made)
    assert tuned.against_library(made, case) is None and models.standings([case])[0].gains.keys() == {"fused_epilogue"}


def test_nothing_is_worth_fusing_where_a_baseline_is_all_products():
    assert words(row("eager", 2), row("compiled", 1.02), separate(1, 0.5, 0.5)).fuse.startswith("Nothing:")


def test_a_trace_that_disagrees_with_its_timing_gives_no_bound():
    assert "not known" in words(row("eager", 1, kernels=[("sgemm", "gemm", 5)])).fuse


def test_it_says_where_the_choice_changes_and_what_was_not_tried():
    large = row("eager", 4), row("compiled_fuselab", 1), row("compiled", status="crashed", checks=())
    found = words(*large, row("eager", 0.01, shape=SMALL), row("compiled_fuselab", 0.02, shape=SMALL))
    assert "eager at 8x64x64; compiled_fuselab at 1024x1024x1024" in found.sizes.replace(" x ", "x")
    assert "compiled has the verdict crashed and compiled_autotuned was not in the sweep" in found.untried
    assert "a training step" in found.untried


def test_a_lead_of_tuned_points_to_the_back_end_unless_that_was_swept():
    rows = held("eager", 4, 4), held("tuned", 1, 1.25)
    use = words(*rows).use
    assert use.startswith('Try torch.compile(model, backend="fuselab").') and "3.20x faster than eager" in use
    assert "add compiled_fuselab to variants=" in use and "Otherwise use the model as it is." in use
    for back_end in (row("compiled_fuselab", 4), row("compiled_fuselab", status="crashed", checks=())):
        assert words(*rows, back_end).use.startswith("Use the model as it is.")
    assert words(held("eager", 4, 4), held("tuned", 1, 3.9)).use.startswith("Use the model as it is.")


def test_a_lead_of_tuned_at_other_sizes_is_named_by_the_size_that_varies():
    shallow, deep = (Shape(64, width, 64, 64 * width, (("tokens", 64), ("width", width))) for width in (16, 512))
    times = {shallow: {"eager": 1.5, "tuned": 1}, deep: {"eager": 8, "tuned": 8}}
    found = words(*(row(name, ms, shape=shape) for shape, own in times.items() for name, ms in own.items()))
    assert found.use.startswith("Use the model as it is. At tokens=64,width=512")
    assert "But tuned beats it, by 1.50x at width=16. fuselab's back end" in found.sizes


def test_a_shape_or_a_workload_at_which_nothing_ran_is_named_with_the_reason():
    too_slow = {"status": "skipped", "cause": "It is too slow.", "checks": ()}
    rows = row("eager", 1, shape=SMALL), row("fused", shape=SMALL, **too_slow), row("eager", **too_slow)
    assert words(*rows).untried.endswith("Nothing ran at 1024x1024x1024. It is too slow.")
    assert "Nothing ran" not in words(*rows[:2], row("faulty_no_residual", **too_slow)).untried
    table = results.table(sweep(*rows, row("eager", workload="scale_batchnorm", **too_slow)))
    assert re.findall("Nothing ran.*", terminal.of_variants(table, [])) == [
        "Nothing ran for scale_batchnorm. It is too slow."
    ]


def test_where_nothing_is_fused_the_noise_between_separate_and_fused_is_no_gain():
    apart = separate(1, 0, 1)
    made = of_a_user(row("eager", 2), apart, row("fused", 1.5).model_copy(update={"work": apart.work}))
    html = page.render(made, results.table(made)).html
    assert "separate and fused make the same passes" in html and "of the prediction" not in html


def test_a_users_report_opens_with_it_and_has_no_general_claims():
    rows = row("eager", 3), separate(1, 1, 1), row("fused", 2)
    own, built_in = (page.render(made, results.table(made))[0] for made in (of_a_user(*rows), sweep(*rows)))
    assert f"<h1>How should {NAME} run?" in own and "Worth fusing" in own and 'id="claims"' not in own
    assert "Worth fusing" not in built_in and 'id="claims"' in built_in
