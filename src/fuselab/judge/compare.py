"""Measures how far a tensor is from its float64 truth."""

import math
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fuselab.records import Loss

# Elements compared at a time, which bounds the memory. On a CPU the temporaries then stay in cache, too.
CHUNK = {"cuda": 2**24, "cpu": 2**16}


class Distance(NamedTuple):
    loss: Loss
    max_abs_error: float
    non_finite: int


def load_truth(file: Path) -> Tensor:
    """Mapped, so that all workers share one copy."""
    return torch.from_numpy(np.load(file, mmap_mode="c"))


def results_of(model: nn.Module, output: Tensor) -> dict[str, Tensor]:
    """All that a call produces."""
    return {"output": output, **dict(model.named_buffers())}


def distance(actual: Tensor, truth: Tensor) -> Distance:
    """A value that is not finite is infinitely far from the truth."""
    exact = [chunk.to(actual.device, torch.float64) for chunk in truth.reshape(-1).split(CHUNK[actual.device.type])]
    size = max(math.hypot(*(torch.linalg.vector_norm(chunk).item() for chunk in exact)), sys.float_info.min)
    rms = size / math.sqrt(truth.numel())
    measures = []
    for mine, theirs in zip(actual.reshape(-1).split(CHUNK[actual.device.type]), exact, strict=True):
        error = (mine - theirs).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        relative = error / (theirs.abs() + rms)
        parts = (torch.linalg.vector_norm(error), relative.max(), error.max(), error.isinf().sum().double())
        measures.append(torch.stack(parts).tolist())
    norms, elements, largest, non_finite = zip(*measures, strict=True)
    return Distance(Loss(norm=math.hypot(*norms) / size, element=max(elements)), max(largest), int(sum(non_finite)))
