"""Bounds a search by its work, and not by the clock, so that it finds the same on a busy machine as on a quiet one.

Work is counted in nominal seconds: about what a run of the reference takes on a quiet machine of that kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuselab.diagnosis.graph import Node

SEARCH = 20
TOTALS = 5  # where the search finds nothing, to fit the results of reductions
REVIEW = 2  # for each find, to look for other mistakes that fit as well


class _Prices(NamedTuple):
    run: float
    operator: float
    element: float  # of an operator's operands and result
    compared: float  # an element of the result
    flop: float


PRICES = {
    "cpu": _Prices(run=5e-4, operator=6e-5, element=1e-9, compared=2e-8, flop=4e-11),
    "cuda": _Prices(run=8e-4, operator=5e-5, element=5e-12, compared=1e-10, flop=3e-14),
}


def price_of_a_run(nodes: Sequence[Node], flops: int, compared: int, back_end: str) -> float:
    """Estimates the work of running one mutant, and of comparing that many elements of its results."""
    prices = PRICES[back_end]
    total = prices.run + prices.flop * flops + prices.compared * compared
    for node in nodes:
        if not node.inner:
            elements = 0 if node.is_view else node.shape.numel() + sum(x.shape.numel() for x in node.operands.values())
            total += len(node.addresses) * (prices.operator + prices.element * elements)
    return total


@dataclass
class Meter:
    """Adds up the work of a search."""

    price: float = 0.0  # of one run
    spent: float = 0.0

    def count_run(self) -> None:
        self.spent += self.price
