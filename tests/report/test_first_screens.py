"""A report's headline, figure and tables agree, also with ties and with disturbed timings."""

import re

import pytest
from matplotlib.text import Annotation

from fuselab.analysis import candidates, overview, scores, timings, winners
from fuselab.report import canvas, figures, page
from fuselab.report.sweep import opening
from fuselab.report.wording import on_bench, on_candidates, on_winners
from fuselab.store import results
from fuselab.verdicts import Diagnosis
from made_up import bench, row, sweep

SMALL = (8, 64, 64)


def text_of(made):
    return re.sub(r'data:image[^"]*', "", page.render(made, results.table(made)).html)


def disturbed(one):
    return one.model_copy(update={"timing": one.timing.model_copy(update={"disturbed": "another program ran"})})


def scored(made):
    return scores.scored(results.table(made), made.manifest)


def headline(made):
    return " ".join(on_bench.headline(scored(made), "KernelBench"))


def test_where_most_manual_gemms_win_the_title_does_not_say_that_they_lose():
    times = {"manual_naive": 9, "manual_naive_unfused": 10, "manual_tiled": 1.5, "manual_registers": 1}
    made = sweep(*(row(name, ms) for name, ms in {**times, "separate": 3, "fused": 2}.items()))
    question, answer = opening(made, timings.cases(made)[0])
    assert question.startswith("Does a fused") and answer[0] == "That depends on the GEMM."
    assert "But manual_tiled and manual_registers beat it, manual_registers by 2.00x." in answer


def test_a_lead_within_the_noise_is_no_win_anywhere():
    close = row("eager", 1.01, noise=0.2), row("tuned", 1, noise=0.2)
    made = sweep(*close, row("eager", 2, shape=SMALL), row("tuned", 1, shape=SMALL))
    assert "at 1 of 2 shapes, and leads within the noise at 1" in on_winners.overall(
        winners.overall(timings.cases(made))
    )
    assert overview.ranking(results.table(made)).set_index("variant").wins.to_dict() == {"tuned": 1, "eager": 0}


def test_a_disturbed_shape_keeps_its_errors_and_says_why_it_has_no_speed_up():
    small = [disturbed(row(name, 1, shape=SMALL, error=4.2e-7)) for name in ("eager", "tuned")]
    other = [disturbed(row("eager", 1, workload="scale_batchnorm", shape=s, error=5.3e-7)) for s in (SMALL, (9, 9, 9))]
    text = text_of(sweep(*small, row("eager", 2), row("tuned", 1), *other)).partition('id="all"')[0]
    assert "Timings at 8x64x64 were disturbed" in text and text.count("4.2e-7") == 2
    assert "scale_batchnorm:</strong> every timing was disturbed" in text and text.count("5.3e-7") == 2


def test_an_error_map_names_its_tensor_and_a_blue_one_says_so():
    def caption(**given):
        return figures.error_map(Diagnosis(trial="timed", size=(1, 2), **given)).caption

    assert re.search("in bn.running_var.*Red is over", caption(tensor="bn.running_var", error_map=((2.0, -1.0),)))
    assert re.search("in output.*No single element", caption(error_map=((-2.0, -1.0),)))


def test_the_labels_of_dots_that_nearly_meet_do_not_overlap():
    figure, (axes,) = canvas.new_figure(height=3.7)
    axes.set(xlim=(0, 2), ylim=(0, 2))
    canvas.label_points(figure, axes, [(f"manual_registers {n}", (1 + n / 100, 1)) for n in range(4)])
    boxes = [child.get_window_extent() for child in axes.get_children() if isinstance(child, Annotation)]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 4


def test_ties_in_a_bench_are_called_ties():
    text = headline(bench(a={1: [2.0], 2: ["wrong"]}, b={1: ["crashed"], 2: [2.0]}, c={1: [0.5]}))
    assert text.startswith("a and b tie for the lead: each scores 50%") and "the best" not in text


def test_a_bench_in_which_nothing_was_judged_has_no_score():
    assert "%" not in headline(bench(a={1: ["skipped"], 2: ["skipped"]}))


def test_a_check_does_not_count_candidates_that_were_not_judged_against_their_author():
    def tally(*statuses):
        return on_candidates.tally(candidates.outcomes(bench(a={1: statuses}).rows))[0]

    assert tally(2.0, "wrong") == "1 of 2 candidates is correct."
    assert tally(2.0, "skipped", "unjudged") == "1 of 3 candidates is correct, and 2 could not be judged."
    assert tally("skipped", "skipped") == "None of the 2 candidates could be judged."


def test_the_headline_counts_what_the_table_of_differences_lists():
    made = bench(a={1: ["wrong"], 2: ["unjudged"], 3: [2.0]})
    assert "passes 2 attempts that fuselab does not; 1 of those it could not judge" in headline(made)


def test_the_curve_starts_at_fast_0_with_a_disturbed_attempt():
    made = bench(a={1: [2.0], 2: [3.0]})
    found = scored(made.model_copy(update={"rows": [disturbed(made.rows[0]), made.rows[1]]}))
    assert scores.fast_curve(found.attempts, 2, [0, 1]) == pytest.approx(
        [found.scores.fast_0[0], found.scores.fast_1[0]]
    )
