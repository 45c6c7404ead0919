"""Keeps a timing honest: gives each timed call new inputs, and checks afterwards what an instance returned."""

import contextlib
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from fuselab.judge import stateful
from fuselab.judge.comparison import call_and_compare
from fuselab.judge.contender import Instance
from fuselab.judge.distance import far_off
from fuselab.judge.float64 import compute_truth
from fuselab.judge.local_rig import as_ordered, incomparable
from fuselab.judge.passes import outputs_of
from fuselab.judge.policy import Policy, Trial
from fuselab.judge.rig import Order, Returned, Rig
from fuselab.judge.storage import load
from fuselab.judge.subject import Setup
from fuselab.judge.trials import inputs_for, set_up
from fuselab.judge.truth import Truth
from fuselab.verdicts import Precision, Result
from fuselab.verdicts.endings import Halt
from fuselab.verdicts.findings import BrokenTimedCall, DriftAfterTiming, Fault, SkippedWork

FIRST_DRAW = 100  # past those that a contender was judged on


class NotedCall(NamedTuple):
    """One timed call: which draw of the inputs it had, and what it returned."""

    draw: int
    returned: Returned

    @property
    def trial(self) -> Trial:
        return Trial("timed call", draw=self.draw)


class TimedCalls:
    """Watches the timed calls of instances that share one setup, so that none gains by caching results."""

    def __init__(self, setup: Setup, order: Order) -> None:
        self.noted: NotedCall | None = None
        self._noted_ms = float("inf")
        self._setup = setup
        self._order = order
        self._draws = itertools.count(FIRST_DRAW)

    def renew_inputs(self, instance: Instance) -> None:
        """Gives the instance inputs that no call has had."""
        self._draw = next(self._draws)
        inputs = inputs_for(self._setup.subject, Trial("timed call", draw=self._draw))
        instance.restore(self._setup.with_inputs(inputs))

    def note_output(self, instance: Instance, output: Any, latency_ms: float) -> None:
        """Notes a call that broke a rule, or else the fastest, since a call that skipped its work would be that."""
        results = instance.named(output)
        if violation := incomparable(results, self._order, instance.device):
            self.noted = NotedCall(self._draw, Returned(incomparable=violation))
            self._noted_ms = 0.0
        elif latency_ms < self._noted_ms:
            copies = {result: tensor.clone() for result, tensor in as_ordered(results, self._order).items()}
            self.noted = NotedCall(self._draw, Returned(results=copies))
            self._noted_ms = latency_ms


def wrong_after_timing(rig: Rig, truth: Truth, precision: Precision) -> Fault | None:
    """Compares one more call of an instance that has been timed."""
    symptoms = call_and_compare(rig, truth, precision, poison=True).symptoms
    return DriftAfterTiming(rig.calls, symptoms[0]) if symptoms else None


def _skipped_work(call: NotedCall, draws: stateful.Draws, policy: Policy) -> SkippedWork | None:
    """Checks a call's results. Eager clears most cheaply, and only the truth of that very input condemns one."""
    subject, precision = draws.subject, draws.precision
    results = call.returned.results
    (timed,) = draws.truths

    def is_wrong(result: Result, expected: Tensor, truth: Truth) -> bool:
        limit = truth.limits[precision][result].element
        return far_off(results[result], expected, limit, truth.tensors[result])

    eager = outputs_of(set_up(subject, call.trial).call())
    suspects = [result for result in eager if result in results and is_wrong(result, eager[result], timed)]
    del eager
    if not suspects:
        return None
    with contextlib.suppress(Halt), contextlib.ExitStack() as stack:
        truth = compute_truth(subject, call.trial, policy=policy, precisions=[precision], folder=timed.folder)
        for kept in truth.tensors.values():
            stack.callback(kept.discard)
        for result in suspects:
            if is_wrong(result, load(truth.tensors[result]), truth):
                return SkippedWork(result)
    return None


def fault_in_timing(noted: NotedCall, draws: stateful.Draws, policy: Policy) -> Fault | None:
    """Looks for a fault in the timed call that was noted."""
    if noted.returned.incomparable:
        return BrokenTimedCall(noted.returned.incomparable)
    return _skipped_work(noted, draws, policy)
