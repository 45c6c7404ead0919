"""Interleaves variants, and decides when to stop."""

import math
import random
import time
from collections.abc import Callable, Mapping

from fuselab.measure.statistics import FEWEST_SAMPLES, estimate

MIN_ROUNDS, MAX_ROUNDS = 20, 500
HOPELESS = 10  # times slower than another. No interval is needed to tell the two apart


def interleave(
    samplers: Mapping[str, Callable[[], float]],
    precision: float,
    budget_s: float,
    seed: int,
    clock: Callable[[], float] = time.perf_counter,
    *,
    hopeless_ms: float = math.inf,
) -> dict[str, list[float]]:
    """Takes one sample of each variant per round, in a new order each time, so that drift affects all alike.

    It ends when every interval is tight. A variant that has used up its budget stops once it has enough samples.
    One whose samples are over `hopeless_ms`, and far over another's, stops at once.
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
        longest_ms = max(hopeless_ms, HOPELESS * min(own[0] for own in samples.values()))
        active = [name for name in active if min(samples[name]) <= longest_ms]
        if rounds >= FEWEST_SAMPLES:
            active = [name for name in active if spent[name] < budget_s]
        if rounds >= MIN_ROUNDS and all(estimate(samples[name]).spread <= precision for name in active):
            break
    return samples
