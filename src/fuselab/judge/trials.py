"""Makes the seeded model and inputs of each trial, and chooses the trials that suit a subject."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fuselab.judge import probes
from fuselab.judge.distance import identical
from fuselab.judge.passes import ForwardAndBackward, Upstream
from fuselab.judge.policy import TIMED, Policy, Trial
from fuselab.judge.probes import contents, sizes, strides
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.survey import Survey, take_survey
from fuselab.judge.values import is_continuous, is_free, normalisation_of, spread_and_mean
from fuselab.pytorch import private
from fuselab.pytorch.layout import may_overlap, memory_of
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import copy_inputs, leaves, replaced

LARGE_ELEMENTS = {"cpu": 2**22, "cuda": 2**27}
UPSTREAM_SEEDS = 2**20  # from a subject's seed to those of its upstream gradients, past those of any draw

T = TypeVar("T")
_known: weakref.WeakKeyDictionary[Subject, dict[object, Any]] = weakref.WeakKeyDictionary()


def _once(subject: Subject, key: object, find: Callable[[], T]) -> T:
    """Remembers something that took a call of the reference to find, for as long as the subject lives."""
    known = _known.setdefault(subject, {})
    if key not in known:
        known[key] = find()
    return known[key]


def sized_for(subject: Subject, trial: Trial) -> Subject:
    """The subject at the trial's sizes."""
    change = trial.variation
    if not isinstance(change, probes.Resized):
        return subject
    return _once(subject, change, lambda: sizes.resized(subject, change))


@torch.no_grad()
def survey_of(subject: Subject, *, eval_mode: bool = False) -> Survey:
    """Calls the reference once in that mode, and remembers what it showed."""
    trial = replace(TIMED, eval_mode=eval_mode)
    return _once(subject, (Survey, eval_mode), lambda: take_survey(set_up(subject, trial)))


def is_large(subject: Subject, policy: Policy) -> bool:
    """True if the subject is so large that it gets fewer trials, and fewer draws for its limits."""
    survey = survey_of(subject)
    return survey.elements > LARGE_ELEMENTS[subject.back_end] or survey.flops > policy.most_small_flops


def _suits(trial: Trial, subject: Subject) -> bool:
    if trial.eval_mode:
        return subject.training  # otherwise every trial is in eval mode
    if trial.is_shifted and subject.free_inputs == frozenset():
        return False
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


def _shift(x: Tensor, trial: Trial) -> None:
    """Moves an input's values to where the trial says. It replaces each NaN, which may hide a part of the result."""
    values = memory_of(x)
    zeros = values == 0
    spread, mean = spread_and_mean(x)
    values.nan_to_num_(nan=mean.item(), posinf=math.inf, neginf=-math.inf)
    if trial.signed and spread > 0:
        values.sub_(mean).div_(spread)
    else:
        values.add_(trial.offset)
    values.masked_fill_(zeros, 0).mul_(trial.scale)


def _set_apart(x: Tensor, draw: int) -> None:
    """Makes a later draw differ from the others, since the inputs need not be random."""
    if not normalisation_of(x):  # the factors are 0.75, and then spread between a half and 1
        memory_of(x).mul_(1 - (0.5 + (draw - 1) * sizes.GOLDEN_RATIO) % 1 / 2)
    elif not may_overlap(x):
        x.copy_(x.roll(draw, -1))


def _repeats_itself(subject: Subject) -> bool:
    """True if two draws of the inputs are the same, as when all are read from files."""

    def find() -> bool:
        return all(map(identical, leaves(subject.new_inputs(0)), leaves(subject.new_inputs(1))))

    return _once(subject, _repeats_itself, find)


def has_one_input(subject: Subject) -> bool:
    """True if the subject is known to take only the inputs that it draws, and no trial can make them differ."""
    if subject.free_inputs is None or not _repeats_itself(subject):
        return False
    return not any(map(is_continuous, leaves(subject.new_inputs(0))))


def _uncast_inputs(subject: Subject, trial: Trial) -> tuple[Any, ...]:
    """Draws inputs, and changes them as the trial says.

    Equal values stay equal and zeros stay zero, so a symmetric or triangular input remains one. Labels are kept.
    """
    sets_all_apart = subject.free_inputs is not None and trial.draw and _repeats_itself(subject)
    inputs = subject.new_inputs(trial.draw)
    free = leaves(inputs if subject.free_inputs is None else [inputs[place] for place in subject.free_inputs])
    for place, x in enumerate(leaves(inputs)):
        may_move = any(x is one for one in free)
        if trial.is_shifted and trial.only in (None, place) and may_move and is_free(x):
            _shift(x, trial)
        if trial.draw and (may_move or sets_all_apart) and is_continuous(x):
            _set_apart(x, trial.draw)
    return inputs


def _with_variation(inputs: tuple[Any, ...], variation: probes.Variation | None) -> tuple[Any, ...]:
    tensors = leaves(inputs)
    match variation:
        case probes.Rearranged(place, arrangement):
            return replaced(inputs, {place: strides.rearranged(tensors[place], arrangement)})
        case probes.Expanded(place, dimensions):
            return replaced(inputs, {place: strides.expanded(tensors[place], dimensions)})
        case probes.Filled(place):
            return replaced(inputs, {place: contents.filled(tensors[place], variation)})
        case probes.Tied(places):
            return replaced(inputs, dict(zip(places, contents.tied([tensors[i] for i in places]), strict=True)))
    return inputs


def _differentiable_outputs(subject: Subject, passes: ForwardAndBackward) -> list[Tensor | None]:
    """Returns an empty stand-in for each output of the reference that has a gradient, and None for any other."""
    setup = set_up(replace(subject, passes=passes.forward_only), TIMED)
    outputs, _ = passes.forward_with_graph(setup.model, setup.inputs)
    return [torch.empty_like(output, device="meta") if output.requires_grad else None for output in outputs]


def _upstream(subject: Subject, passes: ForwardAndBackward, trial: Trial) -> Upstream:
    """Draws a random gradient for each output. Ones would hide a backward pass that misreads it, or ignores it."""
    outputs = _once(subject, Upstream, lambda: _differentiable_outputs(subject, passes))
    generator = torch.Generator(subject.device).manual_seed(subject.seed + UPSTREAM_SEEDS + trial.draw)

    def draw(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=subject.device)

    return Upstream(tuple(None if output is None else draw(output) for output in outputs))


def _finished_inputs(subject: Subject, inputs: tuple[Any, ...], trial: Trial) -> tuple[Any, ...]:
    if subject.cast_to:
        inputs = copy_inputs(inputs, subject.cast_to)
    if isinstance(subject.passes, ForwardAndBackward):
        inputs = (*inputs, _upstream(subject, subject.passes, trial))
    return _with_variation(inputs, trial.variation)


def inputs_for(subject: Subject, trial: Trial) -> tuple[Any, ...]:
    """Makes the inputs of a trial that leaves the weights and the sizes alone."""
    return _finished_inputs(subject, _uncast_inputs(subject, trial), trial)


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
    return Setup(subject, model, _finished_inputs(subject, inputs, trial))


@torch.no_grad()
def set_up(subject: Subject, trial: Trial) -> Setup:
    """Makes the model and the inputs of a trial."""
    subject = sized_for(subject, trial)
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
