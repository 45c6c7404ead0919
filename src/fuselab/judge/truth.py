"""What the judge keeps between its steps: each trial's truth, and a wrong result until its cause is found."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fuselab.judge.policy import Policy, Trial
from fuselab.judge.rig import Order
from fuselab.verdicts import Check, LimitOnNoise, Precision, RelativeError, Result, endings
from fuselab.verdicts.findings import Finding, TrialWithoutTruth

if TYPE_CHECKING:
    from torch import Tensor

ILL_CONDITIONED = 0.1  # a limit on the norm above this could pass a wrong kernel
HUGE = 2**28  # elements. A larger truth is kept in fp32, whose rounding is under a thirtieth of any limit


@dataclass(frozen=True, kw_only=True)
class KeptTensor:
    """A tensor that `storage.load` gives back, with what is known of it without that."""

    shape: tuple[int, ...]
    dtype: str
    norm: float  # of its finite values
    infinities: int
    nans: int

    @property
    def finite(self) -> bool:
        return not (self.infinities or self.nans)

    @property
    def is_zero(self) -> bool:
        return self.finite and self.norm <= sys.float_info.min

    @property
    def has_finite_value(self) -> bool:
        return self.finite or self.infinities + self.nans < math.prod(self.shape)

    def discard(self) -> None:
        """Frees whatever the garbage collector would not."""


@dataclass(frozen=True, kw_only=True)
class InMemory(KeptTensor):
    """A tensor that is kept in this process."""

    values: "Tensor"

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


@dataclass(frozen=True, kw_only=True)
class OnDisk(KeptTensor):
    """A tensor that is kept in a file, which any number of processes can map and so share."""

    file: Path

    def discard(self) -> None:
        self.file.unlink()


KeptResults = dict[Result, KeptTensor]


@dataclass(frozen=True, kw_only=True)
class Truth:
    """A trial's float64 results, and how far from them each accuracy class may be."""

    trial: Trial
    tensors: KeptResults
    folder: Path | None  # where they are kept; None is in memory
    dtypes: dict[Result, str]  # of the plain model's own results
    limits: dict[Precision, dict[Result, RelativeError]]  # on a probe, a result that cannot be judged has none
    changes_inputs: bool  # the plain model does, so a contender may
    random: bool  # False unless the policy refuses that; so is the next
    differs_from_first: bool  # by more than rounding, from the output on the first trial
    flops: int  # of the plain model's matrix products, convolutions and attention
    bytes: int  # of its inputs, outputs and gradients

    @property
    def outputs(self) -> KeptResults:
        return {result: kept for result, kept in self.tensors.items() if result.is_output}

    @property
    def order(self) -> Order:
        """All that a rig is told of it."""
        return Order(self.trial, {result: kept.shape for result, kept in self.tensors.items()}, self.changes_inputs)

    def usable_in(self, precision: Precision) -> bool:
        """True if its limits in that class are tight enough to tell right from wrong."""
        # A gradient may be nothing but rounding, as is that of a bias before a norm. Its limit is then one on noise.
        limits = (limit for result, limit in self.limits[precision].items() if result.role != "gradient")
        return all(limit.norm <= ILL_CONDITIONED or isinstance(limit, LimitOnNoise) for limit in limits)


@dataclass(frozen=True, kw_only=True)
class WrongResult:
    """A contender's first inaccurate results. The search for their cause can run in a process that it never touched."""

    truth: Truth
    results: KeptResults
    later: dict[Trial, KeptResults] = field(default_factory=dict)  # its inaccurate results on further trials
    checks: list[Check] = field(default_factory=list)  # on all the trials

    @property
    def first_failure(self) -> Check:
        """The first check that those results fail. Outputs come first."""
        return next(check for check in self.checks if check.trial == self.truth.trial.name and not check.passed)

    def discard(self) -> None:
        for results in (self.results, *self.later.values()):
            for kept in results.values():
                kept.discard()


class Judgement(NamedTuple):
    """What judging found, and the wrong result whose cause is worth a search, if there is one."""

    findings: list[Finding]
    wrong: WrongResult | None = None


class Truths(NamedTuple):
    """A subject's truths, the timed one first, and a note for each trial that has none."""

    found: Sequence[Truth]
    dropped: Sequence[TrialWithoutTruth]


def _vet(truths: Sequence[Truth], policy: Policy) -> None:
    """Halts if the reference is random or constant."""
    if truths[0].random:
        raise endings.Halt(endings.RandomReference(has_eval_mode=any(truth.trial.eval_mode for truth in truths)))
    comparable = [truth for truth in truths if not truth.trial.eval_mode and truth.trial.spread == 1]
    if policy.refuses_constant and len(truths) > 1 and not any(truth.differs_from_first for truth in comparable):
        raise endings.Halt(endings.ConstantReference())


def collect_truths(trials: Iterable[Trial], compute: Callable[[Trial, Truth | None], Truth], policy: Policy) -> Truths:
    """Gets each trial's truth from `compute`, which is also given the first truth, and may halt.

    A later trial that halts is dropped. This halts if the first does, or if the reference can judge nobody.
    """
    found: list[Truth] = []
    dropped = []
    for trial in trials:
        try:
            found.append(compute(trial, found[0] if found else None))
        except endings.Halt as halt:
            if not found:
                raise endings.Halt(endings.NoTruth(halt.ending, detail=halt.ending.detail)) from None
            dropped.append(TrialWithoutTruth(trial.name, halt.ending))
    _vet(found, policy)
    return Truths(found, dropped)
