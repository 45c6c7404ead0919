"""Recognises a function that is computed approximately, by whatever formula.

Such an error is small, and a smooth function of the step's argument. So sorted by that argument, each element's error
predicts its neighbour's, which rounding errors and wrong indices do not.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.evidence import Target, finite_or_zero
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.standing import Standing
from fuselab.judge.storage import load, sample_of

FUNCTIONS = ("exp", "tanh", "sigmoid", "erf", "log", "log1p", "rsqrt", "sqrt", "sin", "cos", "gelu", "silu", "softplus")
SAMPLE, FEWEST = 2**16, 512  # values
NUDGE = 1e-6
LARGEST = 0.05  # of an approximation's error, relative to 1 plus the function's value
CURVED = 0.3  # the least that a straight line must leave of the error; that would be a wrong constant or factor
UNPREDICTED = 0.5  # the most that the neighbours may leave of the error, in norm


def _sample(values: Tensor) -> Tensor:
    return sample_of(values, SAMPLE).cpu().double()


def _is_curved(error: Tensor, effect: Tensor, value: Tensor) -> bool:
    """True unless an offset and a factor on the function's value account for the error."""
    basis = torch.stack([effect, effect * value], dim=1)
    fitted = basis @ torch.linalg.lstsq(basis, error[:, None], driver="gelsd").solution
    return bool((error - fitted[:, 0]).norm() >= CURVED * error.norm())


def _is_approximated(standing: Standing, target: Target, node: Node, usual: Tensor) -> bool:
    """True if the target's error is what a small, smooth error in this node's result would give."""
    seen: dict[str, Tensor] = {}

    def slope(signs: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Measures how each element of the target follows the same element of the node."""

        def nudged(call: Call) -> Tensor:
            result = call()
            seen.update(argument=_sample(call.first), value=_sample(result))
            return result + NUDGE * signs(result)

        results = standing.run(target.trial, (node.mistake("operation", "", nudged),))
        if results is None:
            return None
        output = results[target.result]
        return finite_or_zero((_sample(output) - usual) / (NUDGE * _sample(signs(output))))

    def alternating(x: Tensor) -> Tensor:
        return (torch.arange(x.numel(), device=x.device) % 3).clamp(max=1).view(x.shape) * 2.0 - 1

    effect = slope(torch.ones_like)
    again = slope(alternating)
    if effect is None or again is None or (effect - again).norm() >= 0.01 * effect.norm():  # it mixes elements
        return False
    actual = _sample(load(target.stored))
    error = finite_or_zero(actual - usual)
    order = seen["argument"].argsort()
    error, effect, value = error[order], effect[order], seen["value"][order]
    # Each element's error in the function, by least squares from the two beside it.
    weighted = error * effect
    weights = effect * effect
    in_function = finite_or_zero((weighted[:-2] + weighted[2:]) / (weights[:-2] + weights[2:]))
    is_predicted = (error[1:-1] - effect[1:-1] * in_function).norm() <= UNPREDICTED * error.norm()
    is_small = error.norm() <= LARGEST * (effect * (1 + value.abs())).norm()
    # A result that has lost digits is a staircase, which is smooth nearly everywhere too.
    is_enough = min(len(values.unique()) for values in (seen["argument"], actual)) >= FEWEST
    return bool(is_predicted and is_small and is_enough) and _is_curved(error, effect, finite_or_zero(value))


def find(standing: Standing, target: Target, nodes: Sequence[Node]) -> Hypothesis | None:
    """Names the functions of which an approximation would explain an output's error, if there are any."""
    suspects = [
        node
        for node in nodes
        if node.name in FUNCTIONS and node.live and node.shape.numel() == target.size and len(node.addresses) == 1
    ]
    # On the offset input all arguments lie close together, where any fault may look smooth.
    can_tell = target.result.is_output and not (target.check.non_finite or target.trial.offset)
    usual = standing.run(target.trial) if suspects and can_tell else None
    if usual is None:
        return None
    sample = _sample(usual[target.result])
    fitting = [node for node in suspects if _is_approximated(standing, target, node, sample)]
    # A fused function is named, and not also its parts.
    whole = {node.addresses[0] for node in fitting}
    titles = [node.title for node in fitting if node.addresses[0][:-1] not in whole]
    return Hypothesis("approximation", f"{' or '.join(titles)} is computed by an approximation") if titles else None
