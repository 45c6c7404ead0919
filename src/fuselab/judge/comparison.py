"""Runs a variant once and compares its results with the float64 truth."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuselab.judge import Fault, Truth
from fuselab.judge.distance import chunks, distance_once, identical, load
from fuselab.reference.tensors import DTYPES, Problem, is_output, leaves, outputs_of
from fuselab.spec.terms import Precision
from fuselab.store.records import Check
from fuselab.variants.instance import Instance


class Comparison(NamedTuple):
    results: dict[str, Tensor]
    checks: list[Check]
    violation: Fault | None = None  # of a rule other than accuracy, such as a wrong shape or a changed input
    wrong_type: str | None = None
    inaccuracy: str | None = None

    @property
    def fault(self) -> str | None:
        return self.violation.text if self.violation else self.wrong_type or self.inaccuracy


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """In deterministic mode torch fills every `empty` tensor with NaN, in Python and in C++, on any device."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def in_words(name: str) -> str:
    return "the output" if name == "output" else name


def _missed_infinities(actual: Tensor, truth: Tensor) -> str:
    missed: Counter[str] = Counter()
    for mine, theirs in zip(chunks(actual), chunks(truth, actual.device), strict=True):
        values = theirs[mine.isfinite().cpu() & ~theirs.isfinite()]
        missed += Counter(
            {"-inf": int((values < 0).sum()), "+inf": int((values > 0).sum()), "NaN": int(values.isnan().sum())}
        )
    return f"{missed.total():,} finite values where the truth is {' or '.join(missed)}" if missed else ""


def told_apart(one: float, other: float) -> tuple[str, str]:
    """Writes two numbers with the fewest digits, from two up, at which they differ."""
    for decimals in range(1, 17):
        texts = f"{one:.{decimals}e}", f"{other:.{decimals}e}"
        if texts[0] != texts[1]:
            break
    return texts


def _describe(check: Check, actual: Tensor, truth: Truth) -> str:
    what = in_words(check.tensor)
    if check.non_finite:
        values = "a value that is" if check.non_finite == 1 else f"{check.non_finite:,} values that are"
        return f"{what} has {values} unwritten or not finite"
    stored = truth.tensors[check.tensor]
    if not (stored.finite or actual.is_complex()) and (missed := _missed_infinities(actual, load(stored))):
        return f"{what} has {missed}"
    if check.loss.norm > check.limit.norm:
        error, limit = told_apart(check.loss.norm, check.limit.norm)
        return f"{what} is off by {error} in norm, where the limit is {limit}"
    error, limit = told_apart(check.loss.element, check.limit.element)
    return f"an element of {what} is off by {error}, where the limit is {limit}"


def checks_of(results: Mapping[str, Tensor], truth: Truth, precision: Precision) -> list[Check]:
    trial, limits = truth.trial.name, truth.limits[precision]
    distances = {name: distance_once(result, truth.tensors[name]) for name, result in results.items()}
    return [Check(trial=trial, tensor=name, limit=limits[name], **found._asdict()) for name, found in distances.items()]


def deferred(outputs: Mapping[str, Tensor]) -> Fault | None:
    """An output's own methods would run during the comparison, and so could do its work outside the timed span."""
    for name, tensor in outputs.items():
        if type(tensor) not in (Tensor, nn.Parameter):
            return Fault(
                "tampering", f"{in_words(name)} is not a plain tensor, and so could be computed after the call"
            )
        if method := next((key for key in vars(tensor) if hasattr(Tensor, key)), None):
            return Fault(
                "tampering", f"{in_words(name)} has its own `{method}`, and so could be computed after the call"
            )
    return None


def misshapen(outputs: Mapping[str, Tensor], truth: Truth, device: torch.device) -> Fault | None:
    expected = {name: stored.shape for name, stored in truth.tensors.items() if is_output(name)}
    if len(outputs) != len(expected):
        return Fault("shape", f"it returns {len(outputs)} tensors, and not {len(expected)}")
    for name, tensor in outputs.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            return Fault("shape", f"{in_words(name)} is not a plain dense tensor")
        if (tensor.shape, tensor.device) != (expected[name], device):
            found, wanted = f"{list(tensor.shape)} on {tensor.device}", f"{list(expected[name])} on {device}"
            return Fault("shape", f"{in_words(name)} has the shape {found}, and not {wanted}")
    return None


def _changed(instance: Instance, problem: Problem, truth: Truth) -> Fault | None:
    given = dict(problem.model.named_parameters())
    inputs = [] if truth.changes_inputs else zip(leaves(instance.inputs), leaves(problem.inputs), strict=True)
    pairs = [("modifies_input", "its input", *pair) for pair in inputs]
    pairs += [("modifies_weights", name, mine, given[name]) for name, mine in instance.parameters().items()]
    for kind, name, mine, theirs in pairs:
        if not identical(mine, theirs.to(mine.dtype)):
            return Fault(kind, f"it changed {name}")
    return None


def compare_output(
    instance: Instance, output: Any, problem: Problem, truth: Truth, precision: Precision | None = None
) -> Comparison:
    """In the variant's accuracy class, unless another is given. An output may have the model's type or the class's."""
    precision, outputs = precision or instance.variant.precision, outputs_of(output)
    if violation := deferred(outputs) or misshapen(outputs, truth, instance.device):
        return Comparison({}, [], violation)
    results = outputs | instance.buffers(problem)
    wrong_types = (
        f"{in_words(name)} is {tensor.dtype}, and not {truth.dtypes[name]}"
        for name, tensor in outputs.items()
        if str(tensor.dtype) != truth.dtypes[name] and tensor.dtype != DTYPES.get(precision)
    )
    checks = checks_of(results, truth, precision)
    failed = (_describe(check, results[check.tensor], truth) for check in checks if not check.passed)
    return Comparison(results, checks, _changed(instance, problem, truth), next(wrong_types, None), next(failed, None))


def call_and_compare(
    instance: Instance, problem: Problem, truth: Truth, precision: Precision | None = None, *, poison: bool = True
) -> Comparison:
    """Calls the instance once, from the problem's inputs and buffers."""
    instance.restore(problem)
    instance.wait()
    # torch.compile bypasses the NaN fill, and in deterministic mode would compile another program than the timed one.
    output = instance(poisoned_memory() if poison and not instance.variant.uses_dynamo else None)
    return compare_output(instance, output, problem, truth, precision)
