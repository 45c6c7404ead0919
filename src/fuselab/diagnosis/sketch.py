"""Sums a tensor up in a few numbers, so that a model's steps can be compared without keeping their values."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.diagnosis.evidence import finite_or_zero
from fuselab.judge.storage import chunks

BINS = 127  # odd, so that each bin meets every lane
SAME_NORMS = 1e-6  # rounding errors cancel in a norm, so those of the same values agree this well


class Sketch(NamedTuple):
    """A random projection of a tensor. Two are about as far apart, relatively, as their tensors."""

    size: int
    non_finite: int
    projection: Tensor
    norms: tuple[float, float]  # L1 and L2, which do not depend on the order of the values

    def matches(self, other: "Sketch", tolerance: float) -> bool:
        """True if the two tensors are equal within that relative error."""
        if (self.size, self.non_finite) != (other.size, other.non_finite):
            return False
        return bool((self.projection - other.projection).norm() <= tolerance * other.norms[1])

    def rearranges(self, other: "Sketch") -> bool:
        """True if the two tensors hold the same values in another order."""
        same_norms = (math.isclose(a, b, rel_tol=SAME_NORMS) for a, b in zip(self.norms, other.norms, strict=True))
        return self.size == other.size and all(same_norms) and not self.matches(other, tolerance=0.1)


@functools.lru_cache(4)
def _signs(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return 2 * torch.randint(2, (count,), generator=generator, device=device, dtype=torch.int8) - 1


def sketch_of(x: Tensor) -> Sketch:
    """Sketches a tensor of real numbers, a chunk at a time."""
    projection = torch.zeros(BINS, dtype=torch.float64, device=x.device)
    absolute = squares = 0.0
    non_finite = 0
    for chunk in chunks(x):
        non_finite += int((~chunk.isfinite()).sum())
        values = finite_or_zero(chunk.double())
        absolute += values.abs().sum().item()
        squares += (values @ values).item()
        signed = values * _signs(len(values), x.device)
        projection += torch.nn.functional.pad(signed, (0, -len(values) % BINS)).view(-1, BINS).sum(0)
    return Sketch(x.numel(), non_finite, projection.cpu(), (absolute, math.sqrt(squares)))
