"""Computes a trial's float64 truth, and the limit on a variant's distance from it.

The limit is MULTIPLE times what honest arithmetic loses on that input. That is the larger of eager's own loss and an
estimate for a kernel that sums term by term, where eager may sum pairwise.
"""

import copy
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fuselab.judge import Trial, Truth
from fuselab.judge.compare import distance, results_of
from fuselab.judge.trials import is_large, materialise
from fuselab.records import Loss
from fuselab.variants import Precision
from fuselab.variants.instance import Instance
from fuselab.variants.registry import VARIANTS
from fuselab.workloads import Case

MULTIPLE = 4
ROUNDOFF: dict[Precision, float] = {"fp32": 2**-24, "tf32": 2**-11, "bf16": 2**-8}
EAGER = {"fp32": "eager", "tf32": "eager_tf32", "bf16": "eager_bf16"}
SHORTEST_SUM = 64  # leaves room for the few roundings of an epilogue, however short the sums are


def _jitter(values: Tensor) -> Tensor:
    return torch.empty_like(values).uniform_(1 - ROUNDOFF["fp32"], 1 + ROUNDOFF["fp32"]).mul_(values)


class _OneRoundingAStep(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return _jitter(result) if isinstance(result, Tensor) and result.dtype == torch.float64 else result


def _in_float64(model: nn.Module, x: Tensor, *, jittered: bool = False) -> dict[str, Tensor]:
    model, x = copy.deepcopy(model).double(), x.double()
    if not jittered:
        return results_of(model, model(x))
    x = _jitter(x)
    with _OneRoundingAStep():
        output = model(x)
    return results_of(model, output)


def _losses(results: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, Loss]:
    return {name: distance(results[name], truth).loss for name, truth in exact.items()}


def _largest(*losses: Loss) -> Loss:
    return Loss(norm=max(loss.norm for loss in losses), element=max(loss.element for loss in losses))


def _times(factor: float, loss: Loss) -> Loss:
    return Loss(norm=factor * loss.norm, element=factor * loss.element)


def establish(case: Case, trial: Trial, precisions: Iterable[Precision], folder: Path) -> Truth:
    model, x = materialise(case, trial)
    exact = _in_float64(model, x)

    # Sensitivity: what one fp32 rounding of the input and of each step does to the result. It shows the conditioning.
    # With few outputs one draw can be lucky.
    draws = [_losses(_in_float64(model, x, jittered=True), exact) for _ in range(1 if is_large(case) else 4)]
    floor = Loss(norm=ROUNDOFF["fp32"] / 2, element=ROUNDOFF["fp32"])
    sensitivity = {name: _largest(floor, *(draw[name] for draw in draws)) for name in exact}
    over_batch = case.workload.batch_statistics and trial.training
    longest_sum = max(SHORTEST_SUM, case.shape.in_features, case.shape.batch if over_batch else 0)

    limits = {}
    for precision in precisions:
        eager = Instance(VARIANTS[EAGER[precision]], model, x, share=True)
        own = _losses(results_of(eager.model, eager()), exact)
        # Every class accumulates in fp32, where n roundings add up to about sqrt(n); a lower one also rounds operands.
        roundings = max(math.sqrt(longest_sum), ROUNDOFF[precision] / ROUNDOFF["fp32"])
        limits[precision] = {
            name: _times(MULTIPLE, _largest(own[name], _times(roundings, sensitivity[name])))
            if truth.is_floating_point()
            else Loss(norm=0, element=0)
            for name, truth in exact.items()
        }

    files = {name: folder / f"{trial.name} {name}.npy" for name in exact}
    for name, truth in exact.items():
        np.save(files[name], truth.cpu().numpy())
    return Truth(trial, files, limits)
