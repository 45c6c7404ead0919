"""The inputs that a variant is judged on, and the seeded data for each."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuselab.judge import Trial
from fuselab.judge.distance import chunks
from fuselab.reference import loading, steps
from fuselab.reference.layout import may_overlap, memory_of
from fuselab.reference.tensors import DTYPES, Problem, copy_inputs, leaves, state_of
from fuselab.spec.workloads import Case

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
LARGE_FLOPS = 30e9
LARGE_ELEMENTS = {"cpu": 2**22, "cuda": 2**27}
LONGEST_REDUCTION = 2**16  # no kernel sums more terms than this one by one, unless it multiplies matrices

TIMED = Trial("timed")
SECOND = Trial("second", draw=1)
OFFSET, SIGNED = Trial("offset", offset=100.0), Trial("signed", signed=True)
EVAL = Trial("signed (eval mode)", signed=True, training=False)
# It has no truth. On it exp overflows for some values only, which tells an overflow from other causes of NaN.
LARGE_VALUES = Trial("large values", signed=True, scale=60.0)
WIDE = Trial("wide 1e4", signed=True, spread=1e4), Trial("wide 1e20", signed=True, spread=1e20)


class ModelSummary(NamedTuple):
    """What the limits and the choice of trials need to know of a model."""

    large: bool
    longest_sum: int
    first_weights: tuple[str, ...]  # of the Linear layers that read the first input itself
    flops: int  # of its matrix products and convolutions


def _longest_sum(step: steps.Step, result: Tensor) -> int:
    operands = leaves((step.args, step.kwargs))
    if not (operands and result.numel()) or step.aliases(result):
        return 0
    if step.name.startswith("conv"):
        return operands[1].numel() // operands[1].shape["transpose" in step.name]
    if step.multiplies_matrices:
        return max(operands[step.name == "addmm"].shape[-1:], default=0)
    if step.name == "batch_norm" and not step.kwargs.get("training", True):
        return 0
    if step.name.endswith("_norm") and result.dim() > 1 and result.shape == operands[0].shape:
        terms = result.numel() // result.shape[step.name == "batch_norm"]
    elif any(word in step.name for word in ("softmax", "cum", "attention")):
        terms = max(result.shape, default=0)
    else:
        terms = operands[0].numel() // result.numel()
    return min(terms, LONGEST_REDUCTION)


def _flops(step: steps.Step, result: Tensor) -> int:
    if not step.multiplies_matrices or step.name == "einsum":  # its equation would have to be read
        return 0
    if "transpose" in step.name:
        x, weight = leaves((step.args, step.kwargs))[:2]
        return 2 * x.numel() * weight.numel() // len(weight)
    return 2 * result.numel() * _longest_sum(step, result)


@functools.lru_cache(2)
def summarise(case: Case, training: bool) -> ModelSummary:
    """Runs the model once in that mode, and looks at each step."""
    problem = make_problem(case, replace(TIMED, training=training))
    names = {id(tensor): name for name, tensor in state_of(problem.model).items()}
    sums = [len(problem.inputs[0]) if case.workload.batch_statistics and training else 0]
    sizes, flops = [case.shape.elements], []
    weights: dict[str, None] = {}

    def watch(step: steps.Step) -> Any:
        result = step()
        if isinstance(result, Tensor):
            sums.append(_longest_sum(step, result))
            sizes.append(result.numel())
            flops.append(_flops(step, result))
        if step.name == "linear":
            operands = dict(zip(("input", "weight"), step.args, strict=False)) | step.kwargs
            if problem.inputs and operands["input"] is problem.inputs[0] and id(operands["weight"]) in names:
                weights[names[id(operands["weight"])]] = None
        return result

    steps.run(problem, None, watch)
    large = max(sizes) > LARGE_ELEMENTS[case.device.partition(":")[0]]
    slow = not case.has_candidates and case.shape.flops > LARGE_FLOPS  # a sweep has naive GEMMs to wait for
    can_be_widened = weights and not may_overlap(problem.inputs[0])
    return ModelSummary(large or slow, max(sums), tuple(weights) if can_be_widened else (), sum(flops))


def trials_for(case: Case) -> list[Trial]:
    known = summarise(case, True)
    trials = [TIMED, *[SECOND] * case.has_candidates, OFFSET]
    if case.workload.training and (case.workload.batch_statistics or case.has_candidates):
        trials.append(EVAL)
    if known.large:
        return trials
    trials.append(SIGNED)
    if known.first_weights:
        largest = torch.finfo(torch.float16 if case.half_type == "fp16" else torch.float32).max
        trials += [trial for trial in WIDE if trial.spread < largest]
    return trials


def _randomise(model: nn.Module) -> None:
    """Initial ones and zeros would hide a kernel that ignores them."""
    norms = {id(module.weight) for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase)}
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    for tensor in (*model.parameters(), *statistics):
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == (value := tensor.max().item()):
            if value == 0 or id(tensor) in norms:
                tensor.normal_(value, 0.5)
            else:  # it may have to keep its sign
                tensor.uniform_(0.5, 1.5).mul_(value)


def is_continuous(x: Tensor) -> bool:
    """True for real numbers with fractions. Labels and masks have none, even where their type is a floating one."""
    return x.is_floating_point() and x.numel() > 1 and any(bool((chunk.frac().abs() > 0).any()) for chunk in chunks(x))


def _spread_and_mean(x: Tensor) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean of the finite values."""
    spread, mean = torch.std_mean(x)
    return (spread, mean) if mean.isfinite() else torch.std_mean(x[x.isfinite()])


def _vary(x: Tensor, trial: Trial) -> None:
    """Changes an input in place, as the trial says.

    Equal values stay equal and zeros stay zero, so a symmetric or triangular input remains one. Labels are kept. A
    trial that shifts the values also replaces each NaN, which may hide a part of the result on the others.
    """
    if not is_continuous(x):
        return
    values = memory_of(x)
    if trial.signed or trial.offset:
        zeros = values == 0
        spread, mean = _spread_and_mean(x)
        values.nan_to_num_(nan=mean.item(), posinf=math.inf, neginf=-math.inf)
        if trial.signed and spread > 0:
            values.sub_(mean).div_(spread)
        else:
            values.add_(trial.offset)
        values.masked_fill_(zeros, 0).mul_(trial.scale)
    # get_inputs need not be random, so each draw has a factor of its own: 0.75, and then spread between a half and 1.
    if trial.draw:
        values.mul_(1 - (0.5 + (trial.draw - 1) * GOLDEN_RATIO) % 1 / 2)


def _uncast_inputs(case: Case, trial: Trial) -> tuple[Any, ...]:
    with torch.device(case.device):
        inputs = loading.inputs_of(case, trial.draw)
    for x in leaves(inputs):
        _vary(x, trial)
    return inputs


def _in_asked_type(inputs: tuple[Any, ...], case: Case) -> tuple[Any, ...]:
    dtype = DTYPES.get(case.workload.precision)
    return copy_inputs(inputs, dtype) if dtype else inputs


def inputs_for(case: Case, trial: Trial) -> tuple[Any, ...]:
    return _in_asked_type(_uncast_inputs(case, trial), case)


@torch.no_grad()
def make_problem(case: Case, trial: Trial, *, default_parameters: bool = False) -> Problem:
    weights = summarise(case, True).first_weights if trial.spread != 1 else ()
    with torch.device(case.device):
        problem = loading.problem_of(case)
        model = problem.model
        if not default_parameters:
            _randomise(model)
        inputs = _uncast_inputs(case, trial)
        if weights:
            reach, depth = math.log10(trial.spread) / 2, inputs[0].shape[-1]
            columns = torch.logspace(-reach, reach, depth)[torch.randperm(depth)]
            inputs[0].mul_(columns)
            for weight in weights:
                state_of(model)[weight].div_(columns)
    model.train(trial.training and case.workload.training)
    if dtype := DTYPES.get(case.workload.precision):
        model.to(dtype=dtype)
    return problem._replace(inputs=_in_asked_type(inputs, case))
