"""Names the mistakes behind a wrong result, by making mistakes in the reference until they give that result.

`cause.search` is the entry. `graph` lists the reference's operators, the rules in `mistakes` derive hypotheses from
them, `mutant` runs the reference with some of those, and `search` chooses which to try. docs/causes.md describes the
search and its limits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from fuselab.diagnosis.operators import Address, Call
from fuselab.judge.passes import Results

Kind = Literal[
    "precision", "approximation", "cancellation", "overflow", "omission", "operation", "order", "constant", "layout",
    "indexing", "mask", "boundary", "reduction", "scan", "statistics", "mode", "recurrence", "unwritten",
]  # fmt: skip
Change = Callable[[Call], Any]  # runs an operator another way


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A mistake, as a mutation of the reference."""

    kind: Kind
    text: str  # a clause. Until `mistakes.derive` fills it in, {} stands for the place
    changes: Mapping[Address, Change] = field(default_factory=dict)
    before: Callable[[nn.Module], object] | None = None  # changes the model
    alters: tuple[str, ...] = ()  # the names of the tensors or layers that `before` changes
    after: Callable[[Results], object] | None = None  # changes the results
    confusable: tuple[str, ...] = ()  # tensors whose wrong pairing with a candidate's would have this effect too
    rows: Callable[[Tensor], Tensor | None] = lambda _: None  # an output as one row for each variance that cancels
    is_factor: bool = False  # it scales a step's result by one number, whatever the input
    scrambles: bool = False  # it is common, and leaves nothing of the result, so that no other mistake shows beside it
    is_symptom: bool = False  # it says which values are wrong, and not which mistake makes them so
    milder: "Mistakes" = ()  # parts of it, one of which is named in its place if that explains as much

    @property
    def approximate(self) -> bool:
        """True for a rounding. Its errors depend on the order of the arithmetic, so no mutation gives the same."""
        return self.kind in ("precision", "approximation", "cancellation")


Mistakes = tuple[Hypothesis, ...]


@dataclass(frozen=True, eq=False)
class Fit:
    """A mistake with a number in it, which is fitted to the result."""

    right: float  # the number that the reference has
    at: Callable[[float], Hypothesis]  # makes the mistake for another number

    @property
    def is_factor(self) -> bool:
        return self.at(self.right).is_factor

    @property
    def kind(self) -> Kind:
        return self.at(self.right).kind
