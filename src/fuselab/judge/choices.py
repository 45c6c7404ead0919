"""Lets a truth follow the choices that the reference makes as it is written, as of the experts for each token.

Rounding settles a near tie in a top-k, and float64 may settle it otherwise. Eager's own error is then that of another
expert, which leaves no limit that could tell right from wrong.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuselab.judge import steps
from fuselab.judge.subject import Setup
from fuselab.pytorch.state import copy_of
from fuselab.pytorch.tensors import copy_inputs

CHOICE = "topk"


class _Following(nn.Module):
    """A model whose top-k steps give the recorded indices, in turn."""

    def __init__(self, model: nn.Module, indices: Sequence[Tensor]) -> None:
        super().__init__()
        self.model = model
        self.indices = list(indices)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        waiting = iter(self.indices)

        def take(step: steps.Step) -> Any:
            if step.name != CHOICE:
                return step()
            named = dict(zip(("input", "k", "dim"), step.args, strict=False)) | step.kwargs
            indices = next(waiting).clone()
            return torch.return_types.topk((named["input"].gather(named.get("dim", -1), indices), indices))

        with steps.Stepping(take):
            return self.model(*inputs, **keywords)


def following(setup: Setup) -> Setup:
    """Returns a setup whose model, in any type, chooses on these inputs as the reference does."""
    indices: list[Tensor] = []

    def take(step: steps.Step) -> Any:
        result = step()
        if step.name == CHOICE:
            indices.append(result.indices.clone())
        return result

    steps.call(Setup(setup.subject, copy_of(setup.model), copy_inputs(setup.inputs)), take)
    return Setup(setup.subject, _Following(setup.model, indices), setup.inputs)
