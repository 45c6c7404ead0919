"""Results that a kernel does not write. Where they lie is read from the wrong result itself."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.location import flat_tail, names_of, span
from fuselab.judge.passes import Results
from fuselab.verdicts import Result

MOST_BLOCKS = 32  # that are searched for a stored value


def _written(blank: Tensor) -> int:
    """Counts the places that come before the blank ones at the end."""
    return 0 if blank.all() else len(blank) - int((~blank).flip(0).view(torch.uint8).argmax())


def _edges_blank(result: Result, starts: dict[int, int], value: float, results: Results) -> None:
    results[result] = results[result].clone()
    for axis, start in starts.items():
        results[result].movedim(axis, 0)[start:] = value


def _tail_blank(result: Result, start: int, value: float, results: Results) -> None:
    results[result] = results[result].clone(memory_format=torch.contiguous_format)
    results[result].view(-1)[start:] = value


def _blank_edges(blank: Tensor, truth: Tensor) -> dict[int, int]:
    """Finds the axes whose ends are blank where the truth is not, each with the index at which that starts."""
    axes = range(blank.dim())
    starts = {}
    for axis in axes:
        start = _written(blank.all([other for other in axes if other != axis]))
        if 0 < start < blank.shape[axis] and truth.movedim(axis, 0)[start:].any():
            starts[axis] = start
    return starts


def _edges_in_words(starts: dict[int, int], shape: torch.Size) -> str:
    edges = [span(torch.arange(shape[axis]) >= start, *names_of(axis, len(shape))) for axis, start in starts.items()]
    return " and ".join(filter(None, edges))


def tails(result: Result, actual: Tensor, truth: Tensor) -> Iterator[Hypothesis]:
    """Yields a grid that is too small, and leaves the end of an axis, or of the flat output, as it was allocated."""
    blanks = {math.nan: actual.isnan()} if actual.is_floating_point() else {}
    blanks[0] = actual == 0
    for value, blank in blanks.items():
        how = "which it leaves at zero" if value == 0 else "or writes NaN there"
        starts = _blank_edges(blank, truth) if blank.dim() > 1 else {}
        if starts:
            text = f"it never writes {_edges_in_words(starts, blank.shape)}, {how}"
            yield Hypothesis("unwritten", text, after=partial(_edges_blank, result, starts, value))
        start = _written(blank.flatten())
        if 0 < start < blank.numel():
            text = f"it never writes {flat_tail(start, blank.numel())}, {how}"
            yield Hypothesis("unwritten", text, after=partial(_tail_blank, result, start, value))


def divided_index(actual: Tensor, truth: Tensor, limit: float) -> Hypothesis | None:
    """Recognises a kernel that divides its flat index to get the coordinates, and then stores at what is left of it.

    All the threads of a block of the output then race for one element, so no mutant gives the same values.
    """
    flat = actual.flatten()
    written = _written((flat == 0) | flat.isnan())
    for leading in range(1, actual.dim()):
        blocks = actual.shape[:leading].numel()
        if not blocks // 2 < written <= blocks < len(flat):
            continue
        stored = flat[:blocks, None][:MOST_BLOCKS]
        wanted = truth.reshape(blocks, -1)[:MOST_BLOCKS]
        errors = (stored - wanted).abs() / (wanted.abs() + wanted.square().mean().sqrt())
        if len(stored.unique()) > 2 and (errors.amin(1) <= limit).all():
            divided = f"its flat index divided by {len(flat) // blocks:,}"
            text = f"it stores each result at {divided}, and so writes only the first {blocks:,}"
            return Hypothesis("indexing", text)
    return None


def _not_counted(result: Result, results: Results) -> None:
    results[result] = (results[result] - 1).clamp(min=0)


def counter(result: Result) -> Hypothesis:
    """The mistake of not counting a call in a buffer such as num_batches_tracked."""
    return Hypothesis("statistics", f"it does not add 1 to {result.name}", after=partial(_not_counted, result))
