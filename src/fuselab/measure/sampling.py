"""Interleaves variants, and decides when to stop."""

import random
import time
from collections.abc import Callable, Mapping

from fuselab.measure.statistics import FEWEST_SAMPLES, estimate

MIN_ROUNDS, MAX_ROUNDS = 20, 500


def interleave(
    samplers: Mapping[str, Callable[[], float]],
    precision: float,
    budget_s: float,
    seed: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Takes one sample of each variant per round, in a new order each time, so that drift affects all alike.

    It ends when every interval is tight. A variant that has used up its budget stops once it has enough samples.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    spent = dict.fromkeys(samplers, 0.0)
    active = list(samplers)
    shuffle = random.Random(seed).shuffle
    for rounds in range(1, MAX_ROUNDS + 1):
        shuffle(active)
        for name in active:
            start = clock()
            samples[name].append(samplers[name]())
            spent[name] += clock() - start
        if rounds >= FEWEST_SAMPLES:
            active = [name for name in active if spent[name] < budget_s]
        if rounds >= MIN_ROUNDS and all(estimate(samples[name]).spread <= precision for name in active):
            break
    return samples
