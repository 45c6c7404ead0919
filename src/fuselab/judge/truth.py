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
from fuselab.reference.tensors import DTYPES, Problem, is_output, leaves, mapped, results_of, state_of
from fuselab.spec.errors import EarlyVerdict
from fuselab.spec.terms import Precision
from fuselab.spec.workloads import Case
from fuselab.store.records import Loss
from fuselab.variants.instance import Instance
from fuselab.variants.registry import VARIANTS

MULTIPLE = 4
ROUNDOFF: dict[Precision, float] = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}
SHORTEST_SUM = 64  # leaves room for the few roundings of an epilogue, however short the sums are
FEW_OUTPUTS = 16
NONE = Loss(norm=0, element=0)


def _roundoff_of(problem: Problem) -> float:
    return ROUNDOFF[problem.case.half_type or "fp32"]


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
    reach = 8 * _roundoff_of(problem) if problem.case.half_type else 64 * ROUNDOFF["fp32"]
    for _ in range(draws):
        near = problem._replace(inputs=mapped(torch.clone, problem.inputs))
        for x in leaves(near.inputs):
            if x.is_floating_point():
                x.mul_(1 - reach * torch.rand(()).item())
        yield _distances(_eager(near, "fp32")[0], steps.run(steps.converted(near, torch.float64), torch.float64))


def _is_random(problem: Problem, plain: Mapping[str, Distance]) -> bool:
    outputs = list(filter(is_output, plain))
    tolerance = max(TOLERANCE, MULTIPLE * _roundoff_of(problem))  # the order of atomic additions moves a result so far
    if not any(plain[name].loss.element > tolerance for name in outputs):
        return False
    first, second = (_eager(problem, "fp32")[0] for _ in range(2))
    return any(distance(first[name], second[name]).loss.element > tolerance for name in outputs)


def _differs(results: Mapping[str, Tensor], plain: Mapping[str, Distance], first: Truth) -> bool:
    return any(
        first.tensors[name].shape != results[name].shape
        or distance(results[name], first.tensors[name]).max_abs_error > 2 * MULTIPLE * plain[name].max_abs_error
        for name in filter(is_output, results)
    )


def _has_finite_output(tensors: Mapping[str, StoredTensor]) -> bool:
    outputs = [stored for name, stored in tensors.items() if is_output(name)]
    return any(stored.finite or stored.infinities + stored.nans < math.prod(stored.shape) for stored in outputs)


def _left_domain(trial: Trial, tensors: Mapping[str, StoredTensor], first: Truth) -> bool:
    """True if the trial's input is one that the model is not meant for.

    Values that are not finite may belong to the model, as with a mask or a NaN in its input. New ones do not.
    """
    for name in filter(is_output, tensors):
        now, given = tensors[name], first.tensors[name]
        is_shifted = trial.signed or trial.offset  # a mere second draw may have more masked rows by chance
        if (given.finite and not now.finite) or (is_shifted and now.nans > given.nans):
            return True
    return False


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
    # A NaN in the input may reach every output, and then the trials that replace it tell right from wrong.
    meaningless = not _has_finite_output(tensors) and not any(x.isnan().any() for x in leaves(problem.inputs))
    if meaningless or (first and _left_domain(trial, tensors, first)):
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
    dtypes: Mapping[str, str],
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
    limits: dict[Precision, dict[str, Loss]] = {}
    classes = list(ROUNDOFF)[list(ROUNDOFF).index(case.half_type or "fp32") :]
    for precision in classes if case.has_candidates else precisions:
        own = plain
        is_plain = precision == (case.half_type or "fp32")
        if precision in precisions and not is_plain:
            own = _distances(_eager(problem, precision)[0], exact)
        elif precision in DTYPES and not is_plain:
            own = _distances(emulate(problem, DTYPES[precision]), exact)
        limits[precision] = {}
        for name, truth in exact.items():
            # Every class accumulates in fp32, where n roundings add up to about sqrt(n). A lower one also rounds
            # operands, but not those of a result that a model in that class takes care to return in a wider type.
            stays_wide = is_plain and dtypes[name] in ("torch.float32", "torch.float64")
            roundings = max(math.sqrt(longest_sum), 1 if stays_wide else ROUNDOFF[precision] / ROUNDOFF["fp32"])
            limits[precision][name] = _limit(name, truth, own[name].loss, _times(roundings, sensitivity[name]))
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
    differs = case.has_candidates and first is not None and _differs(results, plain, first)
    moved = sum(
        x.numel() * x.itemsize for x in leaves((problem.inputs, [results[name] for name in filter(is_output, results)]))
    )
    del results
    random = case.has_candidates and _is_random(problem, plain)
    return Truth(
        trial=trial,
        tensors=tensors,
        dtypes=dtypes,
        limits=_limits(case, known, precisions, problem, exact, plain, dtypes),
        changes_inputs=changes_inputs,
        random=random,
        differs_from_first=differs,
        without_dropout=problem.without_dropout,
        has_finite_output=_has_finite_output(tensors),
        flops=known.flops,
        bytes=moved,
    )
