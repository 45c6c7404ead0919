"""Times calls as a program meets them: back to back, with warm caches, and with the host's time included."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

ROUNDS = 9


class Timed(NamedTuple):
    """A call, and what must be in force while it runs. That is entered outside the timing."""

    call: Callable[[], object]
    within: Callable[[], AbstractContextManager[object]] = nullcontext


def _seconds_each(timed: Timed, count: int, device: str) -> float:
    with timed.within():
        start = time.perf_counter()
        for _ in range(count):
            timed.call()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count


def median_seconds(calls: Sequence[Timed], device: str, burst_s: float) -> list[float]:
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
