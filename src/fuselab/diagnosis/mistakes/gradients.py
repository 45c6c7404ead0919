"""Mistakes that only a backward pass can have. Each is named by the forward step that its term belongs to."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Fit, Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import on_argument
from fuselab.diagnosis.operators import Call

LONGEST_SERIAL_SUM = 2**13  # terms; a longer one would take too long to imitate
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _times(factor: float, call: Call) -> Tensor:
    return factor * call()


def dropped(node: Node) -> Iterator[Hypothesis]:
    """Yields a step whose result is treated as a constant. `node` is where the gradient enters its backward pass."""
    yield node.mistake("omission", "the gradient through {} is left out, as for a constant", partial(_times, 0.0))


def _scaled(node: Node, factor: float) -> Hypothesis:
    text = f"the gradient through {{}} is multiplied by {factor:.4g}"
    return node.mistake("constant", text, partial(_times, factor), is_factor=True)


def factors(node: Node) -> Iterator[Fit]:
    """Yields a fit for a factor on the gradient that enters a step's backward pass."""
    yield Fit(1.0, partial(_scaled, node))


def lost_terms(node: Node) -> Iterator[Hypothesis]:
    """Yields a derivative that lacks one of two terms, as when a norm's statistics are taken for constants."""
    if node.name in ("add", "sub") and len(node.operands) == 2:
        for key, lost in (("other", "second"), ("self", "first")):
            change = partial(on_argument, key, torch.zeros_like)
            yield node.mistake("omission", f"the {lost} term of {{}} is left out", change)


def _first_row(x: Tensor) -> Tensor:
    return x[(0,) * (x.dim() - 1)].expand(x.shape)


def misread(node: Node) -> Iterator[Hypothesis]:
    """Yields the ways to misread the incoming gradient that a test with a gradient of ones would pass."""
    for key, operand in node.operands.items():
        if not (isinstance(operand.origin, Node) and operand.origin.is_entry):
            continue
        text = "{} takes its upstream gradient to be all ones"
        yield node.mistake("omission", text, partial(on_argument, key, torch.ones_like))
        if len(operand.shape) > 1:
            text = "{} reads only the first row of its upstream gradient"
            yield node.mistake("indexing", text, partial(on_argument, key, _first_row))


def _serial_sum(dtype: torch.dtype, call: Call) -> Tensor:
    """Adds the rows one by one, and rounds the sum after each."""
    usual = call()
    rows = call.first.reshape(-1, usual.numel()).to("cpu", dtype)
    total = torch.zeros_like(rows[0])
    for row in rows:
        total += row
    return total.to(usual).view(usual.shape)


def short_sums(node: Node) -> Iterator[Hypothesis]:
    """Yields a sum over the batch, such as a parameter's gradient is, that is kept in a half type."""
    dims = sorted(node.args.get("dim") or ()) if node.name == "sum" else []
    over_leading = dims and dims == list(range(len(dims)))
    if over_leading and node.first.shape[: len(dims)].numel() <= LONGEST_SERIAL_SUM:
        for name, dtype in HALF_TYPES.items():
            yield node.mistake("precision", f"{{}} accumulates in {name}", partial(_serial_sum, dtype))
