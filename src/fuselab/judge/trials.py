"""Makes the seeded model and inputs of each trial, and chooses the trials that suit a subject."""

import math
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuselab.judge import steps
from fuselab.judge.counting import Counter
from fuselab.judge.policy import TIMED, Policy, Trial
from fuselab.judge.storage import chunks
from fuselab.judge.subject import Setup, Subject
from fuselab.pytorch import private
from fuselab.pytorch.flags import without_compiling
from fuselab.pytorch.layout import may_overlap, memory_of
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import copy_inputs, leaves

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
LARGE_ELEMENTS = {"cpu": 2**22, "cuda": 2**27}


class Survey(NamedTuple):
    """What one call of a reference shows, as far as the limits and the choice of trials need it."""

    elements: int  # of its largest tensor, or of its inputs and weights together
    flops: int
    longest_sum: int
    longest_batch_sum: int
    first_weights: tuple[str, ...]  # of the Linear layers that read the first input itself


_surveys: weakref.WeakKeyDictionary[Subject, dict[bool, Survey]] = weakref.WeakKeyDictionary()


def _survey(setup: Setup) -> Survey:
    names = {id(tensor): name for name, tensor in state_of(setup.model).items()}
    first_weights: dict[str, None] = {}
    counter = Counter()

    def watch(step: steps.Step) -> Any:
        if step.name == "linear" and setup.inputs:
            operands = dict(zip(("input", "weight"), step.args, strict=False)) | step.kwargs
            x, weight = operands["input"], operands["weight"]
            if x is setup.inputs[0] and id(weight) in names and not may_overlap(x):
                first_weights[names[id(weight)]] = None
        result = step()
        if isinstance(result, Tensor):
            counter.count_as_one_loop(step.name, leaves((step.args, step.kwargs)), result)
        return result

    with without_compiling(), counter, steps.Stepping(watch):
        setup.model(*setup.inputs)
    elements = max(counter.largest, setup.subject.elements)
    return Survey(elements, counter.flops, counter.longest_sum, counter.longest_batch_sum, tuple(first_weights))


@torch.no_grad()
def survey_of(subject: Subject, *, eval_mode: bool = False) -> Survey:
    """Calls the reference once in that mode, and remembers what it showed."""
    known = _surveys.setdefault(subject, {})
    if eval_mode not in known:
        known[eval_mode] = _survey(set_up(subject, replace(TIMED, eval_mode=eval_mode)))
    return known[eval_mode]


def is_large(subject: Subject, policy: Policy) -> bool:
    """True if the subject is so large that it gets fewer trials, and fewer draws for its limits."""
    survey = survey_of(subject)
    return survey.elements > LARGE_ELEMENTS[subject.back_end] or survey.flops > policy.most_small_flops


def _suits(trial: Trial, subject: Subject) -> bool:
    if trial.eval_mode:
        return subject.training  # otherwise every trial is in eval mode
    if trial.spread == 1:
        return True
    largest = torch.finfo(torch.float16 if subject.precision == "fp16" else torch.float32).max
    return bool(survey_of(subject).first_weights) and trial.spread < largest


def trials_for(subject: Subject, policy: Policy) -> list[Trial]:
    """Lists those of the policy's trials that can be made for the subject, the timed one first."""
    offered = policy.trials if is_large(subject, policy) else (*policy.trials, *policy.small_trials)
    return [trial for trial in offered if _suits(trial, subject)]


def _randomise_constants(model: nn.Module) -> None:
    """Gives random values to weights that start constant. Ones and zeros would hide a kernel that ignores them."""
    norm_weights = {id(layer.weight) for layer in model.modules() if isinstance(layer, private.NormBase)}
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    for tensor in (*model.parameters(), *statistics):
        if not (tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max()):
            continue
        value = tensor.max().item()
        if value == 0 or id(tensor) in norm_weights:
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
    if trial.is_shifted:
        zeros = values == 0
        spread, mean = _spread_and_mean(x)
        values.nan_to_num_(nan=mean.item(), posinf=math.inf, neginf=-math.inf)
        if trial.signed and spread > 0:
            values.sub_(mean).div_(spread)
        else:
            values.add_(trial.offset)
        values.masked_fill_(zeros, 0).mul_(trial.scale)
    # The inputs need not be random, so each draw has a factor of its own: 0.75, and then spread between a half and 1.
    if trial.draw:
        values.mul_(1 - (0.5 + (trial.draw - 1) * GOLDEN_RATIO) % 1 / 2)


def _uncast_inputs(subject: Subject, trial: Trial) -> tuple[Any, ...]:
    inputs = subject.new_inputs(trial.draw)
    for x in leaves(inputs):
        _vary(x, trial)
    return inputs


def _cast(inputs: tuple[Any, ...], subject: Subject) -> tuple[Any, ...]:
    return copy_inputs(inputs, subject.cast_to) if subject.cast_to else inputs


def inputs_for(subject: Subject, trial: Trial) -> tuple[Any, ...]:
    """Makes the inputs of a trial that leaves the weights alone."""
    return _cast(_uncast_inputs(subject, trial), subject)


def _widen(x: Tensor, weights: list[Tensor], spread: float) -> None:
    """Scales x's columns over that range, in a random order, and the weights' by the inverse."""
    reach = math.log10(spread) / 2
    depth = x.shape[-1]
    columns = torch.logspace(-reach, reach, depth, device=x.device)[torch.randperm(depth, device=x.device)]
    x.mul_(columns)
    for weight in weights:
        weight.div_(columns)


def _finished(subject: Subject, model: nn.Module, inputs: tuple[Any, ...], trial: Trial) -> Setup:
    model.train(subject.training and not trial.eval_mode)
    if subject.cast_to:
        model.to(dtype=subject.cast_to)
    return Setup(subject, model, _cast(inputs, subject))


@torch.no_grad()
def set_up(subject: Subject, trial: Trial) -> Setup:
    """Makes the model and the inputs of a trial."""
    # The survey draws numbers of its own, so it comes first.
    first_weights = survey_of(subject).first_weights if trial.spread != 1 else ()
    model = subject.new_model()
    _randomise_constants(model)
    inputs = _uncast_inputs(subject, trial)
    if first_weights:
        _widen(inputs[0], [state_of(model)[name] for name in first_weights], trial.spread)
    return _finished(subject, model, inputs, trial)


@torch.no_grad()
def as_written(subject: Subject) -> Setup:
    """Makes the timed trial with the weights that the model starts with, as a casual test would."""
    model = subject.new_model()
    return _finished(subject, model, _uncast_inputs(subject, TIMED), TIMED)
