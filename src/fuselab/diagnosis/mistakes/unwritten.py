"""Results that a kernel does not write. Where they lie is read from the wrong result itself."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.location import flat_tail, names_of, span
from fuselab.judge.subject import Results
from fuselab.verdicts import Result


def _written(blank: Tensor) -> int:
    """How many come before the blank ones at the end."""
    return 0 if blank.all() else len(blank) - int((~blank).flip(0).view(torch.uint8).argmax())


def _edges_blank(result: Result, starts: dict[int, int], value: float, results: Results) -> None:
    results[result] = output = results[result].clone()
    for axis, start in starts.items():
        output.movedim(axis, 0)[start:] = value


def _tail_blank(result: Result, start: int, value: float, results: Results) -> None:
    results[result] = results[result].clone(memory_format=torch.contiguous_format)
    results[result].view(-1)[start:] = value


def tails(result: Result, actual: Tensor, truth: Tensor) -> Iterator[Hypothesis]:
    """A grid that is too small leaves the end of an axis, or of the flat output, as it was allocated."""
    blanks = {math.nan: actual.isnan()} if actual.is_floating_point() else {}
    for value, blank in (blanks | {0: actual == 0}).items():
        how = "it never writes {}" + (", which it leaves at zero" if value == 0 else ", or writes NaN there")
        starts, edges = {}, []
        for axis in range(blank.dim()) if blank.dim() > 1 else ():
            whole = blank.all([other for other in range(blank.dim()) if other != axis])
            if 0 < (start := _written(whole)) < len(whole) and truth.movedim(axis, 0)[start:].any():
                starts[axis] = start
                edges.append(span(torch.arange(len(whole)) >= start, *names_of(axis, blank.dim())))
        if starts:
            text = how.format(" and ".join(filter(None, edges)))
            yield Hypothesis("unwritten", text, after=partial(_edges_blank, result, starts, value))
        if 0 < (start := _written(blank.flatten())) < blank.numel():
            text = how.format(flat_tail(start, blank.numel()))
            yield Hypothesis("unwritten", text, after=partial(_tail_blank, result, start, value))


def _not_counted(result: Result, results: Results) -> None:
    results[result] = (results[result] - 1).clamp(min=0)


def counter(result: Result) -> Hypothesis:
    return Hypothesis("statistics", f"it does not add 1 to {result.name}", after=partial(_not_counted, result))
