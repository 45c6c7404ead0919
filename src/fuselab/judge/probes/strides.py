"""The probe `strides`: each tensor in turn is sliced, transposed, expanded or misaligned.

They go one at a time, since a kernel that refuses one tensor's layout may still misread another's.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fuselab.judge.passes import Upstream
from fuselab.judge.policy import Trial
from fuselab.judge.probes import Arrangement, Expanded, Rearranged
from fuselab.judge.subject import Setup
from fuselab.judge.values import is_continuous, normalisation_of
from fuselab.pytorch.tensors import leaves

GAP = 16  # elements between the rows of a slice, which so stay aligned
MOST_INPUTS = 8
SWAPPED = {"transposed": (-2, -1), "permuted": (-3, -2)}


def _gaps(x: Tensor, *shape: int) -> Tensor:
    """Makes the memory that a view is taken of. Reading a gap gives NaN, or else a value that is safe as an index."""
    return x.new_full(shape, math.nan if x.is_floating_point() else x[(0,) * x.dim()].item())


def rearranged(x: Tensor, arrangement: Arrangement) -> Tensor:
    """Copies a tensor into that layout."""
    if arrangement in SWAPPED:
        return x.transpose(*SWAPPED[arrangement]).contiguous().transpose(*SWAPPED[arrangement])
    if arrangement == "misaligned":
        return _gaps(x, x.numel() + 1)[1:].view(x.shape).copy_(x)
    *rows, width = x.shape
    if arrangement == "stepped":
        return _gaps(x, *rows, 2 * width)[..., ::2].copy_(x)
    return _gaps(x, *rows, width + GAP)[..., :width].copy_(x)


def expanded(x: Tensor, dimensions: int) -> Tensor:
    """Repeats a tensor's first entry along its first dimensions, without a copy for each."""
    return x[(slice(1),) * dimensions].contiguous().expand(x.shape)


def _arrangements(x: Tensor) -> Iterator[Arrangement]:
    """Yields the layouts that are not contiguous for a tensor of this shape."""
    if x.numel() > x.shape[-1]:
        yield "sliced"
    if x.dim() > 1 and min(x.shape[-2:]) > 1:
        yield "transposed"
    if x.dim() > 2 and min(x.shape[-3:-1]) > 1:
        yield "permuted"
    yield "stepped"


def _can_repeat_a_row(x: Tensor) -> bool:
    """False where equal rows could break what a kernel relies on: offsets, a square matrix's form, or a norm."""
    if len(x) == 1 or (x.dim() == 2 and len(x) == x.shape[1]):
        return False
    return x.dtype == torch.bool or (is_continuous(x) and not (x.dim() == 1 and normalisation_of(x)))


def trials(setup: Setup) -> Iterator[Trial]:
    """Lists the probe's trials. The misaligned ones come last, since on a GPU they may end the process."""
    tensors = leaves(setup.inputs)
    names = setup.input_names
    first_upstream = len(leaves([given for given in setup.inputs if not isinstance(given, Upstream)]))
    places = [
        place
        for place, x in enumerate(tensors)
        if x.layout == torch.strided and x.numel() > 1 and (place < MOST_INPUTS or place >= first_upstream)
    ]
    for place in places:
        x, name = tensors[place], names[place]
        for arrangement in _arrangements(x):
            yield Trial(f"{name} {arrangement}", probe="strides", variation=Rearranged(place, arrangement))
        if place >= first_upstream:  # as the backward pass of a sum or a mean gives it
            yield Trial(f"{name} expanded", probe="strides", variation=Expanded(place, x.dim()))
        elif _can_repeat_a_row(x):
            yield Trial(f"{name} expanded", probe="strides", variation=Expanded(place, 1))
    for place in places:
        yield Trial(f"{names[place]} misaligned", probe="strides", variation=Rearranged(place, "misaligned"))
