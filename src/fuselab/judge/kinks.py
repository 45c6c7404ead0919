"""Measures how far honest rounding can move a gradient across the kinks of a model, as at a ReLU or a maximum.

A value next to a kink may fall on either side of it, and its gradient then jumps. No multiple of a small error covers
that, so the model is run with its values pushed across each kink that is within their rounding error.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuselab.judge import steps
from fuselab.judge.distance import distance
from fuselab.judge.passes import Results
from fuselab.judge.subject import Setup
from fuselab.pytorch.tensors import leaves, mapped, share_memory
from fuselab.verdicts import RelativeError, Result

PAIRS = 2  # of runs. One pair crosses every threshold within reach, but only about half of the near ties
MARGIN = 1.5
TIE_BREAK = 2**-40  # an input has no rounding error, so it is moved only enough to break an exact tie


def _pushed(setup: Setup, reach: float, seed: int) -> Results:
    """Runs the model with noise on the operands of each kink. A `reach` of the other sign gives the opposite noise."""
    copy = steps.converted(setup, torch.float64)
    generator = torch.Generator(setup.subject.device).manual_seed(seed)

    def push(x: Tensor) -> Tensor:
        if x.dtype != torch.float64 or x.device != generator.device or not x.numel():
            return x
        is_input = any(share_memory(x, given) for given in leaves(copy.inputs))
        values = x.detach().nan_to_num(0, 0, 0)
        size = math.copysign(TIE_BREAK, reach) if is_input else reach
        noise = torch.empty_like(values).uniform_(-1, 1, generator=generator)
        noise += noise.sign() / 2
        # A zero stays one: PyTorch's convention for the gradient there is the one to follow.
        return x + noise * (values != 0) * size * values.square().mean().sqrt()

    def take(step: steps.Step) -> Any:
        if not step.has_kink:
            return step()
        result = replace(step, args=mapped(push, step.args))()
        return step.args[0].copy_(result) if step.works_in_place else result

    return steps.run(copy, torch.float64, take)


def jumps(setup: Setup, exact: Results, reach: float) -> dict[Result, RelativeError]:
    """Returns the most that each gradient can jump by, if values are off by `reach` of their root mean square."""
    gradients = {result: truth for result, truth in exact.items() if result.role == "gradient"}
    found = dict.fromkeys(gradients, RelativeError(norm=0, element=0))
    for seed in range(PAIRS):
        runs = _pushed(setup, reach, seed), _pushed(setup, -reach, seed)
        for result, truth in gradients.items():
            one, other = (distance(run[result], truth).error for run in runs)
            found[result] = RelativeError(
                norm=max(found[result].norm, MARGIN * math.hypot(one.norm, other.norm)),
                element=max(found[result].element, MARGIN * one.element, MARGIN * other.element),
            )
    return found
