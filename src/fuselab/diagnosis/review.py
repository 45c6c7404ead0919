"""Asks whether mistakes that reproduce a result are the only ones that would.

A sum over equal terms comes out the same if a term is dropped, if an index is off by one, or if it is merely scaled.
The search names the first mistake that fits, so each one that it finds is compared with the others here.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from fuselab.diagnosis import Fit, Hypothesis, Mistakes
from fuselab.diagnosis.evidence import Gap, Target, finite_or_zero
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mutant import Original, mutant
from fuselab.diagnosis.sequence import OperatorOrder
from fuselab.diagnosis.standing import Standing
from fuselab.judge.values import is_continuous
from fuselab.pytorch.tensors import cast, leaves, mapped

# Mistakes of these kinds say which elements went astray. A result that is only scaled is no evidence of that.
POSITIONAL = ("indexing", "layout", "mask", "boundary", "reduction", "scan", "recurrence", "unwritten")
# Of these kinds, two mistakes at different steps are different mistakes, even if no input could tell them apart.
LOCAL = ("omission", "operation")
AS_WELL = 1.1  # a mistake that leaves up to this many times another's error fits as well
MOST_RIVALS = 100  # mistakes that are tried in place of each one found
JITTER = 0.25  # of an input's mean magnitude


def _without_structure(original: Original) -> Original:
    """The same model with noise on its inputs, so that none is symmetric, triangular or made of equal values."""
    inputs = mapped(lambda x: cast(x, None), original.given.inputs)
    for seed, x in enumerate(leaves(inputs)):
        if is_continuous(x) and 0 not in x.stride():  # an expanded tensor's elements cannot differ
            size = JITTER * finite_or_zero(x).abs().mean().item()
            noise = torch.empty_like(x).uniform_(generator=torch.Generator(x.device).manual_seed(seed))
            x.add_(noise, alpha=size)
    noisy = copy.copy(original)
    noisy.convolved = {}
    noisy.given = original.given.with_inputs(inputs)
    return noisy


@dataclass
class Review:
    """The review of what was found for one target."""

    standing: Standing  # whose chosen mistakes are those that were found for other targets
    target: Target
    hypotheses: Sequence[Hypothesis | Fit]
    nodes: Sequence[Node]
    until: float  # the work at which it gives up

    def _gaps(self, mistakes: Mistakes) -> dict[Target, Gap]:
        return {target: target.gap(results) for target, results in self.standing.run_on_all(mistakes)}

    def _fitted(self, given: Mistakes, fit: Fit) -> Hypothesis | None:
        """Fits a number to the target, given some other mistakes."""
        start = self.standing.run(self.target.trial, given)
        tried = self.standing.fit(self.target, given, start, fit) if start else None
        return tried.mistakes[-1] if tried else None

    def _fits_as_well(self, mistakes: Mistakes, usual: dict[Target, Gap]) -> bool:
        """True if these mistakes come as close as `usual` to every target. Most fail on the first, at little cost."""

        def is_as_close(target: Target, gap: Gap) -> bool:
            return gap.within(target.limit) or gap.norm <= AS_WELL * usual[target].norm

        if not is_as_close(self.target, self.standing.gap(self.target, mistakes)):
            return False
        return all(is_as_close(target, gap) for target, gap in self._gaps(mistakes).items())

    def _plainer(self, mistake: Hypothesis, rest: Mistakes, usual: dict[Target, Gap]) -> Hypothesis:
        """Finds a mistake that claims less and fits as well, or else returns the mistake itself."""
        for milder in mistake.milder:
            if self._fits_as_well((*rest, milder), usual):
                return milder
        if mistake.kind not in POSITIONAL or mistake.is_factor:
            return mistake
        for fit in self.hypotheses:
            if self.standing.meter.spent > self.until:
                break
            if isinstance(fit, Fit) and fit.is_factor:
                factor = self._fitted(rest, fit)
                if factor and self._fits_as_well((*rest, factor), usual):
                    return factor
        return mistake

    def plainest(self, found: Mistakes) -> Mistakes:
        """Replaces each mistake that claims more than the results show."""
        if not any(mistake.milder or mistake.kind in POSITIONAL for mistake in found):
            return found
        usual = self._gaps(found)
        for place in range(len(found)):
            before = found[:place]
            mistake = found[place]
            after = found[place + 1 :]
            found = (*before, self._plainer(mistake, before + after, usual), *after)
        return found

    @cached_property
    def _order(self) -> OperatorOrder:
        return OperatorOrder(self.nodes)

    @cached_property
    def _with_noise(self) -> Original:
        return _without_structure(self.standing.original_of(self.target.trial))

    def _is_different(self, mistake: Hypothesis, other: Hypothesis, rest: Mistakes) -> bool:
        """True if they are two mistakes, and not two descriptions of one."""
        is_local = mistake.kind in LOCAL and self.target.result.role != "gradient"  # one gradient passes many steps
        if is_local and mistake.kind == other.kind and self._order.of(mistake) - self._order.of(other):
            return True
        ours, theirs = (mutant(self._with_noise, [*self.standing.exact, *rest, one]) for one in (mistake, other))
        if ours is None or theirs is None:
            return False
        return not self.target.gap(theirs, ours[self.target.result]).within(self.target.limit)

    def _nearest(self, mistake: Hypothesis) -> list[Hypothesis]:
        """Lists the exact mistakes likeliest to have the same effect: those at the same step, or of the same kind."""
        step = self._order.first(mistake)

        def remoteness(other: Hypothesis) -> tuple[bool, float]:
            distance = abs(self._order.first(other) - step)
            return distance > 0 and other.kind != mistake.kind, distance

        exact = [one for one in self.hypotheses if isinstance(one, Hypothesis) and not one.approximate]
        return sorted(exact, key=remoteness)[:MOST_RIVALS]

    def rival(self, found: Mistakes) -> Hypothesis | None:
        """Finds a different mistake that could stand in for one of those found, and fit as well."""
        # A factor claims only what was measured, an overflow has a test of its own, and a rounding fits only in part.
        claims = [one for one in found if not one.approximate and one.kind not in ("constant", "overflow")]
        usual = self._gaps(found) if claims else {}
        for mistake in claims:
            rest = tuple(one for one in found if one is not mistake)
            for other in self._nearest(mistake):
                if self.standing.meter.spent > self.until:
                    return None
                if other in found or not self._fits_as_well((*rest, other), usual):
                    continue
                if self._is_different(mistake, other, rest):
                    return other
        return None
