"""Chooses which mistakes to try together, where none reproduces a result alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.evidence import Gap

FIRSTS, PARTNERS = 16, 12  # for each way to predict a pair's result
MOST_RANKED = 2048  # mistakes; the predictions take memory of the square of this


class Trying(NamedTuple):
    mistakes: tuple[Hypothesis, ...]
    gap: Gap
    sample: Tensor  # of the result


def closest(misses: Sequence[Trying], before: Gap) -> list[Trying]:
    """One of two mistakes may show as a smaller error, a result that is right but for a factor, or right elements."""
    found: dict[float, Trying] = {}
    for measure, count in (("norm", 2), ("angle", 1), ("differing", 1)):
        better = (miss for miss in misses if getattr(miss.gap, measure) < 0.95 * getattr(before, measure))
        distinct = {float(f"{miss.gap.norm:.6g}"): miss for miss in reversed(list(better))}
        for key in sorted(distinct, key=lambda key: getattr(distinct[key].gap, measure))[:count]:
            found.setdefault(key, distinct[key])
    return list(found.values())


def _residuals(effects: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """What each two effects leave of the error, squared: if they add up, and if each may also be scaled."""
    gram, along = effects @ effects.T, effects @ error
    sizes = gram.diagonal()
    alone = sizes - 2 * along
    added = error @ error + alone[:, None] + alone + 2 * gram
    # Least squares in two unknowns. The ridge keeps two parallel effects from fitting by cancellation.
    sizes = sizes * (1 + 1e-6)
    squares = sizes * along[:, None] ** 2
    fitted = (squares + squares.T - 2 * gram * along[:, None] * along) / (sizes[:, None] * sizes - gram**2)
    return added, error @ error - fitted


def likely_pairs(misses: Sequence[Trying], usual: Tensor, wanted: Tensor) -> list[tuple[Trying, list[Hypothesis]]]:
    """Mistakes with the partners that are predicted to complete them, from the effect that each has alone."""
    distinct = {float(f"{miss.gap.norm:.9g}"): miss for miss in reversed(misses)}
    misses = sorted(distinct.values(), key=lambda miss: miss.gap.angle)[:MOST_RANKED]
    if len(misses) < 2:
        return []
    samples, rankings = torch.stack([miss.sample for miss in misses]), []
    for scale in (lambda x: x, lambda x: x.abs().log()):  # the effects of two factors add up as logarithms
        effects, error = ((scale(x) - scale(usual)).nan_to_num(0, 0, 0).clamp(-1e30, 1e30) for x in (samples, wanted))
        rankings += [left.nan_to_num(torch.inf).fill_diagonal_(torch.inf) for left in _residuals(effects, error)]
    partners: dict[int, dict[int, None]] = {}
    for firsts in zip(*(left.amin(1).argsort()[:FIRSTS].tolist() for left in rankings), strict=True):
        for left, first in zip(rankings, firsts, strict=True):
            partners.setdefault(first, {}).update(dict.fromkeys(left[first].argsort()[:PARTNERS].tolist()))
    return [(misses[first], [misses[other].mistakes[-1] for other in others]) for first, others in partners.items()]
