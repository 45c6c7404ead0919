"""Puts mistakes in the order of the model's steps.

The order in which the search finds them depends on rounding, and so on the processor.
"""

import math
from collections.abc import Sequence

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.outline import Node


def _reads(node: Node, names: Sequence[str]) -> bool:
    """Whether the operator reads one of these tensors, or a tensor of one of these layers."""
    origins = [operand.origin for operand in node.operands.values() if isinstance(operand.origin, str)]
    return any(origin == name or origin.startswith(f"{name}.") for origin in origins for name in names)


def _first_step(mistake: Hypothesis, nodes: Sequence[Node]) -> float:
    """The number of the first operator that the mistake affects. One that changes only the results comes last."""
    numbers = {address: node.number for node in nodes for address in node.addresses}
    steps = []
    for address in mistake.changes:
        # In the other mode a fused operator has other parts, so the operator itself may have to stand for one.
        while address and address not in numbers:
            address = address[:-1]
        if address:
            steps.append(numbers[address])
    # A norm is handed its weight at its start, but uses it only in one of its last parts.
    opened = {node.addresses[0][:-1] for node in nodes}
    working = (node for node in nodes if not node.is_view and node.addresses[0] not in opened)
    steps += [node.number for node in working if _reads(node, mistake.alters)]
    return min(steps, default=math.inf)


def in_model_order(mistakes: Sequence[Hypothesis], nodes: Sequence[Node]) -> tuple[Hypothesis, ...]:
    """Sorts by the first step that each affects. Within a step, roundings come last, and then the text decides."""
    return tuple(sorted(mistakes, key=lambda one: (_first_step(one, nodes), one.approximate, one.text)))
