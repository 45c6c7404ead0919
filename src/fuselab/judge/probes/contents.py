"""The probes that change what the inputs hold: `large_values`, `masks` and `non_finite`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fuselab.judge.passes import Upstream
from fuselab.judge.policy import Trial
from fuselab.judge.probes import Filled, Tied
from fuselab.judge.subject import Setup
from fuselab.judge.survey import Survey
from fuselab.judge.values import is_continuous, is_free, spread_and_mean
from fuselab.pytorch.tensors import leaves

MASKING = -1e4  # an additive mask has values this low, or lower
MOST_INPUTS = 4


def _arguments(setup: Setup) -> list[tuple[int, Tensor, str]]:
    """The input tensors, less the upstream gradients, each with its place and its name."""
    tensors = leaves([given for given in setup.inputs if not isinstance(given, Upstream)])
    return [(place, x, setup.input_names[place]) for place, x in enumerate(tensors) if x.numel() > 1]


def large_values(setup: Setup, survey: Survey) -> Iterator[Trial]:
    """Lists the trials: exp overflows fp32 from 89 on, a square overflows fp16 from 256, and an offset cancels."""
    free = [(place, name) for place, x, name in _arguments(setup) if is_free(x)]
    if not free:
        return
    first, name = free[0]
    if survey.has_softmax:  # a nearly even one hides mistakes in the scores
        yield Trial("values of about 2", probe="large_values", signed=True, scale=2)
    yield Trial("values of about 30", probe="large_values", signed=True, scale=30)
    yield Trial(f"{name} times 300", probe="large_values", scale=300, only=first)
    yield Trial("values of about 10,000", probe="large_values", signed=True, scale=1e4)
    yield Trial(f"{name} plus 100", probe="large_values", offset=100, only=first)


def _masked_rows(place: int, x: Tensor, name: str) -> Iterator[Trial]:
    is_binary = not is_continuous(x) and not x.is_complex() and bool(((x == 0) | (x == 1)).all())
    if is_binary:  # either value may be the one that masks
        for value in (0, 1):
            shown = bool(value) if x.dtype == torch.bool else value
            yield Trial(f"a row of {name} all {shown}", probe="masks", variation=Filled(place, "first row", value))
    elif x.is_floating_point() and x.min() <= MASKING:
        yield Trial(f"a row of {name} all masked", probe="masks", variation=Filled(place, "first row", x.min().item()))


def masks(setup: Setup, survey: Survey) -> Iterator[Trial]:
    """Lists the trials: a wholly masked row, ignored labels, scores that start with -inf, and ties."""
    for place, x, name in _arguments(setup):
        yield from _masked_rows(place, x, name)
        for label in sorted(survey.ignored_labels) if x.dtype in (torch.int32, torch.int64) else ():
            yield Trial(f"a third of {name} {label}", probe="masks", variation=Filled(place, "every third", label))
            yield Trial(f"all of {name} {label}", probe="masks", variation=Filled(place, "all", label))
        if place in survey.scores and is_free(x):
            start = Filled(place, "start of the first row", -math.inf)
            yield Trial(f"a row of {name} that starts with -inf", probe="masks", variation=start)
    tied = {place: name for place, x, name in _arguments(setup) if place in survey.competing and is_free(x)}
    if tied:
        yield Trial(f"ties in {' and '.join(tied.values())}", probe="masks", variation=Tied(tuple(tied)))


def non_finite(setup: Setup) -> Iterator[Trial]:
    """Lists the trials: one NaN, and one infinity, in each input in turn."""
    continuous = [(place, name) for place, x, name in _arguments(setup) if is_continuous(x)]
    for place, name in continuous[:MOST_INPUTS]:
        yield Trial(f"a NaN in {name}", probe="non_finite", variation=Filled(place, "one", math.nan))
        yield Trial(f"an infinity in {name}", probe="non_finite", variation=Filled(place, "one", math.inf))


def filled(x: Tensor, change: Filled) -> Tensor:
    """Copies a tensor, with a part of it set to a value."""
    copy = x.clone(memory_format=torch.contiguous_format)
    flat = copy.view(-1)
    width = x.shape[-1]
    parts = {
        "first row": flat[:width],
        "start of the first row": flat[: width * 3 // 4],
        "every third": flat[1::3],
        "all": flat,
        "one": flat[len(flat) * 5 // 8],
    }
    parts[change.part].fill_(change.value)
    return copy


def tied(tensors: list[Tensor]) -> list[Tensor]:
    """Rounds tensors to the same four values. None is 0, which is a kink of its own, but zeros stay."""
    spread, mean = spread_and_mean(tensors[0])
    levels = [((x - mean) / spread).floor().clamp(-2, 1) + 0.5 for x in tensors]
    return [(mean + spread * level).where(x != 0, 0) for x, level in zip(tensors, levels, strict=True)]
