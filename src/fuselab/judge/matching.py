"""Works out which of a candidate's tensors is which of the reference's, from their names, owners and shapes."""

import functools
import itertools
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
    """What is known of a tensor, beside its name."""

    shape: tuple[int, ...]
    owner: str = ""  # the class of the torch.nn layer that holds it


@dataclass(frozen=True)
class Pair:
    """The candidate's tensor that stands for one of the reference's."""

    own: str
    transposed: bool = False
    guessed: bool = False  # it was paired only by the order of declaration


class _Score(NamedTuple):
    """How alike two tensors' names are."""

    shared_words: int
    same_path: bool  # one name ends with the other, or differs only by underscores for dots


@functools.cache
def _words(name: str, slot: Slot) -> set[str]:
    """Collects the words in a tensor's name and its owner's. Numbers are left out: `fc2` need not be `net.2`."""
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


def _best(scores: Mapping[str, _Score]) -> str | None:
    """Chooses the only option, or else the one that scores above all others and shares at least one word."""
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    if len(ranked) > 1 and (scores[ranked[0]] == scores[ranked[1]] or not scores[ranked[0]].shared_words):
        return None
    return ranked[0] if ranked else None


class _Matcher:
    """Pairs tensors step by step. `fits` always compares the shapes of one of the candidate's and the reference's."""

    def __init__(self, own: Mapping[str, Slot], reference: Mapping[str, Slot]) -> None:
        self.own, self.reference = dict(own), dict(reference)  # those not yet paired
        self.pairs: dict[str, Pair] = {}

    def pair(self, mine: str, theirs: str, *, transposed: bool = False, guessed: bool = False) -> None:
        flipped = _flipped(self.own.pop(mine), self.reference.pop(theirs))
        self.pairs[theirs] = Pair(mine, transposed=transposed or flipped, guessed=guessed)

    def score(self, mine: str, theirs: str) -> _Score:
        shared = _words(mine, self.own[mine]) & _words(theirs, self.reference[theirs])
        same_path = mine.endswith(f".{theirs}") or theirs.endswith(f".{mine}") or mine == theirs.replace(".", "_")
        return _Score(len(shared), same_path)

    def by_words(self, fits: Callable[[Slot, Slot], bool]) -> bool:
        """Pairs those that are each other's best, and returns whether there were any. A pair can settle a later tie."""
        by_own: dict[str, dict[str, _Score]] = {}
        by_reference: dict[str, dict[str, _Score]] = {}
        for mine, theirs in itertools.product(self.own, self.reference):
            if fits(self.own[mine], self.reference[theirs]):
                score = self.score(mine, theirs)
                by_own.setdefault(mine, {})[theirs] = score
                by_reference.setdefault(theirs, {})[mine] = score
        found = False
        for mine, options in by_own.items():
            best = _best(options)
            if best and _best(by_reference[best]) == mine:
                self.pair(mine, best)
                found = True
        return found

    def by_order(self, fits: Callable[[Slot, Slot], bool]) -> None:
        """Gives each of the reference's tensors the likeliest that is left, or among equals the first."""
        for theirs, slot in list(self.reference.items()):
            if options := [mine for mine in self.own if fits(self.own[mine], slot)]:
                self.pair(max(options, key=lambda mine: self.score(mine, theirs)), theirs, guessed=True)


def match(
    own: Mapping[str, Slot], reference: Mapping[str, Slot], stated: Sequence[tuple[str, str, bool]]
) -> dict[str, Pair]:
    """Pairs tensors, and returns the pairs by the reference's names.

    The user's `stated` pairs come first, and must fit. Then come equal names, shared words, and last the order.
    """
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
