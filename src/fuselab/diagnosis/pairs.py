"""Chooses which mistakes to try together, where none reproduces a result alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis, Mistakes
from fuselab.diagnosis.evidence import Gap, finite_or_zero

# For each way to predict a pair's result: the mistakes that are tried first, and the partners of each.
FIRSTS, PARTNERS = 16, 12
MOST_RANKED = 2048  # mistakes; the predictions take memory of the square of this
CLOSEST_BY = {"norm": 2, "angle": 1, "differing": 1}  # how many misses are followed up for each measure of a Gap
CLOSER_SHARE = 0.95  # of a measure, the most that may be left by a miss that counts as closer
MOST_SCRAMBLING = 6  # sets of mistakes that are tried with no sign of being right
RIDGE = 1e-6  # keeps two parallel effects from fitting by cancellation
LARGEST_EFFECT = 1e30  # so that products of four stay finite


class Tried(NamedTuple):
    """Mistakes that were tried on a target. Where they change its result and do not reproduce it, this is a miss."""

    mistakes: Mistakes
    gap: Gap
    sample: Tensor  # of the result


def _distinct(misses: Sequence[Tried], digits: int) -> dict[float, Tried]:
    """Keeps the first of the misses whose errors agree to that many digits. The key is that error."""
    return {float(f"{miss.gap.norm:.{digits}g}"): miss for miss in reversed(misses)}


def closest(misses: Sequence[Tried], before: Gap) -> list[Tried]:
    """Chooses the misses that are likeliest to have one of several mistakes right.

    That may show as a smaller error, as a result that is right but for a factor, or as more elements that are right.
    """
    found: dict[float, Tried] = {}
    for measure, count in CLOSEST_BY.items():
        closer = [miss for miss in misses if getattr(miss.gap, measure) < CLOSER_SHARE * getattr(before, measure)]
        ranked = sorted(_distinct(closer, digits=6).items(), key=lambda item: getattr(item[1].gap, measure))
        for error, miss in ranked[:count]:
            found.setdefault(error, miss)
    return list(found.values())


def _residuals(effects: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """Predicts what each two effects leave of the error, squared: if they add up, and if each may also be scaled."""
    gram = effects @ effects.T
    along = effects @ error
    sizes = gram.diagonal()
    alone = sizes - 2 * along
    added = error @ error + alone[:, None] + alone + 2 * gram
    # Least squares in two unknowns.
    sizes = sizes * (1 + RIDGE)
    squares = sizes * along[:, None] ** 2
    fitted = (squares + squares.T - 2 * gram * along[:, None] * along) / (sizes[:, None] * sizes - gram**2)
    return added, error @ error - fitted


def _predictions(samples: Tensor, usual: Tensor, wanted: Tensor) -> list[Tensor]:
    """Returns a matrix for each way to predict, with the error that each pair of misses would leave."""
    predictions = []
    for scale in (lambda x: x, lambda x: x.abs().log()):  # the effects of two factors add up as logarithms
        effects, error = (
            finite_or_zero(scale(x) - scale(usual)).clamp(-LARGEST_EFFECT, LARGEST_EFFECT) for x in (samples, wanted)
        )
        predictions += [left.nan_to_num(torch.inf).fill_diagonal_(torch.inf) for left in _residuals(effects, error)]
    return predictions


def likely_pairs(misses: Sequence[Tried], usual: Tensor, wanted: Tensor) -> list[tuple[Tried, list[Hypothesis]]]:
    """Lists misses with the partners that are predicted to complete them, from the effect that each has alone.

    `usual` is a sample of the result without any of them, and `wanted` of the contender's.
    """
    misses = sorted(_distinct(misses, digits=9).values(), key=lambda miss: miss.gap.angle)[:MOST_RANKED]
    if len(misses) < 2:
        return []
    predictions = _predictions(torch.stack([miss.sample for miss in misses]), usual, wanted)
    rankings = [left.amin(1).argsort()[:FIRSTS].tolist() for left in predictions]
    partners: dict[int, dict[int, None]] = {}  # ordered sets, by the index of the first miss
    for firsts in zip(*rankings, strict=True):  # each prediction's best, then each one's second best, and so on
        for left, first in zip(predictions, firsts, strict=True):
            best_partners = left[first].argsort()[:PARTNERS].tolist()
            partners.setdefault(first, {}).update(dict.fromkeys(best_partners))
    return [(misses[first], [misses[other].mistakes[-1] for other in others]) for first, others in partners.items()]


def scrambling_sets(hypotheses: Sequence[Hypothesis]) -> list[Mistakes]:
    """Lists the mistakes that scramble a tensor, each alone and then all of that tensor's together."""
    by_tensors: dict[tuple[str, ...], list[Hypothesis]] = {}
    for one in hypotheses:
        if one.scrambles:
            by_tensors.setdefault(one.alters, []).append(one)
    sets: list[Mistakes] = []
    for alike in by_tensors.values():
        sets += [(one,) for one in alike]
        if len(alike) > 1:
            sets.append(tuple(alike))
    return sets[:MOST_SCRAMBLING]
