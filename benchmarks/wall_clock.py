"""Times calls as a program meets them: back to back, with warm caches, and with the host's time included."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROUNDS = 9


def _seconds_each(call: Callable[[], object], count: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def median_seconds(calls: Sequence[Callable[[], object]], device: str, burst_s: float) -> list[float]:
    """Returns the median time of each call.

    Each runs in bursts of about `burst_s`. The bursts alternate, and their order reverses each round.
    """
    counts = []
    for call in calls:
        _seconds_each(call, 2, device)
        counts.append(max(1, round(burst_s / _seconds_each(call, 2, device))))
    times: list[list[float]] = [[] for _ in calls]
    order = list(range(len(calls)))
    for _ in range(ROUNDS):
        for index in order:
            times[index].append(_seconds_each(calls[index], counts[index], device))
        order.reverse()
    return [statistics.median(own) for own in times]
