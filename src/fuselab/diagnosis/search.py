"""Looks for the set of mistakes that reproduces a variant's results on every trial."""

import functools
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fuselab.diagnosis import Fit, Hypothesis, Mistakes, mistakes
from fuselab.diagnosis.evidence import FAR, Gap, Target
from fuselab.diagnosis.mutant import Reference, mutant
from fuselab.diagnosis.outline import Node, outline
from fuselab.diagnosis.pairs import Trying, closest, likely_pairs
from fuselab.diagnosis.review import Review
from fuselab.diagnosis.sequence import Steps
from fuselab.judge.policy import LARGE_VALUES, SECOND, TIMED, Trial
from fuselab.judge.storage import load
from fuselab.judge.subject import Results, Subject
from fuselab.judge.trials import set_up
from fuselab.judge.truth import ILL_CONDITIONED, KeptResults
from fuselab.verdicts import RelativeError

BUDGET_S = 20
REVIEW_S = 2  # for each find, to look for other mistakes that fit as well
EXACT_SHARE = 0.3  # of the error, the most that may be left, even within the limits: a slight error fits many mistakes
NEARLY_SHARE = 0.01  # of the error, the most that may be left beyond the limits
ROUNDING_SHARE, LARGEST_ROUNDING = 0.8, 0.1
MANY = 64  # values; on fewer, a mistake could explain part of an error by chance
FEWEST = 3  # different values that must be reproduced, where a number was fitted or mistakes were combined
ALIKE = 30  # rounding error depends on the order of a sum, by up to this factor
MOST_AT_ONCE = 3  # mistakes that show in one tensor on one trial
FITTING_STEPS = 12
SAFE_TO_SQUARE = 1e15  # fp32 holds the sum of many such squares
LARGE = 2**22  # elements of a setup, from which only one trial's is kept in memory


class Explanation(NamedTuple):
    mistakes: Mistakes
    unexplained: Sequence[Target] = ()
    probable: bool = False  # the evidence is of a kind that another mistake could give too
    tried: int = 0
    rivals: Mistakes = ()  # each could stand in for one of the mistakes


class Search:
    """`chosen` grows by the mistakes that reproduce the first target which is not yet reproduced."""

    def __init__(
        self, subject: Subject, targets: Sequence[Target], more: Sequence[Hypothesis], on_large: KeptResults
    ) -> None:
        self.targets, self.more, self.on_large = list(targets), more, on_large
        cached = functools.lru_cache(None if subject.elements < LARGE else 1)
        self.reference_of = cached(lambda trial: Reference(set_up(subject, trial)))
        self.chosen: Mistakes = ()
        self.open = [target for target in targets if not target.check.passed]
        self.allowed = dict.fromkeys(targets, 0.0)  # in norm, for the errors of the approximate mistakes so far
        self.derived: dict[bool, list[Hypothesis | Fit]] = {}
        self.outlines: dict[bool, list[Node]] = {}  # by mode, like `derived`
        self.rivals: Mistakes = ()
        self.tried, self.probable, self.until = 0, False, math.inf  # the clock starts once there is an outline

    def _run(
        self, trial: Trial, added: Mistakes = (), *, rounded: bool = False, largest: float = math.inf
    ) -> Results | None:
        exact = [mistake for mistake in self.chosen if not mistake.approximate]
        return mutant(self.reference_of(trial), [*exact, *added], rounded=rounded, largest=largest)

    def _gap(self, target: Target, added: Mistakes) -> Gap:
        return target.gap(self._run(target.trial, added))

    def _try(self, target: Target, added: Mistakes) -> Trying | None:
        results = self._run(target.trial, added)
        if results is None or (gap := target.gap(results)) is FAR:
            return None
        return Trying(added, gap, target.sample(results[target.result]))

    def _hypotheses(self, target: Target) -> list[Hypothesis | Fit]:
        if target.trial.eval_mode not in self.derived:
            setup, values = self.reference_of(target.trial).restored(), target.sample().nan_to_num(0, 0, 0)
            fills = [values.min().item(), values.max().item()]
            nodes = self.outlines[target.trial.eval_mode] = outline(setup)
            self.derived[target.trial.eval_mode] = [*self.more, *mistakes.derive(setup.model, nodes, fills)]
            self.until = min(self.until, time.monotonic() + BUDGET_S)
        return self.derived[target.trial.eval_mode]

    def _alike(self, target: Target) -> list[Target]:
        """The same tensor on every trial of the same mode."""
        key = target.result, target.trial.eval_mode
        return [other for other in self.targets if (other.result, other.trial.eval_mode) == key]

    def _reproduces(self, target: Target, added: Mistakes, results: Results | None) -> bool:
        gap = target.gap(results)
        if gap.within(target.limit) or gap.norm <= self.allowed[target]:
            return True
        if results is None or gap.element > NEARLY_SHARE:
            return False
        # The limits are the reference's, and a mistake can make it worse conditioned.
        noise = target.gap(self._run(target.trial, added, rounded=True), results[target.result])
        return noise.element < math.inf and gap.within(
            RelativeError(norm=ALIKE * noise.norm, element=ALIKE * noise.element)
        )

    def _by_trial(self, added: Mistakes) -> Iterator[tuple[Target, Results | None]]:
        for trial in dict.fromkeys(target.trial for target in self.targets):
            results = self._run(trial, added)
            yield from ((target, results) for target in self.targets if target.trial == trial)

    def _left_open(self, target: Target, added: Mistakes, fitted: bool) -> list[Target] | None:
        """What the mistakes, which reproduce the target, do not. None if the other trials speak against them."""
        left, tailored = [], fitted or len(added) > 1 or added[0].after  # chosen by the target's own values
        for other, results in self._by_trial(added):
            if not self._reproduces(other, added, results):
                twin = {other.trial, target.trial} == {TIMED, SECOND} and other.result == target.result
                if other is target or other not in self.open or (twin and tailored):
                    return None
                left.append(other)
        values = torch.cat([other.sample() for other in self.open if other not in left])
        if len(values[values.isfinite()].unique()) >= FEWEST:
            return left
        if left or fitted or len(added) > 1:
            return None
        return left if values.isfinite().any() or added[0].kind == "overflow" else None

    def _overflows_alike(self, target: Target, added: Mistakes) -> bool | None:
        """Whether the same values are lost on the input of large values. None if that shows no pattern."""
        if target.result not in self.on_large or (results := self._run(LARGE_VALUES, added)) is None:
            return None
        finite = target.sample(load(self.on_large[target.result])).isfinite()
        if (finite != target.sample(results[target.result]).float().isfinite()).double().mean() > NEARLY_SHARE:
            return False
        return True if finite.any() and not finite.all() else None

    def _disturbed(self, left: Sequence[Target], given: Mistakes, added: Mistakes) -> int:
        """How many of the targets that stay open it takes further from the variant's values."""
        return sum(self._gap(other, added).norm > 1.01 * self._gap(other, given).norm for other in left)

    def _fitted(self, target: Target, given: Mistakes, start: Results, fit: Fit) -> Trying | None:
        """By the secant method on the squared error. It gives up as soon as the error stops falling fast."""
        wanted, last, there = target.sample(), fit.right, target.sample(start[target.result])
        value, error, best = 0.99 * last or 0.01, math.inf, None
        for step in range(FITTING_STEPS):
            trying = self._try(target, (*given, fit.at(value)))
            if trying is None or trying.gap.norm >= error * (0.9 if step > 2 else math.inf):
                break
            here, error, best = trying.sample, trying.gap.norm, trying
            slope, missing = ((here - there) / (value - last)).nan_to_num(0, 0, 0), (wanted - here).nan_to_num(0, 0, 0)
            if not torch.cosine_similarity(slope, missing, 0, 1e-150).abs() > 0.3:
                break
            last, there, value = value, here, value + (slope @ missing / (slope @ slope)).item()
            if value == last:
                break
        return best

    def _sizes(self, target: Target, given: Mistakes, mistake: Hypothesis) -> tuple[float, float]:
        """Of the error that `given` leave, and of the one that the mistake would add."""
        if (usual := self._run(target.trial, given)) is None:
            return 1.0, 0.0
        own = target.gap(self._run(target.trial, (*given, mistake)), usual[target.result])
        return min(1.0, target.gap(usual).norm), min(1.0, own.norm)

    def _cancels_alike(self, target: Target, given: Mistakes, start: Results, mistake: Hypothesis) -> bool:
        """It must fail on the same trials, by about as much, and in the same pattern."""
        seen, own = self._sizes(target, given, mistake)
        if not (target.result.is_output and own / ALIKE <= seen <= own * ALIKE):
            return False
        for other in self._alike(target):
            seen, own = self._sizes(other, given, mistake)
            floor = max(other.limit.norm, self.allowed[other])
            if own > max(floor, ALIKE * seen) or (other.trial.offset and seen > max(floor, ALIKE * own)):
                return False
        if (results := self._run(target.trial, (*given, mistake))) is None:
            return False
        alike = target.cancels_like(results[target.result], start[target.result], mistake.rows)
        self.probable |= alike is None
        return alike is not False

    def _is_ruled_out(self, target: Target, before: Gap, mistake: Hypothesis) -> bool:
        if mistake.approximate:
            return target.size < MANY or before.norm > LARGEST_ROUNDING or before.within(target.limit)
        only_nan = mistake.kind == "overflow" and not target.sample().isfinite().any()
        return only_nan and self._overflows_alike(target, (mistake,)) is False

    def _one_more(
        self, target: Target, given: Mistakes, hypotheses: Sequence[Hypothesis | Fit]
    ) -> tuple[Mistakes | None, list[Trying]]:
        """`given` and a mistake, if they reproduce the target; otherwise those that change the result."""
        if (start := self._run(target.trial, given)) is None:
            return None, []
        before, misses = target.gap(start), []
        fitting: list[tuple[tuple[int, int], Mistakes]] = []
        roundings: list[Trying] = []
        cancelling = []
        for hypothesis in hypotheses:
            if time.monotonic() > self.until:
                break
            if hypothesis in (*self.chosen, *given):
                continue
            if isinstance(hypothesis, Fit):
                # Once a mistake explains some trials, a plain factor is still worth fitting: it may explain them all.
                is_worth_it = not fitting or hypothesis.is_factor
                trying = self._fitted(target, given, start, hypothesis) if is_worth_it else None
            elif hypothesis.kind == "cancellation":
                cancelling.append(hypothesis)
                continue
            elif self._is_ruled_out(target, before, hypothesis):
                continue
            else:
                trying = self._try(target, (*given, hypothesis))
            self.tried += 1
            if trying is None:
                continue
            gap, fitted = trying.gap, isinstance(hypothesis, Fit)
            if trying.mistakes[-1].approximate:
                if gap.norm <= NEARLY_SHARE * before.norm:
                    return trying.mistakes, []
                # Cutting bits off makes positive products smaller, so it must also explain what a factor cannot.
                if gap.norm <= ROUNDING_SHARE * before.norm and gap.angle <= ROUNDING_SHARE * before.angle:
                    roundings.append(trying)
                continue
            closer = gap.norm <= EXACT_SHARE * before.norm or gap.element <= EXACT_SHARE * before.element < math.inf
            near = gap.element <= NEARLY_SHARE or gap.norm <= self.allowed[target]
            if closer and near and (left := self._left_open(target, trying.mistakes, fitted)) is not None:
                if not left:
                    return trying.mistakes, []
                fitting.append(((len(left), self._disturbed(left, given, trying.mistakes)), trying.mistakes))
            elif not fitted and not math.isclose(gap.norm, before.norm, rel_tol=1e-12):
                misses.append(trying)
        if fitting:
            return min(fitting, key=lambda one: one[0])[1], []
        if roundings:
            return min(roundings, key=lambda one: round(one.gap.norm / before.norm, 2)).mistakes, []
        for mistake in cancelling:
            if time.monotonic() <= self.until and self._cancels_alike(target, given, start, mistake):
                return (*given, mistake), []
        return None, misses

    def _nearly(self, target: Target, trying: Trying) -> bool:
        """Whether it leaves next to nothing of the error in this tensor, on every trial of this mode."""
        for other in self._alike(target):
            gap, error = self._gap(other, trying.mistakes), min(1.0, self._gap(other, ()).norm)
            if gap.norm > max(NEARLY_SHARE * error, other.limit.norm):
                return False
        return target.size >= MANY

    def _combined(self, target: Target, misses: Sequence[Trying], nearest: Sequence[Trying]) -> Mistakes | None:
        """First the pairs that are predicted to fit. Then the nearest misses, with every mistake that has an effect."""
        usual, hypotheses = self._try(target, ()), self._hypotheses(target)
        pairs = likely_pairs(misses, usual.sample, target.sample()) if usual else []
        # A step such as a clamp may have no effect until another mistake gives it one.
        omissions = [one for one in hypotheses if isinstance(one, Hypothesis) and one.kind == "omission"]
        if target.size < MANY:  # so few values predict nothing
            pairs += [(miss, omissions) for miss in misses if miss.mistakes[0].kind == "omission"]
        for first, partners in pairs:
            if found := self._one_more(target, first.mistakes, partners)[0]:
                return found
        kept = {*omissions, *(miss.mistakes[0] for miss in misses)}
        useful = [one for one in hypotheses if isinstance(one, Fit) or one.approximate or one in kept]
        waiting = deque({miss.mistakes: miss for miss in (*nearest, *(first for first, _ in pairs[:2]))}.values())
        while waiting and time.monotonic() <= self.until:  # breadth first, so that the fewest mistakes are named
            found, further = self._one_more(target, (miss := waiting.popleft()).mistakes, useful)
            if found:
                return found
            if len(miss.mistakes) + 1 < MOST_AT_ONCE:
                waiting += [one for one in closest(further, miss.gap)[:1] if one.gap.norm <= miss.gap.norm / 2]
        return None

    def _explain(self, target: Target) -> Mistakes | None:
        found, misses = self._one_more(target, (), self._hypotheses(target))
        nearest = closest(misses, self._gap(target, ()))
        if found := found or self._combined(target, misses, nearest):
            return self._needed(target, found)
        return nearest[0].mistakes if nearest and self._nearly(target, nearest[0]) else None

    def _needed(self, target: Target, found: Mistakes) -> Mistakes:
        for mistake in found[:-1]:
            rest = tuple(other for other in found if other is not mistake)
            if self._gap(target, rest).norm <= 1.1 * self._gap(target, found).norm:
                found = rest
        return found

    def _reviewed(self, target: Target, found: Mistakes) -> Mistakes:
        """Cuts the mistakes down to what the results show, and notes any other mistake that would fit as well."""

        def fit(given: Mistakes, hypothesis: Fit) -> Hypothesis | None:
            start = self._run(target.trial, given)
            trying = self._fitted(target, given, start, hypothesis) if start else None
            return trying.mistakes[-1] if trying else None

        review = Review(
            target=target,
            targets=self.targets,
            hypotheses=self._hypotheses(target),
            nodes=self.outlines[target.trial.eval_mode],
            earlier=tuple(mistake for mistake in self.chosen if not mistake.approximate),
            reference_of=self.reference_of,
            fit=fit,
            until=time.monotonic() + REVIEW_S,
        )
        found = review.plainest(found)
        if rival := review.rival(found):
            self.rivals += (rival,)
            self.probable = True
        return found

    def _is_out_of_range(self, target: Target, results: Results | None) -> bool:
        """Whether the chosen mistakes come near overflow on a wide input, where a mismatch then proves no other fault.

        That input's large columns are meant to be multiplied by small weights. A wrong index pairs large with large.
        """
        if target.trial.spread == 1 or results is None or target.result not in results:
            return False
        narrow = self._run(target.trial, rounded=True, largest=SAFE_TO_SQUARE)
        return target.gap(narrow, results[target.result]).norm > ILL_CONDITIONED

    def _choose(self, found: Mistakes) -> None:
        self.chosen += found
        rough = tuple(mistake for mistake in found if mistake.approximate)
        if any(mistake.kind == "precision" for mistake in rough):  # a short type's range may fail on these too
            self.targets = [target for target in self.targets if target.trial.spread == 1 and not target.trial.offset]
        left = []
        for target, results in self._by_trial(()):
            if rough and results:
                own = target.gap(self._run(target.trial, rough), results[target.result]).norm
                self.allowed[target] = max(self.allowed[target], ALIKE * own)
            if target in self.open and not (
                self._reproduces(target, (), results) or self._is_out_of_range(target, results)
            ):
                left.append(target)
        self.open = left

    def run(self) -> Explanation:
        failed: set[tuple[bool, bool]] = set()

        def sort_of(target: Target) -> tuple[bool, bool]:
            """If no mistake explains one target, none is likely to explain another of its sort."""
            has_modes = not all(other.result.is_output for other in self.targets)
            return target.result.is_output, target.trial.eval_mode and has_modes

        while time.monotonic() <= self.until:
            if not (target := next((target for target in self.open if sort_of(target) not in failed), None)):
                break
            if found := self._explain(target):
                if found[-1].kind == "overflow" and not target.sample().isfinite().any():
                    self.probable |= not self._overflows_alike(target, found)
                self._choose(self._reviewed(target, found))
            if target in self.open:
                failed.add(sort_of(target))
        steps = Steps(next(iter(self.outlines.values()), []))
        return Explanation(steps.in_order(self.chosen), self.open, self.probable, self.tried, self.rivals)
