"""Experiments for faults that the output of a single call does not show: races, stray writes and drift."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from fuselab.judge.comparison import Comparison, call_and_compare, compare
from fuselab.judge.rig import Entrant, Rig
from fuselab.judge.subject import Subject
from fuselab.judge.truth import Truth
from fuselab.verdicts import Precision
from fuselab.verdicts.findings import Drift, EarlyRead, Fault, UnfinishedWork

THREAD_S = 0.02  # that a thread of the contender's gets to finish its work
FEWEST_CALLS, MOST_CALLS = 16, 128  # in the search for drift
ENOUGH_S = 0.4  # after which that search ends, once it has made the fewest calls
SLOW_CALLS = 2  # that it makes of a slow contender


class Draws(NamedTuple):
    """What an experiment works with: truths of trials that share their weights, and the class that is met on them."""

    subject: Subject
    entrant: Entrant
    truths: Sequence[Truth]
    precision: Precision


def compared_late(rig: Rig, truth: Truth, precision: Precision) -> tuple[Comparison, Fault | None]:
    """Compares one call whose inputs arrive late, and whose outputs are read early, and looks for a race in it."""
    comparison = compare(rig.call_late(truth.order), truth, precision)
    is_wrong = bool(comparison.symptoms)
    if rig.wrote_later(THREAD_S if is_wrong and not rig.on_gpu else 0):  # nothing can wait for a thread
        return comparison, UnfinishedWork("stream" if rig.on_gpu else "thread")
    if rig.on_gpu and is_wrong and not call_and_compare(rig, truth, precision).symptoms:
        return comparison, EarlyRead()
    return comparison, None


def compared_guarded(rig: Rig, truth: Truth, precision: Precision) -> tuple[Comparison, Fault | None]:
    """Compares one call, and looks for a write past the end of a tensor in it."""
    returned = rig.call_guarded(truth.order)
    return compare(returned, truth, precision), returned.stray


def race(rig: Rig, draws: Draws) -> Fault | None:
    """Finds work on another stream or thread.

    The inputs alternate, so that memory which still holds the last output is not mistaken for the new one.
    """
    for _ in range(1 if rig.slow else 2):
        for truth in draws.truths:
            if fault := compared_late(rig, truth, draws.precision)[1]:
                return fault
    return None


def stray_write(rig: Rig, draws: Draws) -> Fault | None:
    """Finds a write past the end of a tensor."""
    return rig.call_guarded(draws.truths[0].order).stray


def drift(rig: Rig, draws: Draws) -> Fault | None:
    """Calls one instance many times, on the draws in turn, and compares every result."""
    start = time.perf_counter()
    calls_before = rig.calls
    truths = list(itertools.islice(itertools.cycle(draws.truths), SLOW_CALLS if rig.slow else MOST_CALLS))
    returned = rig.calls_again([truth.order for truth in truths])
    for count, truth in enumerate(truths):
        if count >= FEWEST_CALLS and time.perf_counter() - start > ENOUGH_S:
            break
        if symptoms := compare(next(returned), truth, draws.precision).symptoms:
            return Drift(calls_before + count + 1, symptoms[0])
    return None
