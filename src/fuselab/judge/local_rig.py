"""The rig of an instance in this process."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fuselab.judge.derived import derived
from fuselab.judge.distance import identical
from fuselab.judge.guard_zones import Guarded
from fuselab.judge.passes import Backpropagated, ForwardAndBackward, Results, gradient_of
from fuselab.judge.policy import SECOND, Trial
from fuselab.judge.rig import Order, Returned, Rig
from fuselab.judge.subject import Setup
from fuselab.judge.trials import inputs_for
from fuselab.judge.truth import HUGE
from fuselab.pytorch.flags import without_compiling
from fuselab.pytorch.gpu import hold_gpu
from fuselab.pytorch.tensors import leaves, mapped
from fuselab.verdicts import symptoms

if TYPE_CHECKING:
    from fuselab.judge.contender import Instance

HOLD_MS = 20  # by which the inputs of a late call arrive late


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fills every `empty` tensor with NaN, in Python and in C++, on any device: torch's deterministic mode does."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _fill_with_nan(tensors: Sequence[Tensor]) -> None:
    """Overwrites each tensor of real numbers with NaN."""
    for tensor in tensors:
        if tensor.is_floating_point():
            with contextlib.suppress(RuntimeError):  # an inference tensor cannot be written
                tensor.data.fill_(math.nan)


def _deferrable(results: Results) -> symptoms.Deferrable | None:
    """Finds a result with code of its own, which would run during the comparison, outside any timed span."""
    for result, tensor in results.items():
        if type(tensor) not in (Tensor, nn.Parameter):
            return symptoms.Deferrable(result)
        for name in vars(tensor):
            if hasattr(Tensor, name):
                return symptoms.Deferrable(result, name)
    return None


def _misshapen(results: Results, order: Order, device: torch.device) -> symptoms.Violation | None:
    count = sum(result.is_output for result in results)
    wanted_count = sum(result.is_output for result in order.shapes)
    if count != wanted_count:
        return symptoms.WrongCount(count, wanted_count)
    for result, tensor in results.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            return symptoms.NotDense(result)
        if result.is_output and (tensor.shape, tensor.device) != (order.shapes[result], device):
            return symptoms.WrongShape(
                result=result,
                shape=tuple(tensor.shape),
                device=str(tensor.device),
                wanted_shape=order.shapes[result],
                wanted_device=str(device),
            )
    return None


def incomparable(results: Results, order: Order, device: torch.device) -> symptoms.Violation | None:
    """Says why the values of a call's results cannot be compared with a truth at all, if that is so."""
    return _deferrable(results) or _misshapen(results, order, device)


def as_ordered(results: Results, order: Order) -> Results:
    """Keeps the results that were ordered, and have the right shape."""
    return {result: tensor for result, tensor in results.items() if tensor.shape == order.shapes.get(result)}


class LocalRig(Rig):
    """An instance, with the setup of the trial that it was made on."""

    def __init__(self, instance: "Instance", trial: Trial, setup: Setup) -> None:
        self.instance = instance
        self.setup = setup
        self.on_gpu = instance.device.type == "cuda"
        self._setups = {trial: setup}
        self._early_and_late: list[tuple[Tensor, Tensor]] = []  # each output of the last late call

    @property
    def calls(self) -> int:
        return self.instance.calls

    @property
    def fastest_s(self) -> float:
        return self.instance.fastest_s

    def setup_for(self, trial: Trial) -> Setup:
        """Gives the setup a trial's inputs. Beside its own, it keeps those of the second draw, which come often."""
        if trial in self._setups:
            return self._setups[trial]
        subject = self.setup.subject
        if subject.elements > HUGE and self._setups.get(SECOND) is not self.setup:  # the device may lack room for both
            self._setups.pop(SECOND, None)
        setup = self.setup.with_inputs(derived(subject, trial, inputs_for(subject, trial)))
        if trial == SECOND:
            self._setups[trial] = setup
        return setup

    def _changed(self, setup: Setup, order: Order) -> symptoms.Violation | None:
        """Finds an input or a parameter that the call should have left alone, and did not."""
        is_training = isinstance(setup.subject.passes, ForwardAndBackward)
        pairs = () if order.may_change_inputs else zip(leaves(self.instance.inputs), leaves(setup.inputs), strict=True)
        for place, (mine, theirs) in enumerate(pairs):
            if not identical(mine, theirs.to(mine.dtype)):
                return symptoms.ChangedInTraining(setup.input_names[place]) if is_training else symptoms.ChangedInput()
        given = dict(setup.model.named_parameters())
        for name, mine in self.instance.parameters().items():
            if not identical(mine, given[name].to(mine.dtype)):
                return symptoms.ChangedParameter(name)
        return None

    def _returned(self, output: Any, setup: Setup, order: Order) -> Returned:
        named = self.instance.named(output)
        if violation := incomparable(named, order, self.instance.device):
            return Returned(incomparable=violation)
        missing = sorted(output.missing) if isinstance(output, Backpropagated) else []
        return Returned(
            results=as_ordered(named | self.instance.buffers(setup), order),
            changed=self._changed(setup, order),
            missing=tuple(map(gradient_of, missing)),
        )

    def call(self, order: Order, *, poison: bool = False) -> Returned:
        instance = self.instance
        setup = self.setup_for(order.trial)
        instance.restore(setup)
        instance.wait()
        output = instance(poisoned_memory() if poison and instance.contender.takes_poison else None)
        return self._returned(output, setup, order)

    def call_again(self, order: Order) -> Returned:
        setup = self.setup_for(order.trial)
        self.instance.restore(setup)
        with self.instance.watched(timed=True):
            output = self.instance.call()
        return self._returned(output, setup, order)

    def call_late(self, order: Order) -> Returned:
        instance = self.instance
        setup = self.setup_for(order.trial)
        _fill_with_nan(leaves(instance.inputs))
        with instance.watched():
            instance.wait()
            if self.on_gpu:
                hold_gpu(HOLD_MS)
            instance.restore(setup)
            output = instance.call()
            early = mapped(Tensor.clone, output)
        self._early_and_late = list(zip(leaves(early), leaves(output), strict=True))
        return self._returned(early, setup, order)

    def wrote_later(self, wait_s: float) -> bool:
        time.sleep(wait_s)
        pairs, self._early_and_late = self._early_and_late, []
        return not all(identical(early, late) for early, late in pairs)

    def call_for_last_rows(self, order: Order) -> Returned:
        results = self.instance.named(self.instance())
        last = {result: results[result][-shape[0] :] for result, shape in order.shapes.items()}
        violation = incomparable(last, order, self.instance.device)
        return Returned(incomparable=violation) if violation else Returned(results=last)

    def returns_spoilt_output(self) -> bool:
        self.instance.restore(self.setup)
        earlier = leaves(self.instance())
        _fill_with_nan(earlier)
        self.instance.restore(self.setup)
        again = leaves(self.instance())
        pairs = zip(earlier, again, strict=False)
        return bool(again) and all(a.is_set_to(b) and b.numel() and b.isnan().all() for a, b in pairs)

    def call_guarded(self, order: Order) -> Returned:
        setup = self.setup_for(order.trial)
        self.instance.restore(setup)
        guarded = Guarded()
        try:
            with without_compiling(), poisoned_memory():
                output = self.instance(guarded)
        except Exception:  # such as a lack of memory. If the zones are not to blame, it comes again
            guarded.zones.clear()
            self.instance.contender.forgive()
            return self.call(order, poison=True)
        return replace(self._returned(output, setup, order), stray=guarded.stray_write())
