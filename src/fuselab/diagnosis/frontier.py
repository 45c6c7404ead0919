"""Chooses which set of mistakes to build on next, where a result has several faults."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.evidence import Target, finite_or_zero
from fuselab.diagnosis.pairs import CLOSER_SHARE, Tried, closest

MOST_AT_ONCE = 5  # mistakes that show in one tensor on one trial
PROGRESS_SHARE = 0.7  # of the remoteness, the most that a second or later mistake may leave
# A longer set goes first only if each further mistake divides the remoteness by its price. Among the hundreds of rare
# mistakes some always come closer by chance, so those must gain more.
COMMON_PRICE, RARE_PRICE = 1.5, 4
COMMON_KINDS = ("omission", "mode", "unwritten")
COMMON_STARTS = 2  # that are queued from each round, beside the best of any kind
FLOOR = 0.05  # a share below this says no more about which set is right
FEWEST_IN_A_CHANNEL = 8  # values of the sample; with fewer, all the channels count as one
FLAT = 1e-12  # of a channel's squares: if its spread has less, it is constant


class _Likeness:
    """Measures how well a result follows the target within each channel.

    A wrong bias, scale or running statistic shifts and scales whole channels. That dwarfs what a right index gains in
    norm, and changes nothing here.
    """

    def __init__(self, target: Target) -> None:
        shape = target.stored.shape
        places = target.sampled_places()
        has_channels = len(shape) > 1 and len(places) >= FEWEST_IN_A_CHANNEL * shape[1]
        self.count = shape[1] if has_channels else 1
        self.channels = places // math.prod(shape[2:]) % self.count
        self.wanted = self._directions(target.sample()[None])

    def _sums(self, samples: Tensor) -> Tensor:
        return samples.new_zeros(len(samples), self.count).index_add_(1, self.channels, samples)

    def _directions(self, samples: Tensor) -> Tensor:
        """Gives each channel of each sample a mean of 0 and a length of 1, or of 0 if it is constant."""
        samples = finite_or_zero(samples.float()).double()
        means = self._sums(samples) / self._sums(torch.ones_like(samples[:1]))
        centred = samples - means[:, self.channels]
        squares = self._sums(centred * centred)
        scales = torch.where(squares > FLAT * self._sums(samples * samples), squares.rsqrt(), 0)
        return centred * scales[:, self.channels]

    def unexplained(self, misses: Sequence[Tried]) -> list[float]:
        """Gives for each miss the share of the channels' variance that no shift and scale of its result explains."""
        directions = self._directions(torch.stack([miss.sample for miss in misses]))
        explained = self._sums(directions * self.wanted).square().sum(1)
        varying = self.wanted.square().sum().clamp(min=1)
        return (1 - explained / varying).clamp(min=0).tolist()


class Start(NamedTuple):
    """A miss, as something to build on."""

    miss: Tried
    unexplained: float  # as `_Likeness` measures it

    @property
    def remoteness(self) -> float:
        """Joins the measures, since a right mistake may show in any one of them."""
        gap = self.miss.gap
        return gap.norm * max(gap.differing, FLOOR) * max(math.sqrt(self.unexplained), FLOOR)


def _is_common(mistake: Hypothesis) -> bool:
    return mistake.kind in COMMON_KINDS or mistake.scrambles


def _by_rank(start: Start) -> float:
    prices = (COMMON_PRICE if _is_common(mistake) else RARE_PRICE for mistake in start.miss.mistakes)
    return start.remoteness * math.prod(prices)


class Frontier:
    """The sets of mistakes that come closer to a target than their parts do, and are yet to be built on."""

    def __init__(self, target: Target, usual: Tried) -> None:
        """`usual` is the result with no further mistake."""
        self._likeness = _Likeness(target)
        self._waiting: list[Start] = []
        self._seen: dict[str, Start] = {}  # by their errors
        (self.root,) = self.measured([usual])

    def measured(self, misses: Sequence[Tried]) -> list[Start]:
        """Makes a start of each miss."""
        return list(map(Start, misses, self._likeness.unexplained(misses))) if misses else []

    def add(self, start: Start) -> None:
        """Queues a start, unless one with the same result was queued before."""
        key = f"{start.miss.gap.norm:.9g}"
        if key not in self._seen and len(start.miss.mistakes) < MOST_AT_ONCE:
            self._seen[key] = start
            self._waiting.append(start)

    def add_best(self, misses: Sequence[Tried], parent: Start) -> None:
        """Queues the best misses by each measure, of some that have more mistakes than `parent`."""
        starts = self.measured(misses)
        most_remote = PROGRESS_SHARE * parent.remoteness
        for start in self.measured(closest(misses, parent.miss.gap)):
            if parent is self.root or start.remoteness < most_remote:
                self.add(start)
        ranked = sorted((start for start in starts if start.remoteness < most_remote), key=_by_rank)
        common = [start for start in ranked if _is_common(start.miss.mistakes[-1])]
        for start in (*ranked[:1], *common[:COMMON_STARTS]):
            self.add(start)
        self.add_likest(starts, parent)

    def add_likest(self, starts: Sequence[Start], parent: Start) -> None:
        """Queues the start that follows the target best, if it does so better than `parent`."""
        likest = min(starts, key=lambda start: (round(start.unexplained, 6), start.remoteness), default=parent)
        if parent.unexplained > FLOOR**2 and likest.unexplained < CLOSER_SHARE * parent.unexplained:
            self.add(likest)

    def take(self) -> Start | None:
        """Removes and returns the most promising start."""
        self._waiting.sort(key=_by_rank)
        return self._waiting.pop(0) if self._waiting else None

    def likest(self) -> list[Start]:
        """Lists the root and all the starts so far, those first that follow the target best."""
        return sorted(
            [self.root, *self._seen.values()], key=lambda start: (start.unexplained, len(start.miss.mistakes))
        )
