import math
from dataclasses import replace
from itertools import combinations

import pytest

import made_up
from fuselab.analysis import bench, regressions, scores
from fuselab.report import terminal
from fuselab.store import results


def scored(sweep):
    return scores.scored(results.table(sweep), sweep.manifest)


def test_each_problem_weighs_the_same_and_one_that_a_run_lacks_counts_as_zero():
    made = made_up.bench(a={1: [3, 1.5, 0.5, "wrong"], 2: [1.0, "skipped"]}, b={3: [4]})
    a, b = scored(made).scores.to_dict("records")
    assert {key: value for key, value in a.items() if key != "run" and "own_" not in key} == pytest.approx(
        {
            **{"level": 1, "problems": 3, "samples": 6, "correct": 4, "not_judged": 1},
            **{"fast_0": (3 / 4 + 1 / 2) / 3, "fast_1": 2 / 4 / 3, "fast_2": 1 / 4 / 3},
            **{"pass_at_1": (3 / 4 + 1 / 2) / 3, "pass_at_2": 2 / 3},
            **{"geomean_speedup": 2.25**0.25, "kernelbench_fast_0": (1 + 1 / 2) / 3},
        }
    )
    assert b["fast_2"] == b["pass_at_1"] == pytest.approx(1 / 3) and math.isnan(b["pass_at_2"])
    own = scored(made).attempts.query("run == 'a'")
    assert scores.fast_curve(own, 3, [0, 1, 2]) == pytest.approx([a["fast_0"], a["fast_1"], a["fast_2"]])


def test_own_scores_count_only_attempts_that_are_known_to_run_a_kernel_of_their_own():
    made = made_up.bench(a={1: [3, 1.5, 0.5, 2, "wrong"]})
    assert scored(made).scores[["own_fast_0", "own_fast_1"]].isna().all(axis=None)
    kernels = (True, False, True, None, True)
    made.rows[:] = [row.model_copy(update={"own_kernel": own}) for row, own in zip(made.rows, kernels, strict=True)]
    (line,) = scored(made).scores.to_dict("records")
    assert [line[name] for name in ("fast_0", "fast_1", "own_fast_0", "own_fast_1")] == pytest.approx(
        [0.8, 0.6, 0.4, 0.2]
    )
    printed = terminal.of_bench(results.table(made), made.manifest)
    assert "40% (own_fast_0) and 20% (own_fast_1)" in printed and "For 1 correct attempt it is not known" in printed


@pytest.mark.parametrize(("k", "samples", "correct"), [(1, 5, 2), (3, 7, 2), (4, 5, 2), (2, 4, 0)])
def test_pass_at_k_is_the_share_of_draws_with_a_correct_sample(k, samples, correct):
    draws = [min(draw) < correct for draw in combinations(range(samples), k)]
    assert scores.pass_at(k, samples=samples, correct=correct) == pytest.approx(sum(draws) / len(draws))


def test_a_disturbed_timing_is_marked_and_kept_out_of_scores_and_comparisons():
    calm, made = made_up.bench(a={1: [100, 1.5]}), made_up.bench(a={1: [50, 1.5]})
    timing = made.rows[0].timing.model_copy(update={"disturbed": "Another process used the GPU."})
    made.rows[0] = made.rows[0].model_copy(update={"timing": timing})
    (line,) = scored(made).scores.to_dict("records")
    assert (line["fast_0"], line["fast_1"], line["fast_2"], line["geomean_speedup"]) == pytest.approx((1, 0.5, 0, 1.5))
    table = results.table(made)
    assert list(table.disturbed.notna()) == [True, False] and "1 disturbed timing" in terminal.of_bench(
        table, made.manifest
    )
    printed = terminal.of_candidates(table, made.rows)
    assert "disturbed" in printed and "Another process" in printed and "50.0x" not in printed
    assert [change.outcome for change in regressions.compare(calm, made, 0.1).rows] == ["unclear", "same"]


def test_an_attempt_with_two_faults_counts_under_both_and_a_missing_one_is_not_judged():
    made = made_up.bench(a={1: ["wrong", "wrong", "crashed", 2]})
    verdict = replace(made.rows[0].verdict, cause_kind="layout+unknown")
    made.rows[:] = [made.rows[0].model_copy(update={"verdict": verdict}), *made.rows[1:3]]
    found = scored(made)
    assert bench.failures_by_kind(found.attempts).a.to_dict() == {"unknown": 2, "crashed": 1, "layout": 1}
    assert found.scores[["samples", "not_judged", "fast_0"]].to_numpy().tolist() == [[4, 1, 0]]
