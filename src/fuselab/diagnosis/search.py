"""Looks for the set of mistakes that reproduces a contender's results on every trial."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuselab.diagnosis import Fit, Hypothesis, Mistakes, approximations, budget, mistakes, totals
from fuselab.diagnosis.evidence import Gap, Target, finite_or_zero
from fuselab.diagnosis.frontier import Frontier, Start
from fuselab.diagnosis.graph import Node, list_operators
from fuselab.diagnosis.pairs import Tried, closest, likely_pairs, scrambling_sets
from fuselab.diagnosis.review import Review
from fuselab.diagnosis.sequence import OperatorOrder
from fuselab.diagnosis.standing import MANY, NEARLY_SHARE, Standing
from fuselab.judge.passes import Results
from fuselab.judge.subject import Subject
from fuselab.judge.trials import survey_of
from fuselab.judge.truth import KeptResults
from fuselab.verdicts import Role

# Shares of the error: the most that a mistake may leave of it.
EXACT_SHARE = 0.3  # even within the limits, since a slight error fits many mistakes
ROUNDING_SHARE = 0.8  # for a rounding, which never matches bit for bit
NEEDLESS_RATIO = 1.1  # a mistake is dropped from a set if the error grows by no more than this without it
SCRAMBLED_SHARE = 0.3  # of the variance: if every miss leaves more unexplained, the result may be scrambled
MOST_ROUNDS = 12  # sets of mistakes that are built on, for one target
NEAR_MISSES = 4  # beside which a wrong total is looked for


class Scope(NamedTuple):
    """How far a search goes."""

    work: float  # in the nominal seconds of `budget`
    kinds: frozenset[str] = frozenset()  # of the mistakes that it looks for, if not all


class Explanation(NamedTuple):
    """What the search found."""

    mistakes: Mistakes
    unexplained: Sequence[Target] = ()
    probable: bool = False  # the evidence is of a kind that another mistake could give too
    tried: int = 0
    rivals: Mistakes = ()  # each could stand in for one of the mistakes
    cut_short: bool = False  # the budget was spent


class _Round(NamedTuple):
    """The outcome of trying each of some hypotheses on top of given mistakes."""

    found: Mistakes | None = None  # the given ones and one more, if they reproduce the target
    misses: Sequence[Tried] = ()  # otherwise those that change its result


class Search:
    """Takes the first target that is not yet reproduced, finds mistakes that reproduce it, and goes on to the next."""

    def __init__(
        self,
        subject: Subject,
        targets: Sequence[Target],
        more: Sequence[Hypothesis],
        on_large: KeptResults,
        scope: Scope,
    ) -> None:
        """`more` are tried before the derived hypotheses. `on_large` are the outputs on the input of large values."""
        self.standing = Standing(subject, targets, on_large)
        self.more = more
        self.scope = scope
        # These two go by whether a trial is in eval mode, where the model may have other operators.
        self.nodes: dict[bool, list[Node]] = {}
        self.derived: dict[bool, list[Hypothesis | Fit]] = {}
        self.rivals: Mistakes = ()
        self.near_misses: list[Mistakes] = []  # of the last target, those first that follow it best
        self.tried = 0
        self.probable = False

    def _has_budget(self) -> bool:
        return self.standing.meter.spent <= self.scope.work

    def _hypotheses(self, target: Target) -> list[Hypothesis | Fit]:
        """Derives the hypotheses for the mode of the target's trial, once."""
        mode = target.trial.eval_mode
        if mode not in self.derived:
            setup = self.standing.original_of(target.trial).restored()
            values = finite_or_zero(target.sample())
            fills = [values.min().item(), values.max().item()]
            self.nodes[mode] = list_operators(setup)
            # A gradient is the target only where the outputs are right, and so then is the forward pass.
            suspects = [node for node in self.nodes[mode] if node.is_backward == (target.result.role == "gradient")]
            self.derived[mode] = [*self.more, *mistakes.derive(setup.model, suspects, fills)]
            flops = survey_of(setup.subject, eval_mode=mode).flops
            self.standing.meter.set_price(self.nodes[mode], flops, target.size)
        return self.derived[mode]

    def _in_scope(self, target: Target) -> list[Hypothesis | Fit]:
        """The hypotheses that it looks for. The review of a find still has them all."""
        kinds = self.scope.kinds
        return [one for one in self._hypotheses(target) if not kinds or one.kind in kinds]

    def _comes_close(self, target: Target, gap: Gap, before: Gap) -> bool:
        """True if an exact mistake removes most of the error, and leaves so little that it may well be the one."""
        is_closer = gap.norm <= EXACT_SHARE * before.norm or gap.element <= EXACT_SHARE * before.element < math.inf
        return is_closer and (gap.element <= NEARLY_SHARE or gap.norm <= self.standing.allowed[target])

    def _cancellation(
        self, target: Target, given: Mistakes, start: Results, cancellations: Sequence[Hypothesis]
    ) -> Hypothesis | None:
        """Finds a variance that cancels as the contender's does. It can match only in size and in pattern."""
        for mistake in cancellations:
            if not (self._has_budget() and self.standing.errs_as_much(target, given, mistake)):
                continue
            results = self.standing.run(target.trial, (*given, mistake))
            if results is None:
                continue
            same_pattern = target.cancels_like(results[target.result], start[target.result], mistake.rows)
            if same_pattern is None:
                self.probable = True
            if same_pattern is not False:
                return mistake
        return None

    def _one_more(self, target: Target, given: Mistakes, hypotheses: Sequence[Hypothesis | Fit]) -> _Round:
        """Tries each hypothesis on top of the given mistakes.

        One that reproduces every target wins at once. Next comes the one that leaves the fewest targets open, then the
        closest rounding, and then a cancellation.
        """
        standing = self.standing
        start = standing.run(target.trial, given)
        if start is None:
            return _Round()
        before = target.gap(start)
        partly: dict[Mistakes, tuple[int, int]] = {}  # the targets that each leaves open, and those that it worsens
        roundings: list[Tried] = []
        cancellations: list[Hypothesis] = []
        misses: list[Tried] = []
        for hypothesis in hypotheses:
            if not self._has_budget():
                break
            if hypothesis in (*standing.chosen, *given):
                continue
            if isinstance(hypothesis, Fit):
                # Once a mistake explains some trials, a plain factor is still worth fitting: it may explain them all.
                is_worth_it = not partly or hypothesis.is_factor
                tried = standing.fit(target, given, start, hypothesis) if is_worth_it else None
            elif hypothesis.kind == "cancellation":
                cancellations.append(hypothesis)
                continue
            elif standing.rules_out(target, before, hypothesis):
                continue
            else:
                tried = standing.try_on(target, (*given, hypothesis))
            self.tried += 1
            if tried is None:
                continue

            gap = tried.gap
            fitted = isinstance(hypothesis, Fit)
            if tried.mistakes[-1].approximate:
                if gap.norm <= NEARLY_SHARE * before.norm:
                    return _Round(tried.mistakes)
                # Cutting bits off makes positive products smaller, so it must also explain what a factor cannot.
                if gap.norm <= ROUNDING_SHARE * before.norm and gap.angle <= ROUNDING_SHARE * before.angle:
                    roundings.append(tried)
                continue
            left = None
            if self._comes_close(target, gap, before):
                left = standing.left_open(target, tried.mistakes, fitted=fitted)
            if left:
                partly[tried.mistakes] = len(left), standing.count_worsened(left, given, tried.mistakes)
            elif left is not None:
                return _Round(tried.mistakes)
            elif not fitted and not math.isclose(gap.norm, before.norm, rel_tol=1e-12):
                misses.append(tried)

        if partly:
            return _Round(min(partly, key=partly.__getitem__))
        if roundings:
            return _Round(min(roundings, key=lambda one: round(one.gap.norm / before.norm, 2)).mistakes)
        if cancellation := self._cancellation(target, given, start, cancellations):
            return _Round((*given, cancellation))
        return _Round(misses=misses)

    def _lighter(self, target: Target, frontier: Frontier, start: Start) -> Start:
        """Drops each earlier mistake of a start that has no use beside the later ones."""
        for mistake in start.miss.mistakes[:-1]:
            without = self.standing.try_on(target, tuple(one for one in start.miss.mistakes if one is not mistake))
            for lighter in frontier.measured([without] if without else []):
                if lighter.remoteness <= start.remoteness:
                    start = lighter
        return start

    def _best_first(
        self, target: Target, frontier: Frontier, hypotheses: Sequence[Hypothesis | Fit]
    ) -> Mistakes | None:
        """Adds one mistake after another, always to the most promising set."""
        done: set[frozenset[Hypothesis]] = set()
        while len(done) < MOST_ROUNDS and self._has_budget() and (start := frontier.take()):
            start = self._lighter(target, frontier, start)
            if frozenset(start.miss.mistakes) in done:
                continue
            done.add(frozenset(start.miss.mistakes))
            found, further = self._one_more(target, start.miss.mistakes, hypotheses)
            if found:
                return found
            frontier.add_best(further, start)
        return None

    def _scrambled(self, target: Target, frontier: Frontier) -> Mistakes | None:
        """Tries the mistakes that scramble a step with each other mistake in that step, since neither shows alone."""
        order = OperatorOrder(self.nodes[target.trial.eval_mode])
        exact = [one for one in self._in_scope(target) if isinstance(one, Hypothesis) and not one.approximate]
        further: list[Tried] = []
        for given in scrambling_sets(exact):
            steps = order.of(given[0])
            found, misses = self._one_more(target, given, [one for one in exact if order.of(one) & steps])
            if found:
                return found
            further += misses
        frontier.add_likest(frontier.measured(further), frontier.likest()[0])
        return None

    def _combined(self, target: Target, misses: Sequence[Tried], frontier: Frontier) -> Mistakes | None:
        """Tries the pairs that are predicted to fit, and then builds on the nearest misses."""
        hypotheses = self._in_scope(target)
        pairs = likely_pairs(misses, frontier.root.miss.sample, target.sample())
        # A step such as a clamp may have no effect until another mistake gives it one.
        omissions = [one for one in hypotheses if isinstance(one, Hypothesis) and one.kind == "omission"]
        if target.size < MANY:  # so few values predict nothing
            pairs += [(miss, omissions) for miss in misses if miss.mistakes[0].kind == "omission"]
        frontier.add_best(misses, frontier.root)
        for first, partners in pairs:
            if found := self._one_more(target, first.mistakes, partners).found:
                return found
        for start in frontier.measured([first for first, _ in pairs[:2]]):
            frontier.add(start)
        if frontier.likest()[0].unexplained > SCRAMBLED_SHARE and (found := self._scrambled(target, frontier)):
            return found
        with_effect = {*omissions, *(miss.mistakes[0] for miss in misses)}
        useful = [one for one in hypotheses if isinstance(one, Fit) or one.approximate or one in with_effect]
        return self._best_first(target, frontier, useful)

    def _without_needless(self, target: Target, found: Mistakes) -> Mistakes:
        """Drops each mistake that was only a step on the way to the last."""
        for mistake in found[:-1]:
            rest = tuple(other for other in found if other is not mistake)
            if self.standing.gap(target, rest).norm <= NEEDLESS_RATIO * self.standing.gap(target, found).norm:
                found = rest
        return found

    def _under_a_rounding(self, target: Target, found: Mistakes) -> Mistakes:
        """Adds another form of a function, if that explains what a rounding leaves. It may be the smaller error."""
        gap = self.standing.gap(target, found) if found[-1].kind == "precision" else None
        if gap is None or gap.within(target.limit):
            return found
        forms = [one for one in self._in_scope(target) if isinstance(one, Hypothesis) and one.kind == "operation"]
        for other in forms:
            if not self._has_budget():
                break
            if self.standing.gap(target, (other, *found)).norm <= EXACT_SHARE * gap.norm:
                return (other, *found)
        return found

    def _explain(self, target: Target) -> Mistakes | None:
        """Finds one mistake that reproduces the target, or else several, or else one that nearly does."""
        found, misses = self._one_more(target, (), self._in_scope(target))
        usual = None if found else self.standing.try_on(target, ())
        self.near_misses = []
        if usual:
            frontier = Frontier(target, usual)
            found = self._combined(target, misses, frontier)
            self.near_misses = [start.miss.mistakes for start in frontier.likest()[:NEAR_MISSES]]
        if found:
            return self._under_a_rounding(target, self._without_needless(target, found))
        nearest = closest(misses, usual.gap) if usual else []
        if nearest and self.standing.nearly_reproduces(target, nearest[0].mistakes):
            return nearest[0].mistakes
        return None

    def _recognise(self, target: Target) -> None:
        """Looks for a fault that no hypothesis makes, but that leaves a pattern: an approximation, or a wrong total."""
        standing = self.standing
        nodes = self.nodes[target.trial.eval_mode]
        if approximation := approximations.find(standing, target, nodes):
            self.probable = True
            standing.allow_for(approximation, target)
            return
        hypotheses = self._hypotheses(target)
        roundings = tuple(one for one in hypotheses if isinstance(one, Hypothesis) and one.kind == "precision")
        starts = list(dict.fromkeys([(), *self.near_misses]))
        if wrong := totals.find(standing, target, nodes, starts, roundings):
            self.probable = True
            standing.close(wrong.mistake, wrong.explained)
            standing.choose(wrong.others)

    def _reviewed(self, target: Target, found: Mistakes) -> Mistakes:
        """Cuts the mistakes down to what the results show, and notes any other mistake that would fit as well."""
        review = Review(
            standing=self.standing,
            target=target,
            hypotheses=self._hypotheses(target),
            nodes=self.nodes[target.trial.eval_mode],
            until=self.standing.meter.spent + budget.REVIEW,
        )
        found = review.plainest(found)
        if rival := review.rival(found):
            self.rivals += (rival,)
            self.probable = True
        return found

    def _sort_of(self, target: Target) -> tuple[Role, bool]:
        """Sorts targets by role and by mode. If no mistake explains one, none is likely to explain another like it."""
        has_modes = any(other.result.role == "buffer" for other in self.standing.targets)
        return target.result.role, target.trial.eval_mode and has_modes

    def _once_more(self, target: Target) -> None:
        """Tries one more round on a target that was given up, now that other targets have shown some mistakes."""
        if found := self._one_more(target, (), self._in_scope(target)).found:
            self.standing.choose(self._reviewed(target, found))

    def run(self) -> Explanation:
        """Searches until every target is reproduced or given up, or the budget is spent."""
        standing = self.standing
        given_up: dict[tuple[Role, bool], tuple[Target, Mistakes]] = {}  # each with the mistakes known by then
        while self._has_budget():
            target = next((target for target in standing.open if self._sort_of(target) not in given_up), None)
            if target is None:
                break
            if found := self._explain(target):
                only_nan = found[-1].kind == "overflow" and not target.sample().isfinite().any()
                if only_nan and not standing.overflows_alike(target, found):
                    self.probable = True
                standing.choose(self._reviewed(target, found))
            else:
                self._recognise(target)
            if target in standing.open:
                given_up[self._sort_of(target)] = target, standing.exact
        for target, known in given_up.values():
            if target in standing.open and standing.exact != known:
                self._once_more(target)
        order = OperatorOrder(next(iter(self.nodes.values()), []))
        return Explanation(
            mistakes=order.in_order(standing.chosen),
            unexplained=standing.open,
            probable=self.probable,
            tried=self.tried,
            rivals=self.rivals,
            cut_short=bool(standing.open) and not self._has_budget(),
        )
