"""Works out how far from its truth a result may be, in each accuracy class.

The limit is MULTIPLE times what honest arithmetic loses on that input. That is the larger of eager's own error and an
estimate for a kernel that sums term by term, where eager may sum pairwise.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselab.judge import kinks, steps
from fuselab.judge.contender import Contender
from fuselab.judge.distance import Distance, distance
from fuselab.judge.passes import Results
from fuselab.judge.policy import Policy, Trial
from fuselab.judge.storage import chunks
from fuselab.judge.subject import Setup
from fuselab.judge.trials import is_large, survey_of
from fuselab.judge.truth import ILL_CONDITIONED
from fuselab.judge.values import is_continuous
from fuselab.pytorch.state import copy_of, state_of
from fuselab.pytorch.tensors import DTYPES, copy_inputs, leaves, mapped
from fuselab.verdicts import LimitOnNoise, Precision, RelativeError, Result

MULTIPLE = 4
LEAST_MULTIPLE = 2  # in norm, where MULTIPLE would leave no limit at all
NOISE = 10  # where eager's error is this many times an output, that output is zero but for rounding
ROUNDOFF: dict[Precision, float] = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}
SHORTEST_SUM = 64  # leaves room for the few roundings of an epilogue, however short the sums are
SENSITIVITY_DRAWS = 4
FEW_OUTPUTS = 16  # elements, under which eager's error is also measured on NEARBY_INPUTS other inputs
NEARBY_INPUTS = 8
NEARBY_ROUNDINGS, NEARBY_HALF_ROUNDINGS = 64, 8  # how far those are from the input
NO_ERROR = RelativeError(norm=0, element=0)
WIDE_TYPES = ("torch.float32", "torch.float64")

Errors = dict[Result, RelativeError]


class Plain(NamedTuple):
    """What the reference gives when it runs as it is written."""

    distances: Mapping[Result, Distance]  # from the truth
    dtypes: Mapping[Result, str]


def classes_below(precision: Precision) -> list[Precision]:
    """Lists the less accurate classes, the best first."""
    classes = list(ROUNDOFF)
    return classes[classes.index(precision) + 1 :]


def run_eager(setup: Setup, precision: Precision) -> tuple[Results, list[Tensor]]:
    """Calls a copy of the reference in that class. Returns its results, and its inputs after the call."""
    eager = Contender(name="eager", precision=precision).instance(setup)
    with eager.flags.applied():
        return setup.subject.results_of(eager.model, eager.call()), leaves(eager.inputs)


def distances(results: Results, exact: Results) -> dict[Result, Distance]:
    """Measures each result against its truth."""
    return {result: distance(results[result], truth) for result, truth in exact.items()}


def _errors(results: Results, exact: Results) -> Errors:
    return {result: found.error for result, found in distances(results, exact).items()}


def _larger(one: RelativeError, other: RelativeError) -> RelativeError:
    return RelativeError(norm=max(one.norm, other.norm), element=max(one.element, other.element))


def _times(factor: float, error: RelativeError) -> RelativeError:
    return RelativeError(norm=factor * error.norm, element=factor * error.element)


def _emulate(setup: Setup, dtype: torch.dtype) -> Results:
    """Calls the reference with every value rounded to a half type, in arithmetic that any device has."""

    def shorten(values: Tensor) -> None:
        values.copy_(values.to(dtype))

    copy = steps.converted(setup, torch.float32)
    for tensor in state_of(copy.model).values():
        if tensor.is_floating_point():
            shorten(tensor)
    return steps.run_changing_values(copy, torch.float32, shorten)


def _jitter(values: Tensor) -> None:
    """Moves each value by up to one fp32 rounding, in place."""
    parts = chunks(values) if values.is_contiguous() else (values,)
    for part in parts:
        part.mul_(torch.empty_like(part).uniform_(1 - ROUNDOFF["fp32"], 1 + ROUNDOFF["fp32"]))


def _sensitivity(setup: Setup, exact: Results, draws: int) -> Errors:
    """Measures the conditioning: what one fp32 rounding of the input and of each step does to each result."""
    found = dict.fromkeys(exact, RelativeError(norm=ROUNDOFF["fp32"] / 2, element=ROUNDOFF["fp32"]))
    for _ in range(draws):
        jittered = steps.run_changing_values(steps.converted(setup, torch.float64), torch.float64, _jitter)
        found = {result: _larger(found[result], moved) for result, moved in _errors(jittered, exact).items()}
        del jittered
    return found


def _worst_nearby(setup: Setup, errors: Errors) -> Errors:
    """Takes eager's largest error on inputs a few roundings away. With few outputs, one input can be lucky."""
    precision = setup.subject.precision
    reach = ROUNDOFF[precision] * (NEARBY_HALF_ROUNDINGS if precision in DTYPES else NEARBY_ROUNDINGS)
    for _ in range(NEARBY_INPUTS):
        near = setup.with_inputs(mapped(torch.clone, setup.inputs))
        for x in leaves(near.inputs):
            if x.is_floating_point() and x.itemsize > 1:
                x.mul_(1 - reach * torch.rand(()).item())
        nearby = _errors(run_eager(near, precision)[0], steps.run_in_float64(near))
        errors = {result: max(error, nearby[result], key=lambda one: one.norm) for result, error in errors.items()}
    return errors


def _shaken(setup: Setup, exact: Results, in_sums: float, draws: int) -> Errors:
    """Measures the error of the reference as it is written, with each step moved by a rounding of its own type.

    Nothing is extrapolated, so this holds across a jump too, as at a cast to 8 bits. Whole numbers are exact, and stay.
    """

    def take(step: steps.Step) -> Any:
        result = step()
        if isinstance(result, Tensor) and is_continuous(result) and not step.aliases(result):
            reach = max(torch.finfo(result.dtype).eps / 2, in_sums * ROUNDOFF["fp32"])
            result.data.mul_(torch.empty_like(result, dtype=torch.float32).uniform_(1 - reach, 1 + reach))
        return result

    found = dict.fromkeys(exact, NO_ERROR)
    for _ in range(draws):
        copy = Setup(setup.subject, copy_of(setup.model), copy_inputs(setup.inputs))
        errors = _errors(setup.subject.results_of(copy.model, steps.call(copy, take)), exact)
        found = {result: _larger(found[result], error) for result, error in errors.items()}
    return found


def _narrowed(limits: Errors, own: Errors, shaken: Errors) -> Errors:
    """Replaces each limit that is too wide to be of use by one for a kernel that keeps the reference's types."""
    found = dict(limits)
    has_meaningful_output = any(error.norm < NOISE for error in own.values())
    for result, wide in limits.items():
        honest = _larger(own[result], shaken[result])
        narrow = _times(MULTIPLE, honest)
        if wide.norm <= ILL_CONDITIONED:
            continue
        if own[result].norm > NOISE and math.isfinite(narrow.norm) and has_meaningful_output:
            found[result] = LimitOnNoise(narrow.norm, narrow.element)
        elif LEAST_MULTIPLE * honest.norm <= ILL_CONDITIONED:
            found[result] = RelativeError(min(narrow.norm, ILL_CONDITIONED), min(narrow.element, wide.element))
    return found


def _limit(result: Result, truth: Tensor, own: RelativeError, estimated: RelativeError) -> RelativeError:
    if truth.is_floating_point() or truth.is_complex():
        return _times(MULTIPLE, _larger(own, estimated))
    # Rounding can move an output of whole numbers, such as an argmax, but never a counter.
    return _times(MULTIPLE, own) if result.is_output else NO_ERROR


def _longest_sum(setup: Setup, trial: Trial, policy: Policy) -> float:
    survey = survey_of(setup.subject, eval_mode=trial.eval_mode)
    return max(SHORTEST_SUM, survey.longest_sum, min(survey.longest_batch_sum, policy.longest_batch_sum))


def limits_of(
    setup: Setup, trial: Trial, policy: Policy, precisions: Collection[Precision], exact: Results, plain: Plain
) -> dict[Precision, Errors]:
    """Returns each result's limit in the classes that contenders run in, and in the lower ones if the policy asks.

    A half class that no contender runs in is emulated, since the device may lack its arithmetic.
    """
    subject = setup.subject
    large = is_large(subject, policy)
    sensitivity = _sensitivity(setup, exact, 1 if large else SENSITIVITY_DRAWS)
    for result, truth in exact.items():
        if policy.exact_zeros and not truth.any() and not plain.distances[result].max_abs_error:
            sensitivity[result] = NO_ERROR  # zeros, such as those of x - x, have no relative error
    plain_errors = {result: found.error for result, found in plain.distances.items()}
    if not large and min(truth.numel() for result, truth in exact.items() if result.role != "buffer") < FEW_OUTPUTS:
        plain_errors = _worst_nearby(setup, plain_errors)

    # Every class accumulates in fp32, where n roundings add up to about sqrt(n).
    in_sums = math.sqrt(_longest_sum(setup, trial, policy))
    has_gradients = any(result.role == "gradient" for result in exact)
    has_kinks = has_gradients and survey_of(subject, eval_mode=trial.eval_mode).has_kinks
    limits: dict[Precision, Errors] = {}
    wanted = [subject.precision, *classes_below(subject.precision)] if policy.finds_lower_class else precisions
    for precision in wanted:
        is_own_class = precision == subject.precision
        own = plain_errors
        if precision in precisions and not is_own_class:
            own = _errors(run_eager(setup, precision)[0], exact)
        elif precision in DTYPES and not is_own_class:
            own = _errors(_emulate(setup, DTYPES[precision]), exact)
        limits[precision] = {}
        for result, truth in exact.items():
            # A lower class also rounds operands, unless the model takes care to return this result in a wider type.
            stays_wide = policy.holds_wide_results and is_own_class and plain.dtypes[result] in WIDE_TYPES
            in_operands = 1 if stays_wide else ROUNDOFF[precision] / ROUNDOFF["fp32"]
            estimated = _times(max(in_sums, in_operands), sensitivity[result])
            limits[precision][result] = _limit(result, truth, own[result], estimated)
        is_too_wide = any(limit.norm > ILL_CONDITIONED for limit in limits[precision].values())
        if is_too_wide and is_own_class and subject.states_its_types and not trial.is_shifted:
            shaken = _shaken(setup, exact, in_sums, 1 if large else SENSITIVITY_DRAWS)
            limits[precision] = _narrowed(limits[precision], own, shaken)
        if has_kinks and precision in precisions:
            reach = 2 * max(MULTIPLE * in_sums * ROUNDOFF["fp32"], ROUNDOFF[precision])
            for result, jump in kinks.jumps(setup, exact, reach).items():
                limits[precision][result] = _larger(limits[precision][result], jump)
    return limits
