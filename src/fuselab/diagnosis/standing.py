"""Holds the mistakes that a search has chosen so far, and tests further ones against the contender's results."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from fuselab.diagnosis import Fit, Hypothesis, Mistakes
from fuselab.diagnosis.budget import PRICES, Meter
from fuselab.diagnosis.evidence import FAR, TINY_LENGTH, Gap, Target, finite_or_zero
from fuselab.diagnosis.mutant import Original, mutant
from fuselab.diagnosis.pairs import Tried
from fuselab.judge.passes import Results
from fuselab.judge.policy import LARGE_VALUES, SECOND, TIMED, Trial
from fuselab.judge.storage import load
from fuselab.judge.subject import Subject
from fuselab.judge.trials import set_up
from fuselab.judge.truth import ILL_CONDITIONED, KeptResults
from fuselab.verdicts import RelativeError

NEARLY_SHARE = 0.01  # of the error, the most that a mistake may leave beyond the limits
LARGEST_ROUNDING = 0.1  # no rounding explains a larger error
MANY = 64  # values; on fewer, a mistake could explain part of an error by chance
FEWEST = 3  # different values that must be reproduced, where a number was fitted or mistakes were combined
ALIKE = 30  # rounding error depends on the order of a sum, by up to this factor
WORSE_RATIO = 1.01  # an error that grows by more than this has become worse
SAFE_TO_SQUARE = 1e15  # fp32 holds the sum of many such squares
LARGE = 2**22  # elements of a setup, from which only one trial's is kept in memory

FITTING_STEPS = 12
FREE_STEPS = 3  # after these, each step of a fit must cut the error to FITTING_SHARE
FITTING_SHARE = 0.9
LEAST_COSINE = 0.3  # between what a fitted number changes and what is missing


class Standing:
    """How a search stands. Every mutant that it runs has the exact mistakes that are chosen, and any that are added."""

    def __init__(self, subject: Subject, targets: Sequence[Target], on_large: KeptResults) -> None:
        self.targets = list(targets)
        self.device = subject.device
        self.on_large = on_large  # the contender's outputs on the input of large values, if they were kept
        cached = functools.lru_cache(None if subject.elements < LARGE else 1)
        self.original_of = cached(lambda trial: Original(set_up(subject, trial)))
        self.meter = Meter(PRICES[subject.back_end])
        self.chosen: Mistakes = ()
        self.open = [target for target in targets if not target.check.passed]  # not yet reproduced
        self.allowed = dict.fromkeys(targets, 0.0)  # in norm, for the errors of the approximate mistakes so far

    @property
    def exact(self) -> Mistakes:
        """The chosen mistakes that are no roundings."""
        return tuple(mistake for mistake in self.chosen if not mistake.approximate)

    def run(
        self, trial: Trial, added: Mistakes = (), *, rounded: bool = False, largest: float = math.inf
    ) -> Results | None:
        """Runs a mutant on a trial, as `mutant` does."""
        original = self.original_of(trial)
        flops_before = original.convolved_flops
        results = mutant(original, [*self.exact, *added], rounded=rounded, largest=largest)
        self.meter.count_run(original.convolved_flops - flops_before)
        return results

    def run_on_all(self, added: Mistakes) -> Iterator[tuple[Target, Results | None]]:
        """Runs a mutant on one trial after another, and yields each target with its trial's results."""
        for trial in dict.fromkeys(target.trial for target in self.targets):
            results = self.run(trial, added)
            yield from ((target, results) for target in self.targets if target.trial == trial)

    def gap(self, target: Target, added: Mistakes) -> Gap:
        """Measures how far a mutant is from one target."""
        return target.gap(self.run(target.trial, added))

    def try_on(self, target: Target, added: Mistakes) -> Tried | None:
        """As `gap`, with a sample of the result. None if the mutant cannot run, or gives no such result."""
        results = self.run(target.trial, added)
        gap = target.gap(results)
        if results is None or gap is FAR:
            return None
        return Tried(added, gap, target.sample(results[target.result]))

    def fit(self, target: Target, given: Mistakes, start: Results, fit: Fit) -> Tried | None:
        """Fits a mistake's number by the secant method, and gives up as soon as the error stops falling fast.

        `start` are the results with the given mistakes alone.
        """
        wanted = target.sample()
        last_value = fit.right
        last_sample = target.sample(start[target.result])
        value = 0.99 * fit.right or 0.01  # a first step of a hundredth
        best, error = None, math.inf
        for step in range(FITTING_STEPS):
            tried = self.try_on(target, (*given, fit.at(value)))
            most_error = error * (math.inf if step < FREE_STEPS else FITTING_SHARE)
            if tried is None or tried.gap.norm >= most_error:
                break
            best, error = tried, tried.gap.norm
            slope = finite_or_zero((tried.sample - last_sample) / (value - last_value))
            missing = finite_or_zero(wanted - tried.sample)
            if not torch.cosine_similarity(slope, missing, dim=0, eps=TINY_LENGTH).abs() > LEAST_COSINE:
                break
            last_value, last_sample = value, tried.sample
            value += (slope @ missing / (slope @ slope)).item()
            if value == last_value:
                break
        return best

    def _in_same_mode(self, target: Target) -> list[Target]:
        """The same tensor on every trial of the same mode."""
        key = target.result, target.trial.eval_mode
        return [other for other in self.targets if (other.result, other.trial.eval_mode) == key]

    def _reproduces(self, target: Target, added: Mistakes, results: Results | None) -> bool:
        """True if the results of the mutant with these mistakes are the contender's, but for rounding."""
        gap = target.gap(results)
        if gap.within(target.limit) or gap.norm <= self.allowed[target]:
            return True
        if results is None or gap.element > NEARLY_SHARE:
            return False
        # The limits are the reference's, and a mistake can make it worse conditioned.
        noise = target.gap(self.run(target.trial, added, rounded=True), results[target.result])
        limit = RelativeError(norm=ALIKE * noise.norm, element=ALIKE * noise.element)
        return noise.element < math.inf and gap.within(limit)

    def left_open(self, target: Target, added: Mistakes, *, fitted: bool) -> list[Target] | None:
        """Returns the open targets that these mistakes leave unexplained.

        It returns None if they fail on `target` itself, if other trials speak against them, or if what they reproduce
        has too few different values to prove anything. `fitted` means that the last has a number that was fitted.
        """
        is_flexible = fitted or len(added) > 1
        is_tailored = is_flexible or added[0].after  # chosen by the target's own values
        left = []
        for other, results in self.run_on_all(added):
            if self._reproduces(other, added, results):
                continue
            is_twin = {other.trial, target.trial} == {TIMED, SECOND} and other.result == target.result
            if other is target or other not in self.open or (is_twin and is_tailored):
                return None
            left.append(other)
        values = torch.cat([other.sample() for other in self.open if other not in left])
        if len(values[values.isfinite()].unique()) >= FEWEST:
            return left
        if left or is_flexible:
            return None
        return left if values.isfinite().any() or added[0].kind == "overflow" else None

    def count_worsened(self, targets: Sequence[Target], before: Mistakes, after: Mistakes) -> int:
        """Counts the targets that are further from the mutant with `after` than from the one with `before`."""
        return sum(self.gap(target, after).norm > WORSE_RATIO * self.gap(target, before).norm for target in targets)

    def nearly_reproduces(self, target: Target, added: Mistakes) -> bool:
        """True if these mistakes leave next to nothing of the error in this tensor, on every trial of this mode."""
        for other in self._in_same_mode(target):
            gap = self.gap(other, added)
            error = min(1.0, self.gap(other, ()).norm)
            if gap.norm > max(NEARLY_SHARE * error, other.limit.norm):
                return False
        return target.size >= MANY

    def overflows_alike(self, target: Target, added: Mistakes) -> bool | None:
        """True if the mutant loses the same values on the input of large values. None if that shows no pattern."""
        results = self.run(LARGE_VALUES, added) if target.result in self.on_large else None
        if results is None:
            return None
        finite = target.sample(load(self.on_large[target.result])).isfinite()
        finite_in_mutant = target.sample(results[target.result]).float().isfinite()
        if (finite != finite_in_mutant).double().mean() > NEARLY_SHARE:
            return False
        return True if finite.any() and not finite.all() else None

    def rules_out(self, target: Target, before: Gap, mistake: Hypothesis) -> bool:
        """True if a mistake is not worth trying, since a match would prove nothing. `before` is the gap without it."""
        if mistake.approximate:
            return target.size < MANY or before.norm > LARGEST_ROUNDING or before.within(target.limit)
        only_nan = mistake.kind == "overflow" and not target.sample().isfinite().any()
        return only_nan and self.overflows_alike(target, (mistake,)) is False

    def _error_sizes(self, target: Target, given: Mistakes, mistake: Hypothesis) -> tuple[float, float]:
        """Measures the error that the given mistakes leave, and the one that this mistake would add."""
        usual = self.run(target.trial, given)
        if usual is None:
            return 1.0, 0.0
        own = target.gap(self.run(target.trial, (*given, mistake)), usual[target.result])
        return min(1.0, target.gap(usual).norm), min(1.0, own.norm)

    def errs_as_much(self, target: Target, given: Mistakes, mistake: Hypothesis) -> bool:
        """True if the mistake makes an output fail on the same trials as the contender's, and by about as much."""
        seen, own = self._error_sizes(target, given, mistake)
        if not (target.result.is_output and own / ALIKE <= seen <= own * ALIKE):
            return False
        for other in self._in_same_mode(target):
            seen, own = self._error_sizes(other, given, mistake)
            floor = max(other.limit.norm, self.allowed[other])
            if own > max(floor, ALIKE * seen) or (other.trial.offset and seen > max(floor, ALIKE * own)):
                return False
        return True

    def _is_out_of_range(self, target: Target, results: Results | None) -> bool:
        """True if the chosen mistakes come near overflow on a wide input, where a mismatch then proves no other fault.

        That input's large columns are meant to be multiplied by small weights. A wrong index pairs large with large.
        """
        if target.trial.spread == 1 or results is None or target.result not in results:
            return False
        narrow = self.run(target.trial, rounded=True, largest=SAFE_TO_SQUARE)
        return target.gap(narrow, results[target.result]).norm > ILL_CONDITIONED

    def allow_for(self, approximation: Hypothesis, target: Target) -> None:
        """Chooses a mistake that no mutant can make. It stands for any slight error in that tensor."""
        slight = [one for one in self.open if one.result == target.result and one.check.error.norm <= LARGEST_ROUNDING]
        self.close(approximation, [target, *slight])

    def close(self, mistake: Hypothesis, explained: Sequence[Target]) -> None:
        """Chooses a mistake that was recognised in those targets, and that no one mutant reproduces."""
        self.chosen += (mistake,)
        self.open = [one for one in self.open if one not in explained]

    def choose(self, found: Mistakes) -> None:
        """Adds mistakes to the chosen ones, and closes the targets that are then reproduced."""
        self.chosen += found
        roundings = tuple(mistake for mistake in found if mistake.approximate)
        if any(mistake.kind == "precision" for mistake in roundings):  # a short type's range may fail on these too
            self.targets = [target for target in self.targets if target.trial.spread == 1 and not target.trial.offset]
        left = []
        for target, results in self.run_on_all(()):
            if roundings and results:
                own = target.gap(self.run(target.trial, roundings), results[target.result]).norm
                self.allowed[target] = max(self.allowed[target], ALIKE * own)
            if target not in self.open:
                continue
            if not (self._reproduces(target, (), results) or self._is_out_of_range(target, results)):
                left.append(target)
        self.open = left
