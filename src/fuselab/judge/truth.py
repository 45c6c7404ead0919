"""Computes a trial's float64 truth, and the limit on a variant's distance from it.

The limit is MULTIPLE times what honest arithmetic loses on that input. That is the larger of eager's own loss and an
estimate for a kernel that sums term by term, where eager may sum pairwise.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fuselab.judge import StoredTensor, Trial, Truth
from fuselab.judge.distance import TOLERANCE, Distance, chunks, distance, identical, store
from fuselab.judge.trials import ModelSummary, make_problem, summarise
from fuselab.reference import steps
from fuselab.reference.tensors import Problem, is_output, leaves, mapped, results_of, state_of
from fuselab.spec.errors import EarlyVerdict
from fuselab.spec.terms import Precision
from fuselab.spec.workloads import Case
from fuselab.store.records import Loss
from fuselab.variants.instance import DTYPES, Instance
from fuselab.variants.registry import VARIANTS

MULTIPLE = 4
ROUNDOFF: dict[Precision, float] = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}
SHORTEST_SUM = 64  # leaves room for the few roundings of an epilogue, however short the sums are
FEW_OUTPUTS = 16
NONE = Loss(norm=0, element=0)


def _jitter(values: Tensor) -> None:
    for part in chunks(values) if values.is_contiguous() else (values,):
        part.mul_(torch.empty_like(part).uniform_(1 - ROUNDOFF["fp32"], 1 + ROUNDOFF["fp32"]))


def emulate(problem: Problem, dtype: torch.dtype) -> dict[str, Tensor]:
    """The model with every value rounded to a half type, in arithmetic that any device has."""

    def shorten(values: Tensor) -> None:
        values.copy_(values.to(dtype))

    problem = steps.converted(problem, torch.float32)
    for tensor in state_of(problem.model).values():
        if tensor.is_floating_point():
            shorten(tensor)
    return steps.run_changing_values(problem, torch.float32, shorten)


def _eager(problem: Problem, precision: Precision) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Eager's results, and its inputs after the call."""
    eager = Instance(replace(VARIANTS["eager"], precision=precision), problem)
    with eager.flags.applied():  # not as a call: the truth is not held to timeout_s
        return results_of(eager.model, eager.call()), leaves(eager.inputs)


def _distances(results: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> dict[str, Distance]:
    return {name: distance(results[name], truth) for name, truth in exact.items()}


def _largest(*losses: Loss) -> Loss:
    return Loss(norm=max(loss.norm for loss in losses), element=max(loss.element for loss in losses))


def _times(factor: float, loss: Loss) -> Loss:
    return Loss(norm=factor * loss.norm, element=factor * loss.element)


def _sensitivity(problem: Problem, exact: Mapping[str, Tensor], draws: int) -> dict[str, Loss]:
    """What one fp32 rounding of the input and of each step does to the result. It shows the conditioning."""
    found = dict.fromkeys(exact, Loss(norm=ROUNDOFF["fp32"] / 2, element=ROUNDOFF["fp32"]))
    for _ in range(draws):
        moved = _distances(
            steps.run_changing_values(steps.converted(problem, torch.float64), torch.float64, _jitter), exact
        )
        found = {name: _largest(found[name], moved[name].loss) for name in exact}
    return found


def _eager_nearby(problem: Problem, draws: int) -> Iterator[dict[str, Distance]]:
    """Eager's loss on inputs a few roundings away. With few outputs, its loss on one input can be low by chance."""
    for _ in range(draws):
        near = problem._replace(inputs=mapped(torch.clone, problem.inputs))
        for x in leaves(near.inputs):
            if x.is_floating_point():
                x.mul_(1 - 64 * ROUNDOFF["fp32"] * torch.rand(()).item())
        yield _distances(_eager(near, "fp32")[0], steps.run(steps.converted(near, torch.float64), torch.float64))


def _is_random(problem: Problem, plain: Mapping[str, Distance]) -> bool:
    outputs = list(filter(is_output, plain))
    if not any(plain[name].loss.element > TOLERANCE for name in outputs):
        return False
    first, second = (_eager(problem, "fp32")[0] for _ in range(2))
    return any(distance(first[name], second[name]).loss.element > TOLERANCE for name in outputs)


def _differs(results: Mapping[str, Tensor], plain: Mapping[str, Distance], first: Truth) -> bool:
    return any(
        first.tensors[name].shape != results[name].shape
        or distance(results[name], first.tensors[name]).max_abs_error > 2 * MULTIPLE * plain[name].max_abs_error
        for name in filter(is_output, results)
    )


def _in_float64(
    problem: Problem, trial: Trial, folder: Path, first: Truth | None
) -> tuple[dict[str, StoredTensor], dict[str, Tensor]]:
    """The results on disk, and in memory with the types that they are stored in."""
    results = steps.run(steps.converted(problem, torch.float64), torch.float64)
    outputs = list(filter(is_output, results))
    if not outputs:
        raise EarlyVerdict("unjudged", "The reference returns no tensor.")
    files = {name: folder / f"{trial.name} {place}" for place, name in enumerate(results)}
    tensors = {name: store(tensor, files[name]) for name, tensor in results.items()}
    # Infinities, as from a mask, may belong to the model. New ones mean that the input is outside its domain.
    left_domain = first and any(first.tensors[name].finite > tensors[name].finite for name in outputs)
    if left_domain or any(not tensors[name].finite and results[name].isnan().any() for name in outputs):
        raise EarlyVerdict("unjudged", "The reference's output is not finite.")
    return tensors, {name: tensor.to(getattr(torch, tensors[name].dtype)) for name, tensor in results.items()}


def _limit(name: str, truth: Tensor, own: Loss, estimated: Loss) -> Loss:
    """Rounding can move an output of whole numbers, such as an argmax, but never a counter."""
    if truth.is_floating_point() or truth.is_complex():
        return _times(MULTIPLE, _largest(own, estimated))
    return _times(MULTIPLE, own) if is_output(name) else NONE


def _limits(
    case: Case,
    known: ModelSummary,
    precisions: Collection[Precision],
    problem: Problem,
    exact: Mapping[str, Tensor],
    plain: Mapping[str, Distance],
) -> dict[Precision, dict[str, Loss]]:
    """With candidates it adds limits for the lower classes, by emulation, to tell which one a wrong candidate meets."""
    sensitivity = _sensitivity(problem, exact, 1 if known.large else 4)  # with few outputs one draw can be lucky
    # Exact zeros, such as those of x - x, have no relative error. A sweep's variants must give them too.
    if not case.has_candidates:
        sensitivity |= {name: NONE for name, truth in exact.items() if not (truth.any() or plain[name].max_abs_error)}
    few = not known.large and min(exact[name].numel() for name in filter(is_output, exact)) < FEW_OUTPUTS
    for nearby in _eager_nearby(problem, 8 if few else 0):
        plain = {name: max(plain[name], nearby[name], key=lambda found: found.loss.norm) for name in plain}
    longest_sum = max(SHORTEST_SUM, known.longest_sum)
    limits = {}
    for precision in ROUNDOFF if case.has_candidates else precisions:
        own = plain
        if precision != "fp32" and precision in precisions:
            own = _distances(_eager(problem, precision)[0], exact)
        elif precision in DTYPES:
            own = _distances(emulate(problem, DTYPES[precision]), exact)
        # Every class accumulates in fp32, where n roundings add up to about sqrt(n); a lower one also rounds operands.
        roundings = max(math.sqrt(longest_sum), ROUNDOFF[precision] / ROUNDOFF["fp32"])
        limits[precision] = {
            name: _limit(name, truth, own[name].loss, _times(roundings, sensitivity[name]))
            for name, truth in exact.items()
        }
    return limits


def compute_truth(
    case: Case, trial: Trial, precisions: Collection[Precision], folder: Path, first: Truth | None = None
) -> Truth:
    known, problem = summarise(case, trial.training), make_problem(case, trial)
    tensors, exact = _in_float64(problem, trial, folder, first)
    results, inputs = _eager(problem, "fp32")
    changes_inputs = not all(map(identical, inputs, leaves(problem.inputs)))
    del inputs  # each of these may be as large as the device allows
    plain, dtypes = _distances(results, exact), {name: str(tensor.dtype) for name, tensor in results.items()}
    differs = first is not None and _differs(results, plain, first)
    moved = sum(
        x.numel() * x.itemsize for x in leaves((problem.inputs, [results[name] for name in filter(is_output, results)]))
    )
    del results
    random = case.has_candidates and _is_random(problem, plain)
    limits = _limits(case, known, precisions, problem, exact, plain)
    return Truth(
        trial, tensors, dtypes, limits, changes_inputs, random, differs, problem.without_dropout, known.flops, moved
    )
