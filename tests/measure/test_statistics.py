import random

import pytest

from fuselab.measure.statistics import FEWEST_SAMPLES, estimate


@pytest.mark.parametrize(("count", "rank"), [(6, 1), (9, 2), (20, 6), (50, 18), (100, 40)])
def test_the_interval_ends_at_the_order_statistics_of_the_sign_test(count, rank):
    samples = random.Random(0).sample(range(1, count + 1), count)
    assert estimate(samples) == ((count + 1) / 2, rank, count + 1 - rank)


@pytest.mark.parametrize("count", [FEWEST_SAMPLES, 20, 100])
def test_the_interval_covers_the_true_median_95_times_in_100(count):
    draw = random.Random(0).lognormvariate
    intervals = [estimate([draw(0, 1) for _ in range(count)]) for _ in range(2000)]
    assert 0.94 <= sum(low <= 1 <= high for _, low, high in intervals) / 2000 <= 0.98
