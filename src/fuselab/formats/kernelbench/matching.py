"""Works out which of a candidate's tensors is which of the reference's, from their names, owners and shapes."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

SYNONYMS = {
    "w": "weight", "weights": "weight", "kernel": "weight", "b": "bias", "biases": "bias", "variance": "var",
    "gamma": "norm weight", "beta": "norm bias", "mu": "mean", "scaling": "scale", "scales": "scale",
    **dict.fromkeys(("gemm", "fc", "matmul", "dense", "lin", "proj", "mm"), "linear"),
    **dict.fromkeys(("bn", "batchnorm"), "batch norm"),
    **dict.fromkeys(("gn", "groupnorm"), "group norm"),
    **dict.fromkeys(("ln", "layernorm"), "layer norm"),
}  # fmt: skip


class Slot(NamedTuple):
    shape: tuple[int, ...]
    owner: str = ""  # the class of the torch.nn layer that holds it


@dataclass(frozen=True)
class Pair:
    own: str
    transposed: bool = False
    guessed: bool = False  # it was paired only by the order of declaration


@functools.cache
def _words(name: str, slot: Slot) -> set[str]:
    """Numbers are left out: `fc2` need not be `net.2`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]", f"{name} {slot.owner}")
    return set(" ".join(SYNONYMS.get(word.lower(), word.lower()) for word in words).split())


def _squeezed(slot: Slot) -> tuple[int, ...]:
    return tuple(size for size in slot.shape if size != 1)


def _same(mine: Slot, theirs: Slot) -> bool:
    return _squeezed(mine) == _squeezed(theirs)


def _flipped(mine: Slot, theirs: Slot) -> bool:
    return len(_squeezed(mine)) == 2 and _squeezed(mine) == _squeezed(theirs)[::-1] and not _same(mine, theirs)


def _as_many(mine: Slot, theirs: Slot) -> bool:
    return math.prod(mine.shape) == math.prod(theirs.shape)


def _best(scores: Mapping[str, tuple[int, ...]]) -> str | None:
    """The only option, or else the one that scores above all others and shares at least one word."""
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    if len(ranked) > 1 and (scores[ranked[0]] == scores[ranked[1]] or not scores[ranked[0]][0]):
        return None
    return ranked[0] if ranked else None


class _Matcher:
    def __init__(self, own: Mapping[str, Slot], reference: Mapping[str, Slot]) -> None:
        self.own, self.reference = dict(own), dict(reference)  # those not yet paired
        self.pairs: dict[str, Pair] = {}

    def pair(self, mine: str, theirs: str, *, transposed: bool | None = None, guessed: bool = False) -> None:
        flipped = _flipped(self.own.pop(mine), self.reference.pop(theirs))
        self.pairs[theirs] = Pair(mine, transposed or flipped, guessed)

    def score(self, mine: str, theirs: str) -> tuple[int, int]:
        """Shared words, and then whether the numbers in two names that are otherwise alike agree."""
        shared = _words(mine, self.own[mine]) & _words(theirs, self.reference[theirs])
        same_path = mine.endswith(f".{theirs}") or theirs.endswith(f".{mine}") or mine == theirs.replace(".", "_")
        return len(shared), same_path

    def by_words(self, fits: Callable[[Slot, Slot], bool]) -> bool:
        """Pairs those that are each other's best. Each pair can settle a tie among the rest."""
        fitting = [(m, t) for m in self.own for t in self.reference if fits(self.own[m], self.reference[t])]
        by_own: dict[str, dict[str, tuple[int, ...]]] = {}
        by_reference: dict[str, dict[str, tuple[int, ...]]] = {}
        for mine, theirs in fitting:
            by_own.setdefault(mine, {})[theirs] = by_reference.setdefault(theirs, {})[mine] = self.score(mine, theirs)
        found = [(m, t) for m, options in by_own.items() if (t := _best(options)) and _best(by_reference[t]) == m]
        for mine, theirs in found:
            self.pair(mine, theirs)
        return bool(found)

    def by_order(self, fits: Callable[[Slot, Slot], bool]) -> None:
        for theirs, slot in list(self.reference.items()):
            if options := [mine for mine in self.own if fits(self.own[mine], slot)]:
                self.pair(max(options, key=lambda mine: self.score(mine, theirs)), theirs, guessed=True)


def match(
    own: Mapping[str, Slot], reference: Mapping[str, Slot], stated: Sequence[tuple[str, str, bool]]
) -> dict[str, Pair]:
    """By the reference's names. `stated` has the user's (own, reference, transposed), which must fit."""
    matcher = _Matcher(own, reference)
    for mine, theirs, transposed in stated:
        matcher.pair(mine, theirs, transposed=transposed)
    for name, slot in reference.items():
        if name in matcher.own and name in matcher.reference and (_same(own[name], slot) or _flipped(own[name], slot)):
            matcher.pair(name, name)
    for fits in (_same, _flipped):
        while matcher.by_words(fits):
            pass
        matcher.by_order(fits)
    matcher.by_order(_as_many)
    return matcher.pairs
