"""Draws a tensor from one of the distributions of random inputs."""

import math

import torch
from torch import Tensor

from fuselab.formats.sol.distributions import Distribution

NARROW_REACH = 2.0  # an 8-bit float is drawn within this
INTEGER_REACH = 1024
UNIFORM: dict[Distribution, tuple[float, float]] = {
    "A": (-1.0, -0.001),
    "A_log": (-5.0, -1.0),
    "A_cumsum": (-0.1, 0.0),  # of each term
    "g": (-5.0, 0.0),
}
CONSTANTS: dict[Distribution, float] = {"norm weight": 1.0, "norm bias": 0.0}


def _plain(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype == torch.bool:
        return torch.randint(0, 2, shape, dtype=dtype, device=device)
    if not dtype.is_floating_point:
        reach = min(INTEGER_REACH, -torch.iinfo(dtype).min)
        return torch.randint(-reach, reach, shape, dtype=dtype, device=device)
    if dtype.itemsize == 1:
        return torch.randn(shape, dtype=torch.float32, device=device).clamp_(-NARROW_REACH, NARROW_REACH).to(dtype)
    return torch.randn(shape, dtype=dtype, device=device)


def draw(distribution: Distribution, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Draws a tensor with torch's own generator for that device."""
    if distribution in CONSTANTS:
        return torch.full(shape, CONSTANTS[distribution], dtype=dtype, device=device)
    if distribution in UNIFORM:
        values = torch.empty(shape, dtype=dtype, device=device).uniform_(*UNIFORM[distribution])
        return values.cumsum(-1) if distribution == "A_cumsum" else values
    match distribution:
        case "causal mask":
            return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device).triu_(1)
        case "binary mask":
            return torch.randint(0, 2, shape, device=device).to(dtype)
        case "cosine" | "sine":
            angles = _plain(shape, torch.float32, device).clamp_(-math.pi, math.pi)
            return (angles.cos() if distribution == "cosine" else angles.sin()).to(dtype)
        case "positive":
            return _plain(shape, dtype, device).abs_().add_(0.1)
        case "probabilities":
            return _plain(shape, torch.float32, device).softmax(-1).to(dtype)
        case "weight":
            return _plain(shape, dtype, device).div_(math.sqrt(shape[-1]))
    return _plain(shape, dtype, device)
