"""Runs a variant on the trials and says what it got wrong."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fuselab.judge import Truth
from fuselab.judge.autopsy import autopsy
from fuselab.judge.compare import distance, load_truth, results_of
from fuselab.judge.trials import materialise
from fuselab.records import Check, Verdict
from fuselab.variants import Variant
from fuselab.variants.instance import Instance
from fuselab.workloads import Case

ILL_CONDITIONED = 0.1  # a limit on the norm above this could pass a wrong kernel


@contextmanager
def _poisoned_memory(enabled: bool) -> Iterator[None]:
    """In deterministic mode torch fills every `empty` tensor with NaN, in Python and in C++, on any device."""
    torch.set_deterministic_debug_mode("warn" if enabled else "default")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


def _describe(check: Check) -> str:
    what = "the output" if check.tensor == "output" else check.tensor
    if check.non_finite:
        return f"{what} has {check.non_finite:,} values that are unwritten or not finite"
    if check.loss.norm > check.limit.norm:
        return f"{what} is off by {check.loss.norm:.1e} in norm, where the limit is {check.limit.norm:.1e}"
    return f"an element of {what} is off by {check.loss.element:.1e}, where the limit is {check.limit.element:.1e}"


def _changed(instance: Instance, model: nn.Module, x: Tensor) -> str | None:
    mine = {"its input": instance.x, **dict(instance.model.named_parameters())}
    given = {"its input": x, **dict(model.named_parameters())}
    return next((name for name in given if not torch.equal(mine[name], given[name].to(mine[name].dtype))), None)


def examine(instance: Instance, model: nn.Module, x: Tensor, truth: Truth) -> tuple[list[Check], str | None]:
    """Calls the instance once, from the state of `model`. Returns the checks and, if there is one, the first fault."""
    for mine, given in zip(instance.model.buffers(), model.buffers(), strict=True):
        mine.copy_(given)
    # torch.compile allocates past the poison, and would compile another program for that mode than the one timed.
    with _poisoned_memory(not instance.variant.uses_dynamo):
        output = instance()

    exact = {name: load_truth(file) for name, file in truth.files.items()}
    expected = (exact["output"].shape, instance.x.dtype, x.device)
    if not isinstance(output, Tensor) or (output.shape, output.dtype, output.device) != expected:
        return [], f"the output is not a {expected[1]} tensor of shape {list(expected[0])} on {expected[2]}"
    limits = truth.limits[instance.variant.precision]
    checks = [
        Check(trial=truth.trial.name, tensor=name, limit=limits[name], **distance(result, exact[name])._asdict())
        for name, result in results_of(instance.model, output).items()
    ]
    fault = next((_describe(check) for check in checks if not check.passed), None)
    changed = _changed(instance, model, x)
    return checks, f"it changed {changed}" if changed else fault


def usable(truths: Sequence[Truth], variant: Variant) -> list[Truth]:
    return [t for t in truths if all(limit.norm <= ILL_CONDITIONED for limit in t.limits[variant.precision].values())]


def judge(case: Case, variant: Variant, truths: Sequence[Truth]) -> Verdict:
    kept = usable(truths, variant)
    notes = tuple(
        f"The {truth.trial.name} input was dropped: it is too ill-conditioned in {variant.precision}."
        for truth in truths
        if truth not in kept
    )
    if not any(truth.trial.training for truth in kept):
        cause = f"Every input in the timed mode is too ill-conditioned in {variant.precision} to tell right from wrong."
        return Verdict(status="unjudged", cause=cause, notes=notes)
    checks, cause, exposing = [], "", None
    for truth in kept:
        model, x = materialise(case, truth.trial)
        found, fault = examine(Instance(variant, model, x), model, x, truth)
        checks += found
        if fault and not cause:
            cause, exposing = f"On the {truth.trial.name} input {fault}.", truth if found else None
    return Verdict(
        status="wrong" if cause else "correct",
        cause=cause,
        checks=tuple(checks),
        autopsy=autopsy(case, variant, exposing) if exposing else None,
        notes=notes,
    )
