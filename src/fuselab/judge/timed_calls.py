"""Keeps a timing honest: gives each timed call new inputs, and checks afterwards what an instance returned."""

import contextlib
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from fuselab.judge import stateful
from fuselab.judge.comparison import call_and_compare, incomparable
from fuselab.judge.contender import Instance
from fuselab.judge.distance import far_off
from fuselab.judge.float64 import compute_truth
from fuselab.judge.passes import Results, outputs_of
from fuselab.judge.policy import Policy, Trial
from fuselab.judge.storage import load
from fuselab.judge.subject import Setup
from fuselab.judge.trials import inputs_for
from fuselab.judge.truth import Truth
from fuselab.pytorch.state import copy_of
from fuselab.verdicts import Result
from fuselab.verdicts.endings import Halt
from fuselab.verdicts.findings import BrokenTimedCall, DriftAfterTiming, Fault, SkippedWork

FIRST_DRAW = 100  # past those that a contender was judged on


class _Call(NamedTuple):
    """One timed call, with copies of its outputs."""

    latency_ms: float
    trial: Trial
    outputs: Results


def wrong_after_timing(instance: Instance, setup: Setup, truth: Truth) -> Fault | None:
    """Compares one more call of an instance that has been timed."""
    symptoms = call_and_compare(instance, setup, truth).symptoms
    return DriftAfterTiming(instance.calls, symptoms[0]) if symptoms else None


class TimedCalls:
    """Watches the timed calls of instances that share one setup, so that none gains by caching results."""

    def __init__(self, setup: Setup, truth: Truth, policy: Policy) -> None:
        self.setup, self.truth, self.policy = setup, truth, policy
        self._draws = itertools.count(FIRST_DRAW)
        self._fastest: dict[Instance, _Call] = {}
        self._faults: dict[Instance, Fault] = {}

    def renew_inputs(self, instance: Instance) -> None:
        """Gives the instance inputs that no call has had."""
        self._trial = Trial("timed call", draw=next(self._draws))
        instance.restore(self.setup.with_inputs(inputs_for(self.setup.subject, self._trial)))

    def note_output(self, instance: Instance, output: Any, latency_ms: float) -> None:
        """Keeps the output of the fastest timed call, since a call that skipped its work would be the fastest."""
        outputs = instance.named(output)
        fastest = self._fastest.get(instance)
        if violation := incomparable(outputs, self.truth, instance.device):
            self._faults[instance] = BrokenTimedCall(violation)
        elif not fastest or latency_ms < fastest.latency_ms:
            copies = {result: tensor.clone() for result, tensor in outputs.items()}
            self._fastest[instance] = _Call(latency_ms, self._trial, copies)

    def fault_of(self, instance: Instance) -> Fault | None:
        """Looks for a race now that the instance has been timed, and for a fault in its noted outputs."""
        draws = stateful.Draws([self.setup], [self.truth], instance.contender.precision)
        fault = stateful.race(instance, draws) or self._faults.get(instance)
        fastest = self._fastest.pop(instance, None)
        return fault or (self._skipped_work(instance, fastest) if fastest else None)

    def _skipped_work(self, instance: Instance, call: _Call) -> SkippedWork | None:
        """Checks a call's outputs. Eager clears most cheaply, and only the truth of that very input condemns one."""
        subject, precision = self.setup.subject, instance.contender.precision

        def is_wrong(result: Result, expected: Tensor, truth: Truth) -> bool:
            limit = truth.limits[precision][result].element
            return far_off(call.outputs[result], expected, limit, truth.tensors[result])

        eager = outputs_of(
            Setup(subject, copy_of(self.setup.model, share=True), inputs_for(subject, call.trial)).call()
        )
        suspects = [result for result in call.outputs if is_wrong(result, eager[result], self.truth)]
        del eager
        if not suspects:
            return None
        with contextlib.suppress(Halt), contextlib.ExitStack() as stack:
            truth = compute_truth(
                subject, call.trial, policy=self.policy, precisions=[precision], folder=self.truth.folder
            )
            for kept in truth.tensors.values():
                stack.callback(kept.discard)
            for result in suspects:
                if is_wrong(result, load(truth.tensors[result]), truth):
                    return SkippedWork(result)
        return None
