"""Made-up records with one outcome give one conclusion, and with the opposite outcome the opposite."""

import pytest

from fuselab.analysis import claims, fusion, gaps, kernels, models, overview, steps, sustained, timings, tuned, winners
from fuselab.measure.readings import Sustained
from fuselab.report.sweep import opening
from fuselab.report.wording import on_claims, on_fusion, on_gaps, on_kernels, on_models, on_steps, on_tuned, on_winners
from fuselab.store.records import Counters, KernelCounters
from fuselab.variants.registry import VARIANTS
from made_up import CEILINGS, SHAPE, held, on_a_cpu, row, sweep

BATCHNORM = {"workload": "scale_batchnorm"}


def timed(ceilings=CEILINGS, **ms):
    made = sweep(*(row(name, value) for name, value in ms.items()), ceilings=ceilings)
    return made, timings.cases(made)[0]


def worded_claims(made):
    return [on_claims.worded(found, made.manifest.machine) for found in claims.claims(made, timings.cases(made))]


def claim(number, *rows):
    return worded_claims(sweep(*rows))[number - 1]


def headline(**ms):
    _, case = timed(**ms)
    return on_winners.headline(winners.winner_of(case), case.precision)


@pytest.mark.parametrize(
    ("ms", "words"),
    [
        (1, ["tuned wins", "2.000x (1.996 to 2.004) faster than eager, the best fp32 baseline"]),
        (3, ["eager wins in fp32"]),
        (1.999, ["no clear winner", "within the noise of eager"]),
    ],
)
def test_the_headline(ms, words):
    *in_fp32, aside = headline(eager=2, tuned=ms, eager_bf16=0.1)
    assert all(word in " ".join(in_fp32) for word in words) and "bf16" not in " ".join(in_fp32)
    assert aside == "eager_bf16 is faster, but in a lower precision."


def test_the_headline_without_a_baseline_or_a_rival():
    assert "no fp32 baseline" in headline(fused=2, tuned=1)[1]
    assert "only fp32 variant" in headline(fused=2)[0]


@pytest.mark.parametrize(
    ("unfused", "fused", "title", "words"),
    [
        (101, 100, "Why does a fused epilogue beat", "Because of the GEMM|faster than manual_naive, and the GEMM"),
        (3.1, 4, "Why does a fused epilogue beat", "Because of the fusion|faster than manual_naive, and how the"),
        (1.1, 0.5, "Why does a manual GEMM beat", "Because of the GEMM|slower than manual_naive, and the GEMM"),
        (3.1, 1, "Why does a manual GEMM beat", "Because of the fusion|slower than manual_naive, and how the"),
        (3, 2, "Does a fused epilogue beat", "Not measurably|no gap to explain"),
    ],
)
def test_the_gap_is_split_and_put_down_to_its_larger_part(unfused, fused, title, words):
    made, case = timed(separate=3, fused=2, manual_naive_unfused=unfused, manual_naive=fused)
    (breakdown,) = gaps.breakdowns(case)
    question, answer = opening(made, case)
    in_short, at_length = words.split("|")
    assert question.startswith(title) and in_short in answer[0] and at_length in on_gaps.split(breakdown)
    assert "fp32" in answer[-1]
    assert breakdown.gemm_ms + breakdown.fusion_ms == pytest.approx(fused - 2)


def test_the_steps_gains_multiply_to_the_whole_way_when_a_step_is_missing():
    found = steps.steps(*timed(manual_naive=60, manual_tiled=12, fused=3, tuned=1, eager=4))
    assert [step.gain and round(step.gain.value) for step in found] == [None, 5, 4, 3]


def test_several_models_open_with_their_sustained_gain_only_if_each_has_one():
    def model(workload, sustained_ms):
        rows = row("eager", 8, workload=workload), row("tuned", 1, workload=workload)
        held = (ms and Sustained(median_ms=ms, calls=9) for ms in (8, sustained_ms))
        timed = (one.timing.model_copy(update={"sustained": own}) for one, own in zip(rows, held, strict=True))
        return [one.model_copy(update={"timing": timing}) for one, timing in zip(rows, timed, strict=True)]

    def opening_of(*rows):
        standings = models.standings(timings.cases(sweep(*rows)))
        return " ".join(on_models.across(standings, 2, models.sustained_gains(standings)))

    both = opening_of(*model("sigmoid_residual", 1), *model("scale_batchnorm", 4))
    assert "4.00x the speed of PyTorch's best under sustained load" in both and both.endswith("it is 8.00x.")
    only_one = opening_of(*model("sigmoid_residual", 1), *model("scale_batchnorm", None))
    assert "8.00x the speed of PyTorch's best, " in only_one


@pytest.mark.parametrize(("sustained_ms", "words"), [(2.5, "it loses, with 0.800x"), (1.6, "load it has 1.25x")])
def test_a_winner_in_short_turns_is_also_given_under_sustained_load(sustained_ms, words):
    (case,) = timings.cases(sweep(held("tuned", 1, sustained_ms), held("eager", 2, 2)))
    assert words in on_winners.headline(winners.winner_of(case), "fp32")[-1]


def test_the_opening_quotes_the_sustained_figure_first_and_the_table_has_the_ceiling():
    ours = held("tuned", 1, 1.25, three_fp16_gemms=Sustained(median_ms=1, calls=9))
    baselines = held("eager", 4, 6), held("compiled", 4.5, 5), held("eager_bf16", 0.3, 0.3)
    made = sweep(*timed(separate=3, fused=2, manual_naive_unfused=9, manual_naive=8)[0].rows, ours, *baselines)
    (case,) = timings.cases(made)
    assert "4.00x the speed of PyTorch's best under sustained load" in opening(made, case).answer[-1]
    lines = [(line.row and line.row.variant, round(line.speedup, 2)) for line in sustained.lines(case)]
    assert lines == [("tuned", 4), ("compiled", 1), ("eager", 0.83), (None, 5)]


@pytest.mark.parametrize(("ms", "sectors", "evidence"), [(1, 400, "4.00x fewer sectors a load request"), (8, 1600, "")])
def test_a_rung_is_compared_with_the_one_below_and_its_counters(ms, sectors, evidence):
    def rung(name, ms, sectors):
        made = row(name, ms, kernels=[("k", "gemm", ms)])
        values = {"load_requests": 100, "load_sectors": sectors}
        return made, KernelCounters(workload=made.workload, shape=SHAPE, variant=name, kernel="k", values=values)

    rows, counted = zip(rung("manual_naive", 4, 1600), rung("manual_coalesced", ms, sectors), strict=True)
    made = sweep(*rows, counters=Counters(kernels=counted))
    found = steps.ladder(made, timings.cases(made)[0])[1]
    assert (found.gain.value, on_steps.evidence(found.evidence)) == (4 / ms, evidence)


@pytest.mark.parametrize(("saved_ms", "words"), [(0.025, "at 1 of 1"), (0.005, "saves less"), (0.1, "saves more")])
def test_fusions_gain_is_predicted_from_bytes_and_launches(saved_ms, words):
    step = ("k", "epilogue", 0.01)
    made = sweep(row("separate", 0.2 + saved_ms, kernels=[step] * 3), row("fused", 0.2, kernels=[step]))
    found = fusion.prediction(timings.cases(made)[0], CEILINGS, on_gpu=True)
    assert found.predicted_ms == pytest.approx(5 * 4 * 2**20 / 1e9 + 2 * 0.002)
    assert found.measured_ms == pytest.approx(saved_ms) and words in on_fusion.predictions([found])


@pytest.mark.parametrize(
    ("ms", "ceilings", "words", "explained"),
    [
        (0.01, CEILINGS, "faster", True),
        (0.03, CEILINGS, "faster", False),
        (0.01, None, "faster", False),
        (0.1, CEILINGS, "slower", False),
    ],
)
def test_the_tensor_cores_are_the_reason_only_where_the_fp32_ceiling_is_passed(ms, ceilings, words, explained):
    text = " ".join(on_tuned.against_library(tuned.against_library(*timed(ceilings, fused=0.05, tuned=ms))))
    assert f"{words} than fused" in text and ("because" in text) == explained


def test_the_summary_of_the_predictions_counts_what_the_table_shows_and_names_the_noise():
    made = sweep(row("separate", 0.22, noise=0.5), row("fused", 0.2))
    found = fusion.prediction(timings.cases(made)[0], CEILINGS, on_gpu=True)
    text = on_fusion.predictions([found])
    assert on_fusion.outcome(found) == "within 25%, but noisy" and "at 1 of 1" in text and "cannot test it" in text


@pytest.mark.parametrize(
    ("gemm", "epilogue", "words"),
    [
        (90, 23, "would gain 1.26x"),
        (150, 30, "set aside: it has 180 ms of kernels, in a call of 113 ms"),
        (105.6, 7.4, "set aside: its epilogue is too short to explain fusion's 1.17x"),
    ],
)
def test_a_trace_that_disagrees_with_the_timing_is_set_aside(gemm, epilogue, words):
    separate = row("separate", 113, kernels=[("mm", "gemm", gemm), ("add", "epilogue", epilogue)])
    (case,) = timings.cases(sweep(separate, row("fused", 113 / 1.17)))
    assert words in on_fusion.bound(fusion.bound(case))


def test_a_time_under_the_physical_floor_is_flagged():
    found = kernels.under_floor(timed(fused=0.005)[0])[row("fused").key]
    assert "5.00 µs, is under the physical floor" in on_kernels.under_floor(found)
    assert not kernels.under_floor(timed(fused=0.03, tuned=0.012)[0])


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    made = row("tuned", 1, kernels=[("split", "gemm", 0.2), ("normalise", "epilogue", 0.5)], early=0.1)
    assert kernels.time_in(made, "epilogue") == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("manual", "words"),
    [
        ((1, 1, 3, 3), "2 of 4 shapes, where batch is at most 16."),
        ((3, 3, 1, 1), "batch is at least 64."),
        ((3, 1, 3, 3), "the shape is 16x8x8."),
        ((3,) * 4, "0 of 4 shapes."),
    ],
)
def test_where_a_manual_gemm_wins(manual, words):
    rows = [
        row(name, ms, shape=(batch, 8, 8))
        for batch, its in zip((4, 16, 64, 256), manual, strict=True)
        for name, ms in (("fused", 2), ("manual_tiled", its))
    ]
    found = winners.wins_over_library("manual_gemm", timings.cases(sweep(*rows)))
    assert on_winners.wins_over_library(found).endswith(words)


@pytest.mark.parametrize(
    ("ms", "error", "front"), [(2, 1e-7, "eager_bf16 tuned"), (0.5, 1e-7, "tuned"), (4, 1e-5, "eager_bf16 eager")]
)
def test_the_pareto_front(ms, error, front):
    made = sweep(row("eager_bf16", 1, error=1e-3), row("eager", 3, error=1e-6), row("tuned", ms, error=error))
    assert [found.variant for found in winners.pareto_front(timings.cases(made)[0])] == front.split()


@pytest.mark.parametrize(
    ("number", "winner", "loser", "even"),
    [
        (1, "fused", "manual_tiled", 1),
        (2, "fused", "separate", 1.2),
        (3, "eager", "tuned", 1),
        (5, "separate", "separate_strided", 1),
        (6, "separate", "separate_atomic", 1),
    ],
)
def test_a_claim_about_speed_follows_the_records(number, winner, loser, even):
    def verdict(*ratios):
        shapes = [(2**power, 8, 8) for power in range(1, len(ratios) + 1)]
        pairs = zip(shapes, ratios, strict=True)
        return claim(
            number, *(row(name, ms, shape=s, **BATCHNORM) for s, r in pairs for name, ms in ((winner, 1), (loser, r)))
        )

    assert verdict(2, 2).verdict == "holds" and "2.000x (1.996 to 2.004)" in verdict(2).evidence
    assert verdict(0.9, 0.9).verdict == "fails"
    assert verdict(0.9, 0.9, 2, 2).verdict == "holds only where batch is at least 8"
    assert verdict(even).verdict == "not tested here" and "interval allows either" in verdict(even).evidence
    assert claim(number, row(winner, 1)).verdict == "not tested here"


def test_the_claim_about_the_library_names_the_one_that_ran():
    rows = row("eager", 1), row("tuned", 2)
    on_gpu, on_cpu = sweep(*rows), on_a_cpu(*rows)
    assert "cuBLAS" in repr(worded_claims(on_gpu)[2])
    assert "cuBLAS" not in repr(worded_claims(on_cpu)[2])


@pytest.mark.parametrize(("error", "verdict"), [(5e-7, "holds"), (1e-7, "fails")])
def test_the_claim_that_a_manual_gemm_is_less_accurate(error, verdict):
    assert claim(4, row("fused", 1, error=1e-7), row("manual_naive", 9, error=error)).verdict == verdict


@pytest.mark.parametrize(
    ("strided", "few", "verdict"), [(3, 1.1, "holds"), (3, 2.9, "fails"), (1, 0.5, "not tested here")]
)
def test_the_claim_about_the_number_of_blocks(strided, few, verdict):
    times = {"separate": 1, "separate_strided": strided, "separate_few_blocks": few}
    assert claim(7, *(row(name, ms, **BATCHNORM) for name, ms in times.items())).verdict == verdict


def test_the_claim_that_omissions_show():
    def omission(name, passes_allclose):
        return row(name, error=1, status="wrong", passes_allclose=passes_allclose, **BATCHNORM)

    no_scale = omission("faulty_no_scale", False)
    assert claim(8, no_scale, omission("faulty_no_affine", False)).verdict == "holds"
    assert claim(8, no_scale, omission("faulty_no_affine", True)).verdict == (
        "holds only where the parameters are random, or where what is left out is the scale"
    )
    unseen = row("faulty_no_affine", passes_allclose=False, **BATCHNORM)  # with random parameters
    assert claim(8, no_scale, unseen).verdict == (
        "holds only where what is left out is the scale, or where the parameters are default"
    )
    assert claim(8, row("faulty_no_scale", **BATCHNORM)).verdict == "fails"
    assert claim(8, row("eager", 1)).verdict == "not tested here"


@pytest.mark.parametrize(
    ("name", "status", "at_witness", "is_finding"),
    [
        ("fused", "wrong", False, True),
        ("fused", "timeout", False, True),
        ("fused", "skipped", False, False),
        ("faulty_no_residual", "correct", True, True),
        ("faulty_no_residual", "build_failed", True, True),
        ("faulty_no_residual", "correct", False, False),
        ("faulty_no_residual", "crashed", True, False),
    ],
)
def test_what_counts_as_a_finding(name, status, at_witness, is_finding):
    made = sweep(row(name, status=status, shape=VARIANTS[name].witness if at_witness else SHAPE))
    assert bool(overview.surprises(made)) == is_finding


def test_a_faulty_variant_is_shown_at_its_witness_shape_and_any_other_at_its_smallest():
    shapes = [(2, 2, 2), VARIANTS["faulty_no_residual"].witness, (99, 99, 99)]
    made = sweep(*(row(name, status="wrong", shape=s) for s in shapes for name in ("faulty_no_residual", "fused")))
    assert [found.shape.gemm for found in overview.failures(made)] == [shapes[1], shapes[0]]
