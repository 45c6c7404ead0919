"""Tells what kind of values an input holds, so that a changed input is still one that the model is meant for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.judge.storage import chunks

ROWS_SEEN = 64


def is_continuous(x: Tensor) -> bool:
    """True for real numbers with fractions. Labels and masks have none, even where their type is a floating one.

    Nor do 8-bit floats count, in which torch has no arithmetic.
    """
    if not x.is_floating_point() or x.itemsize == 1 or x.numel() < 2:
        return False
    return any(bool((chunk.frac().abs() > 0).any()) for chunk in chunks(x))


def spread_and_mean(x: Tensor) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean of the finite values."""
    spread, mean = torch.std_mean(x)
    return (spread, mean) if mean.isfinite() else torch.std_mean(x[x.isfinite()])


class Normalisation(NamedTuple):
    """A property of each row, along the last dimension, that a kernel may rely on."""

    total: Callable[[Tensor], Tensor]  # 1 for a row that has the property
    divide: Callable[[Tensor, Tensor], Tensor]  # takes a total out of a row

    def holds_for(self, x: Tensor) -> bool:
        rows = x[(0,) * (x.dim() - 2)][:ROWS_SEEN] if x.dim() > 1 else x
        tolerance = max(1e-4, torch.finfo(x.dtype).eps * (1 + math.log(x.shape[-1])))
        return bool(((self.total(rows.double()) - 1).abs() < tolerance).all())

    def restored(self, x: Tensor) -> Tensor:
        return self.divide(x.double(), self.total(x.double()).unsqueeze(-1)).to(x.dtype)


PROBABILITIES = Normalisation(lambda x: x.where(x >= 0, math.nan).sum(-1), torch.div)
LOG_PROBABILITIES = Normalisation(lambda x: x.exp().sum(-1), lambda x, total: x - total.log())
UNIT_VECTORS = Normalisation(lambda x: x.norm(dim=-1), torch.div)


def normalisation_of(x: Tensor) -> Normalisation | None:
    """Finds how the rows of a continuous input are normalised, if they are."""
    return next((kind for kind in (PROBABILITIES, LOG_PROBABILITIES, UNIT_VECTORS) if kind.holds_for(x)), None)


def is_free(x: Tensor) -> bool:
    """True for continuous values that could as well be others.

    Those of normalised rows could not. Nor could values that are all negative, which are the logarithms of decays.
    """
    return is_continuous(x) and not normalisation_of(x) and not (x < 0).all()
