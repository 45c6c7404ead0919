"""The scripts in benchmarks/ that fit the cost model and the dispatch heuristic, on timings with known constants."""

import importlib
import random
from pathlib import Path

import pandas as pd
import pytest
import torch

from fuselab.build import plans

FACTORS = (1.5, 0.7, 1.3, 0.6)  # by which the made-up GPU's constants differ from the present ones, in turn
SEED_OF_SMALL_SHAPES = 93  # its first layer and its first batched product are quick to time


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def made_up_timings(fitting, count, noise):
    """Returns a model, and the timings of a GPU that follows it. Every plan takes 5 µs more, and is off by `noise`."""
    present, draw = plans.cost_model(), random.Random(0)
    truth = plans.CostModel(*(getattr(present, name) * FACTORS[i % 4] for i, name in enumerate(fitting.CONSTANTS)))

    def ns(problem, plan):
        cost = 3000 if plan.method == plans.Method.SMALL else plans.cost_ns(problem, plan, truth)
        return (5000 + cost) * draw.lognormvariate(0, noise)

    return truth, [
        fitting.Timings(problem, {plan.config: ns(problem, plan) for plan in plans.candidates(problem)})
        for problem in fitting.random_problems(count, seed=0, sm_count=114)
    ]


def test_the_fit_finds_the_constants_that_made_the_timings(script, tmp_path):
    fitting = script("fit_cost_model")
    truth, timings = made_up_timings(fitting, count=60, noise=0)
    fitting.write(tmp_path / "plans.csv", timings)
    fitted = fitting.fit(fitting.read(tmp_path / "plans.csv"))
    for name in fitting.CONSTANTS:
        assert getattr(fitted, name) == pytest.approx(getattr(truth, name), rel=0.02), name


def test_a_fit_to_noisy_timings_chooses_better_at_other_shapes(script, capsys):
    fitting = script("fit_cost_model")
    _, timings = made_up_timings(fitting, count=90, noise=0.01)
    fitting.report([one for one in timings if one.descriptor.m > 128])  # the small kernel's limits are not fitted
    *_, present, fitted, _ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert float(fitted.strip(" x")) < 1.04 < float(present.strip(" x"))


def made_up_products(wins):
    draw = random.Random(0)
    rows = pd.DataFrame(
        [[2 ** draw.randint(2, 11) for _ in range(3)] for _ in range(800)], columns=["batch", "in", "out"]
    )
    return rows.assign(kind="plain", matrices=1, speed_up=wins(rows).map({True: 2.0, False: 0.8}), taken=False)


def test_the_rules_limits_are_those_beyond_which_every_shape_won(script, capsys):
    def wins(rows):
        return (rows["batch"] >= 32) & (rows["in"] >= 128) & (rows["out"] >= 16) & (2 * rows.prod(axis=1) >= 2**22)

    rows = made_up_products(wins)
    script("fit_rule").report(rows)
    winners = (rows["speed_up"] > 1).sum()
    assert f"| plain | 800 | 4.194e+06 | 32 | 128 | 16 | {winners}, from 2.00x | none |" in capsys.readouterr().out


def test_no_limits_take_a_shape_that_lost(script):
    fit = script("fit_rule").fit
    with_a_hole = fit(made_up_products(lambda rows: rows["in"] != 256))
    assert with_a_hole["in"].min() == 512 and (with_a_hole["speed_up"] > 1).all()
    assert fit(made_up_products(lambda rows: rows["in"] < 0)).empty


@pytest.mark.slow
def test_each_kind_of_product_is_timed_and_described_as_that_kind(script):
    fitting, described = script("fit_rule"), {}
    for kind in fitting.KINDS:
        ((subject, product),) = fitting.random_subjects(kind, count=1, seed=SEED_OF_SMALL_SHAPES, device="cpu")
        row = fitting.time_one(kind, subject, product)
        assert row["speed_up"] > 0 and (row["batch"], row["in"]) == subject.x.shape[-2:]
        flags = ("x_transposed", "weight_transposed", "indirect", "has_epilogue")
        described[kind] = [flag for flag in flags if getattr(product, flag)] + ["matrices"] * (row["matrices"] > 1)
    assert described == {
        "plain": [],
        "x transposed": ["x_transposed"],
        "weight transposed": ["weight_transposed"],
        "training": ["indirect"],
        "epilogue": ["has_epilogue"],
        "batched": ["weight_transposed", "matrices"],
    }


def test_the_limits_for_half_types_are_the_widest_that_take_no_loss(script):
    rows = made_up_products(lambda rows: rows["in"] <= 1024).assign(batch=lambda rows: 1024 * rows["batch"])
    rows.loc[rows["batch"] * rows["out"] < 2**23, "speed_up"] = 0.99
    fitting = script("fit_half_rule")
    assert fitting.fit(rows) == (1024, 2**23)
    assert fitting.fit(rows.assign(speed_up=0.9)) is None


@pytest.mark.gpu
def test_every_plan_is_timed_on_a_gpu(script):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    problem = plans.describe(2048, 2048, 2048, sm_count=torch.cuda.get_device_properties(0).multi_processor_count)
    _, ns = script("fit_cost_model").time_every_plan(problem, torch.device("cuda:0"))
    assert list(ns) == [plan.config for plan in plans.candidates(problem)]
    assert ns[plans.choose(problem).config] < ns[plans.Config(plans.Method.TILES, 32, 1)]
