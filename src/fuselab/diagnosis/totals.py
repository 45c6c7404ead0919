"""Recognises a reduction whose results are wrong in any way, where every other step is right.

A race or a broken tree gives totals that no rule predicts. But each total serves a whole row of the output, so it can
be fitted to that row, and the row's many values then test the one or two numbers.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis, Mistakes, budget
from fuselab.diagnosis.evidence import Target, finite_or_zero, on_device
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.folding import SUMS, VARIANCES, as_rows, count_of, dims_of
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.standing import ALIKE, MANY, NEARLY_SHARE, Standing
from fuselab.pytorch.tensors import leaves

FEWEST = 8  # values in a row
LEAST_ERROR = 1e-3  # a smaller one may be the rounding of a long sum
MOST_ROUNDINGS = 3  # that are tried beside a fit which nearly holds
STEPS, FREE_STEPS = 24, 3  # after the free ones, a step that does not cut the error to SHARE ends the fit
SHARE = 0.98
LONGEST_STEP = 1.0  # in the logarithm of a factor
NUDGE = 1e-6
RIDGE = 1e-12

Move = Literal["scale", "shift"]


class _Freedom(NamedTuple):
    """The results of a reduction that are fitted."""

    text: str
    moves: dict[int, Move]  # by the number of the result


def _freedoms(node: Node) -> Iterator[_Freedom]:
    """Yields the ways to free a node's results, those that claim least first."""
    if node.name in SUMS:
        for move in ("scale", "shift"):
            yield _Freedom("{} gives a wrong total for each row", {0: move})
        return
    yield _Freedom("{} gives a wrong variance for each row", {0: "scale"})
    if node.name == "var_mean":
        yield _Freedom("{} gives a wrong mean for each row", {1: "shift"})
        yield _Freedom("{} gives a wrong mean and variance for each row", {0: "scale", 1: "shift"})


def _moved(moves: dict[int, Move], amounts: Tensor, call: Call) -> Any:
    """Makes the call, and moves its results. `amounts` has a row for each of them, and a column for each move."""
    results = leaves(call())
    for (number, move), column in zip(moves.items(), amounts.T, strict=True):
        amount = column.reshape(results[number].shape)
        results[number] = results[number] * amount.exp() if move == "scale" else results[number] + amount
    return results[0] if len(results) == 1 else tuple(results)


def _rows_of(node: Node, output: Tensor) -> Tensor | None:
    """Lays an output out with a row for each of a reduction's results, if its size allows that."""
    shape = node.first.shape
    dims = dims_of(node.args.get("dim"), len(shape))
    if output.numel() == shape.numel():
        return as_rows(output.reshape(shape), dims)
    are_last = dims[0] == len(shape) - len(dims)  # then a pool may follow, and the rows still lie one after another
    count = node.shape.numel()
    return output.reshape(count, -1) if are_last and output.numel() % count == 0 else None


@dataclass(frozen=True)
class _Fitting:
    """The fit of one reduction's results."""

    standing: Standing
    node: Node
    freedom: _Freedom
    until: float  # the work at which it gives up

    @property
    def has_budget(self) -> bool:
        return self.standing.meter.spent <= self.until

    def _run(self, target: Target, given: Mistakes, amounts: Tensor) -> Tensor | None:
        moved = self.node.mistake("reduction", "", partial(_moved, self.freedom.moves, amounts))
        results = self.standing.run(target.trial, (*given, moved))
        if results is None or results[target.result].shape != target.stored.shape:
            return None
        return _rows_of(self.node, finite_or_zero(results[target.result]))

    def _step(self, target: Target, given: Mistakes, amounts: Tensor, rows: Tensor, missing: Tensor) -> Tensor:
        """Computes a step of Gauss and Newton's method, for all the rows at once."""
        identity = torch.eye(amounts.shape[1], dtype=amounts.dtype, device=amounts.device)
        nudged = [self._run(target, given, amounts + NUDGE * direction) for direction in identity]
        slopes = torch.stack([(rows if one is None else one) - rows for one in nudged], 1) / NUDGE
        gram = slopes @ slopes.mT
        gram += identity * RIDGE * gram.amax()
        step = finite_or_zero(torch.linalg.solve_ex(gram, slopes @ missing[..., None]).result[..., 0])
        for column, move in enumerate(self.freedom.moves.values()):
            if move == "scale":
                step[:, column].clamp_(-LONGEST_STEP, LONGEST_STEP)
        return step

    def error(self, target: Target, given: Mistakes) -> float | None:
        """Fits the results, and returns the relative error that is left. None if the fit explains too little."""
        wanted = _rows_of(self.node, on_device(target.stored, self.standing.device).double())
        if wanted is None or wanted.shape[1] < FEWEST or not wanted.isfinite().all():
            return None
        spreads = (wanted - wanted.mean(1, keepdim=True)).norm(dim=1)
        if not spreads.all():  # an infinite total would fit a row that was never written
            return None
        amounts = wanted.new_zeros(len(wanted), len(self.freedom.moves))
        errors: list[float] = []
        for step in range(STEPS):
            rows = self._run(target, given, amounts) if self.has_budget else None
            if rows is None:
                return None
            errors.append((wanted - rows).norm().item())
            if step >= FREE_STEPS and errors[-1] >= SHARE * errors[-2]:
                break
            amounts = amounts + self._step(target, given, amounts, rows, wanted - rows)
        explains = min(errors) <= NEARLY_SHARE * min(errors[0], spreads.norm().item())
        return min(errors) / target.scale if explains and errors[0] >= LEAST_ERROR * target.scale else None

    def holds(self, target: Target, given: Mistakes) -> bool:
        """True if the fit reproduces the target, but for fp32's rounding."""
        error = self.error(target, given)
        return error is not None and error <= max(ALIKE * target.limit.norm, self.standing.allowed[target])

    def completed(self, target: Target, given: Mistakes, roundings: Mistakes) -> Mistakes | None:
        """Finds the mistakes beside which the fit holds: the given ones that it needs, and maybe a rounding."""
        if self.error(target, given) is None:
            return None
        choices = [given, *((*given, rounding) for rounding in roundings[:MOST_ROUNDINGS])]
        needed = next((choice for choice in choices if self.holds(target, choice)), None)
        if needed is None:
            return None
        for mistake in given:
            rest = tuple(other for other in needed if other is not mistake)
            if self.holds(target, rest):
                needed = rest
        return needed if self.has_budget else None


class WrongTotal(NamedTuple):
    """A reduction that is wrong, with the other mistakes in the same output."""

    mistake: Hypothesis
    others: Mistakes
    explained: list[Target]


def _is_extreme(target: Target) -> bool:
    """True on a trial whose values a wrong total may drive so far that the fit has no slope to follow."""
    return bool(target.trial.offset or target.trial.spread != 1 or target.check.non_finite)


def _is_suspect(node: Node) -> bool:
    """True for a reduction whose results go back to its terms. Those of a BatchNorm would look like its weight's."""
    reduces = node.name in (*SUMS, *VARIANCES) and count_of(node) >= FEWEST and node.args.get("keepdim")
    return bool(reduces) and node.live and node.step != "batch_norm" and len(node.addresses) == 1


def find(
    standing: Standing, target: Target, nodes: Sequence[Node], starts: Sequence[Mistakes], roundings: Mistakes
) -> WrongTotal | None:
    """Looks for a reduction whose results alone are wrong, on top of each start in turn."""
    if not target.result.is_output or target.size < MANY or _is_extreme(target):
        return None
    until = standing.meter.spent + budget.TOTALS
    suspects = filter(_is_suspect, nodes)
    fittings = [_Fitting(standing, node, freedom, until) for node in suspects for freedom in _freedoms(node)]
    for given, fitting in itertools.product(starts, fittings):
        if not fitting.has_budget:
            break
        others = fitting.completed(target, given, roundings)
        if others is None:
            continue
        # The fit must hold on every other trial of this mode that it can be made on.
        rest = [other for other in standing.open if other.result == target.result and other is not target]
        fitted = [other for other in rest if _is_extreme(other) or fitting.holds(other, others)]
        if all(other in fitted or other.trial.eval_mode != target.trial.eval_mode for other in rest):
            text = fitting.freedom.text.format(fitting.node.title)
            mistake = replace(fitting.node.mistake("reduction", text, lambda call: call()), is_symptom=True)
            return WrongTotal(mistake, others, explained=[target, *fitted])
    return None
