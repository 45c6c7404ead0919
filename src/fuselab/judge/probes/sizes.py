"""The probe `sizes`: each size in turn becomes 1, and just over and just under a multiple of the usual tiles.

Nothing says which dimensions must agree, so the reference is asked: it is tried with a few groupings of the equal ones.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.judge.passes import Upstream
from fuselab.judge.policy import Trial
from fuselab.judge.probes import Axis, Resized
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.values import is_continuous, normalisation_of
from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves, replaced

SMALLEST_TILE, LARGEST_TILE = 32, 128
MOST_GROWN = 2**20  # elements, to which inputs may grow beyond twice their own
MOST_SIZES, MOST_MULTIPLE = 6, 4
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def _is_whole(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def _bounds_sequences(x: Tensor, length: int) -> bool:
    """True for the offsets at which packed sequences of that total length start, with the end of the last."""
    if not (_is_whole(x) and x.dim() == 1 and len(x) > 1):
        return False
    return bool(x[0] == 0 and x[-1] == length and (x.diff() >= 0).all())


def _along(x: Tensor, dimension: int, length: int) -> Tensor:
    """Cuts a dimension to that length, or repeats it. Real values are scaled in each repeat, so that none is tied."""
    positions = torch.arange(length, device=x.device)
    taken = x.index_select(dimension, positions % x.shape[dimension])
    if not is_continuous(x):
        return taken
    repeats = (positions // x.shape[dimension]).double()
    factors = (1 - (repeats * GOLDEN_RATIO).frac() / 2).to(x.dtype)
    taken = (taken.movedim(dimension, -1) * factors).movedim(-1, dimension).contiguous()
    normalisation = normalisation_of(x)
    return normalisation.restored(taken) if normalisation else taken


def _within(x: Tensor, change: Resized) -> Tensor:
    """Keeps whole numbers that may index the changed size within it."""
    if _bounds_sequences(x, change.old):
        return torch.cat([x[:-1].clamp_max(change.new), x.new_tensor([change.new])])
    may_be_indices = _is_whole(x) and x.numel() and x.max() < change.old
    return x.where(x < change.new, x % change.new) if may_be_indices and change.new < change.old else x


def _with_numbers(arguments: Any, change: Resized) -> Any:
    """Replaces the whole numbers that equal the old size."""
    return private.tree_map_only(int, lambda number: change.new if number == change.old else number, arguments)


def resized_inputs(draw: Callable[[], Sequence[Any]], change: Resized) -> tuple[Any, ...]:
    """Draws inputs, and changes their size."""
    inputs = tuple(draw())
    tensors = leaves(inputs)
    for place, dimension in change.axes:
        length = tensors[place].shape[dimension] // change.old * change.new
        tensors[place] = _along(tensors[place].detach(), dimension, length)
    inputs = replaced(inputs, {place: _within(x, change) for place, x in enumerate(tensors)})
    return _with_numbers(inputs, change) if change.in_arguments else inputs


def resized(subject: Subject, change: Resized) -> Subject:
    """Makes the subject at another size."""
    arguments = subject.model_arguments
    return replace(
        subject,
        draw_inputs=partial(resized_inputs, subject.draw_inputs, change),
        model_arguments=(lambda: _with_numbers(arguments(), change)) if change.in_model else arguments,
    )


def _axes(tensors: Sequence[Tensor], lengths: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(
        Axis(place, dimension)
        for place, x in enumerate(tensors)
        for dimension, length in enumerate(x.shape)
        if length in lengths
    )


def _groupings(subject: Subject, tensors: Sequence[Tensor], size: int) -> Iterator[Resized]:
    """Yields the sets of things that may have to change with a size, the likeliest first.

    Each is tried one longer, since a size of 1 would be broadcast, and so be accepted where it does not belong.
    """
    equal = Resized(old=size, new=size + 1, axes=_axes(tensors, [size]))
    multiples = replace(equal, axes=_axes(tensors, [size * factor for factor in range(1, MOST_MULTIPLE + 1)]))
    if size in private.tree_leaves(subject.model_arguments()):
        yield replace(equal, in_arguments=True, in_model=True)
    yield from (equal, replace(equal, in_arguments=True), multiples)
    for dimension in sorted({axis.dimension for axis in equal.axes}):
        yield replace(equal, axes=tuple(axis for axis in equal.axes if axis.dimension == dimension))


def _new_sizes(change: Resized, tensors: Sequence[Tensor]) -> list[int]:
    old, places = change.old, [axis.place for axis in change.axes]
    if len(set(places)) < len(places):  # a square matrix may be triangular or symmetric, which only cutting keeps
        return [size for size in dict.fromkeys((old - 1, 1)) if size]
    tile = min(LARGEST_TILE, max(SMALLEST_TILE, 2 ** (old - 1).bit_length()))
    multiple = math.ceil(old / tile) * tile
    elements = sum(tensors[place].numel() for place in places)
    if elements * multiple / old > max(2 * elements, MOST_GROWN):
        multiple = old
    return [size for size in dict.fromkeys((multiple - 1, multiple + 1, 1)) if size != old]


def _name(change: Resized, setup: Setup) -> str:
    place, dimension = change.axes[0]
    return f"{setup.input_names[place]}.shape[{dimension}] = {change.new}"


def trials(setup: Setup, accepts: Callable[[Trial], bool]) -> Iterator[Trial]:
    """Lists the probe's trials. `accepts` says whether the reference runs on one."""
    tensors = leaves([given for given in setup.inputs if not isinstance(given, Upstream)])
    lengths = list(dict.fromkeys(length for x in tensors for length in x.shape if length > 1))
    fixed = {len(x) for x in tensors if any(_bounds_sequences(x, length) for length in lengths)}
    for size in [length for length in lengths if length not in fixed][:MOST_SIZES]:
        groupings = list(dict.fromkeys(_groupings(setup.subject, tensors, size)))
        offered = (change for change in groupings if accepts(Trial("", probe="sizes", variation=change)))
        grouping = next(offered, None)
        # Where the reference takes none, one trial remains, to be reported as dropped.
        changes = [replace(grouping, new=new) for new in _new_sizes(grouping, tensors)] if grouping else groupings[:1]
        yield from (Trial(_name(change, setup), probe="sizes", variation=change) for change in changes)
