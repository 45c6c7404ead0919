"""Bounds a search by its work, and not by the clock, so that it finds the same on a busy machine as on a quiet one.

Work is counted in nominal seconds: about what a run of the reference takes on a quiet machine of that kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuselab.diagnosis.graph import Node

SEARCH = 20
FOLLOWING = 5  # in its place, for a search that follows one at a smaller size
TOTALS = 5  # where the search finds nothing, to fit the results of reductions
REVIEW = 2  # for each find, to look for other mistakes that fit as well


class _Prices(NamedTuple):
    run: float
    operator: float
    element: float  # of an operator's operands and result
    compared: float  # an element of the result
    flop: float
    convolved: float  # a flop of a convolution costs this much more, since those in float64 are slow


# On an H200, seven kinds of convolution took from 8e-14 to 9e-13 s a flop. The price is their median.
PRICES = {
    "cpu": _Prices(run=5e-4, operator=6e-5, element=1e-9, compared=2e-8, flop=4e-11, convolved=0),
    "cuda": _Prices(run=8e-4, operator=5e-5, element=5e-12, compared=1e-10, flop=3e-14, convolved=3e-13),
}


@dataclass
class Meter:
    """Adds up the work of a search."""

    prices: _Prices
    price: float = 0.0  # of one run, less the extra for its convolutions
    spent: float = 0.0

    def set_price(self, nodes: Sequence[Node], flops: int, compared: int) -> None:
        """Estimates the work of running one mutant, and of comparing that many elements of its results."""
        prices = self.prices
        self.price = prices.run + prices.flop * flops + prices.compared * compared
        for node in nodes:
            if not node.inner:
                operands = sum(x.shape.numel() for x in node.operands.values())
                elements = 0 if node.is_view else node.shape.numel() + operands
                self.price += len(node.addresses) * (prices.operator + prices.element * elements)

    def count_run(self, convolved_flops: int) -> None:
        """Counts a run that computed convolutions of so many flops. It may have reused the results of others."""
        self.spent += self.price + self.prices.convolved * convolved_flops
