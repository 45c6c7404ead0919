"""Decides whether a variant is right. docs/method.md gives the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fuselab.spec.terms import Precision
from fuselab.store.records import Loss

ILL_CONDITIONED = 0.1  # a limit on the norm above this could pass a wrong kernel


class Fault(NamedTuple):
    kind: str  # docs/causes.md lists them
    text: str


@dataclass(frozen=True)
class Trial:
    """One input, in one mode."""

    name: str
    signed: bool = False
    offset: float = 0.0
    scale: float = 1.0
    spread: float = 1.0  # x's columns are scaled over this range, and the weight's undo it
    training: bool = True  # unless the workload is only ever in eval mode
    draw: int = 0  # another gives other inputs for the same parameters


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk, which workers map and so share."""

    file: Path
    shape: tuple[int, ...]
    dtype: str
    norm: float  # of its finite values
    infinities: int
    nans: int

    @property
    def finite(self) -> bool:
        return not (self.infinities or self.nans)


@dataclass(frozen=True)
class Truth:
    """A trial's float64 results, and how far from them each accuracy class may be."""

    trial: Trial
    tensors: dict[str, StoredTensor]
    dtypes: dict[str, str]  # of the plain model's own results
    limits: dict[Precision, dict[str, Loss]]
    changes_inputs: bool = False  # the plain model does, so a variant may
    random: bool = False
    differs_from_first: bool = False  # by more than rounding, from the output on the first trial
    without_dropout: bool = False
    has_finite_output: bool = True  # at least one value
    flops: int = 0  # of the plain model's matrix products and convolutions
    bytes: int = 0  # of its inputs and outputs

    def usable_in(self, precision: Precision) -> bool:
        return all(limit.norm <= ILL_CONDITIONED for limit in self.limits[precision].values())


@dataclass(frozen=True)
class WrongResult:
    """A wrong result, kept for the diagnosis, which runs in a process that the variant has not touched."""

    truth: Truth
    results: dict[str, StoredTensor]
    symptom: str
    ambiguity: str = ""  # in the weight mapping. If no mistake reproduces the result, the row is `unjudged` for this
    renamed: dict[str, str] = field(default_factory=dict)  # the reference's name: the candidate's, where we paired them
    later: dict[str, dict[str, StoredTensor]] = field(default_factory=dict)  # further results, by their trial's name
    besides: bool = False  # the verdict already names another fault, which the diagnosis may only add to

    def discard(self) -> None:
        for results in (self.results, *self.later.values()):
            for stored in results.values():
                stored.file.unlink()
            for folder in {stored.file.parent for stored in results.values()}:
                folder.rmdir()


def why_unjudgeable(truths: Sequence[Truth]) -> str | None:
    """Why no candidate can be judged against this model, if that is so."""
    if truths[0].random:
        remedy = "; if it is so only in training, use mode=eval" if any(not t.trial.training for t in truths) else ""
        return f"The reference is random: two calls on the same input give different outputs{remedy}."
    comparable = (truth for truth in truths if truth.trial.training and truth.trial.spread == 1)
    if len(truths) > 1 and not any(truth.differs_from_first for truth in comparable):
        return "The reference's output ignores its input, or follows it by no more than its own rounding error."
    return None
