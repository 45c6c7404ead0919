"""Says at which of a model's steps a mistake is made."""

from collections.abc import Sequence

from fuselab.diagnosis import Hypothesis, Mistakes
from fuselab.diagnosis.graph import Node


class OperatorOrder:
    """Places mistakes among the reference's operators, which go by their nodes' numbers."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.numbers = {address: node.number for node in nodes for address in node.addresses}
        self.end = max(self.numbers.values(), default=0) + 1
        self.readers: dict[str, set[int]] = {}  # by the name of a tensor, and of each layer that holds it
        # A norm is handed its weight at its start, but uses it only in one of its last parts.
        opened = {node.addresses[0][:-1] for node in nodes}
        for node in nodes:
            if node.is_view or node.addresses[0] in opened:
                continue
            for operand in node.operands.values():
                name = operand.origin
                while isinstance(name, str) and name:
                    self.readers.setdefault(name, set()).add(node.number)
                    name = name.rpartition(".")[0]

    def of(self, mistake: Hypothesis) -> set[int]:
        """Finds the operators that the mistake changes, and those that read a tensor which it changes."""
        steps = {number for name in mistake.alters for number in self.readers.get(name, ())}
        for address in mistake.changes:
            # In the other mode a fused operator has other parts, so the operator itself may have to stand for one.
            while address and address not in self.numbers:
                address = address[:-1]
            if address:
                steps.add(self.numbers[address])
        return steps

    def first(self, mistake: Hypothesis) -> int:
        """The first operator that it affects. A mistake that changes only the results comes after them all."""
        return min(self.of(mistake), default=self.end)

    def in_order(self, mistakes: Mistakes) -> Mistakes:
        """Sorts by the first step of each. Within a step, roundings come last, and then the text decides.

        The order in which the search finds them depends on rounding, and so on the processor.
        """
        return tuple(sorted(mistakes, key=lambda one: (self.first(one), one.approximate, one.text)))
