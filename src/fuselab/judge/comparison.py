"""Calls an instance once, and compares its results with the truth."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuselab.judge.contender import Instance
from fuselab.judge.distance import cached_distance, identical
from fuselab.judge.passes import Backpropagated, ForwardAndBackward, Results, gradient_of
from fuselab.judge.storage import chunks, load
from fuselab.judge.subject import Setup
from fuselab.judge.truth import Truth
from fuselab.pytorch.tensors import DTYPES, leaves
from fuselab.verdicts import Check, Precision, symptoms


class Comparison(NamedTuple):
    """One call's results, their checks, and what is wrong with them."""

    results: Results
    checks: list[Check]
    violation: symptoms.Violation | None = None
    wrong_types: Sequence[symptoms.WrongType] = ()
    inaccuracy: symptoms.Inaccuracy | None = None  # of the first result that has one

    @property
    def symptoms(self) -> list[symptoms.Symptom]:
        """All that is wrong, the gravest first."""
        return [symptom for symptom in (self.violation, *self.wrong_types, self.inaccuracy) if symptom]


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fills every `empty` tensor with NaN, in Python and in C++, on any device: torch's deterministic mode does."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _inaccuracy(check: Check, actual: Tensor, truth: Truth) -> symptoms.Inaccuracy:
    """Describes a failed check, with the count of finite values that should not be."""
    kept = truth.tensors[check.result]
    if check.non_finite or kept.finite or actual.is_complex():
        return symptoms.Inaccuracy(check)
    missed: Counter[str] = Counter()
    for mine, theirs in zip(chunks(actual), chunks(load(kept), actual.device), strict=True):
        values = theirs[mine.isfinite().cpu() & ~theirs.isfinite()]
        counts = {"-inf": (values < 0).sum(), "+inf": (values > 0).sum(), "NaN": values.isnan().sum()}
        missed += Counter({name: int(count) for name, count in counts.items()})
    return symptoms.Inaccuracy(check, tuple(missed.items()))


def checks_of(results: Results, truth: Truth, precision: Precision) -> list[Check]:
    """Measures each result against its truth, beside its limit in that class."""
    checks = []
    for result, tensor in results.items():
        if result not in truth.limits[precision]:
            continue
        found = cached_distance(tensor, truth.tensors[result])
        check = Check(
            trial=truth.trial.name,
            tensor=result.name,
            role=result.role,
            error=found.error,
            limit=truth.limits[precision][result],
            max_abs_error=found.max_abs_error,
            non_finite=found.non_finite,
        )
        checks.append(check)
    return checks


def _deferrable(outputs: Results) -> symptoms.Deferrable | None:
    """Finds an output with code of its own, which would run during the comparison, outside any timed span."""
    for result, tensor in outputs.items():
        if type(tensor) not in (Tensor, nn.Parameter):
            return symptoms.Deferrable(result)
        for name in vars(tensor):
            if hasattr(Tensor, name):
                return symptoms.Deferrable(result, name)
    return None


def _misshapen(outputs: Results, truth: Truth, device: torch.device) -> symptoms.Violation | None:
    count = sum(result.is_output for result in outputs)
    expected = truth.tensors
    if count != len(truth.outputs):
        return symptoms.WrongCount(count, len(truth.outputs))
    for result, tensor in outputs.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            return symptoms.NotDense(result)
        if result.is_output and (tensor.shape, tensor.device) != (expected[result].shape, device):
            return symptoms.WrongShape(
                result=result,
                shape=tuple(tensor.shape),
                device=str(tensor.device),
                wanted_shape=expected[result].shape,
                wanted_device=str(device),
            )
    return None


def incomparable(outputs: Results, truth: Truth, device: torch.device) -> symptoms.Violation | None:
    """Says why the outputs' values cannot be compared with the truth at all, if that is so."""
    return _deferrable(outputs) or _misshapen(outputs, truth, device)


def _changed(instance: Instance, setup: Setup, truth: Truth) -> symptoms.Violation | None:
    """Finds an input or a parameter that the call should have left alone, and did not."""
    if not truth.changes_inputs:
        for place, (mine, theirs) in enumerate(zip(leaves(instance.inputs), leaves(setup.inputs), strict=True)):
            if not identical(mine, theirs.to(mine.dtype)):
                is_training = isinstance(setup.subject.passes, ForwardAndBackward)
                return symptoms.ChangedInTraining(setup.input_names[place]) if is_training else symptoms.ChangedInput()
    given = dict(setup.model.named_parameters())
    for name, mine in instance.parameters().items():
        if not identical(mine, given[name].to(mine.dtype)):
            return symptoms.ChangedParameter(name)
    return None


def _missing(returned: Any, checks: Sequence[Check]) -> symptoms.Violation | None:
    """Finds a gradient that the call did not give, unless zeros are right for it."""
    missing = set(map(gradient_of, returned.missing)) if isinstance(returned, Backpropagated) else set()
    wanted = (check.result for check in checks if check.result in missing and not check.passed)
    return next(map(symptoms.MissingGradient, wanted), None)


def compare_output(
    instance: Instance, output: Any, setup: Setup, truth: Truth, precision: Precision | None = None
) -> Comparison:
    """Compares what a call left with the truth, in the contender's accuracy class unless another is given."""
    precision, outputs = precision or instance.contender.precision, instance.named(output)
    if violation := incomparable(outputs, truth, instance.device):
        return Comparison({}, [], violation)
    results = outputs | instance.buffers(setup)
    wrong_types = [
        symptoms.WrongType(result, str(tensor.dtype), truth.dtypes[result])
        for result, tensor in outputs.items()
        if result.is_output and str(tensor.dtype) != truth.dtypes[result] and tensor.dtype != DTYPES.get(precision)
    ]
    checks = checks_of(results, truth, precision)
    failed = next((check for check in checks if not check.passed), None)
    inaccuracy = _inaccuracy(failed, results[failed.result], truth) if failed else None
    if missing := _missing(output, checks):
        return Comparison({}, checks, missing)
    return Comparison(results, checks, _changed(instance, setup, truth), wrong_types, inaccuracy)


def call_and_compare(
    instance: Instance, setup: Setup, truth: Truth, precision: Precision | None = None, *, poison: bool = True
) -> Comparison:
    """Calls the instance on the setup's inputs and buffers. With `poison`, memory that it does not write shows."""
    instance.restore(setup)
    instance.wait()
    output = instance(poisoned_memory() if poison and instance.contender.takes_poison else None)
    return compare_output(instance, output, setup, truth, precision)
