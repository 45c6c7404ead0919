"""Says where in a tensor the error lies."""

import math

import torch
from torch import Tensor

from fuselab.judge.distance import errors
from fuselab.judge.truth import KeptTensor
from fuselab.verdicts.findings import Location

MAP_ROWS, MAP_COLUMNS = 24, 56
FARTHEST = 9  # in powers of ten, either side of the limit
TILES = (1024, 512, 256, 128, 64, 32, 16, 8, 4)
NEARLY_ALL = 0.9


def span(wrong: Tensor, one: str, many: str) -> str | None:
    """Describes the wrong places along one axis, if they lie together and are not the whole axis."""
    places = wrong.nonzero()
    count = len(wrong)
    first = int(places[0])
    last = int(places[-1])
    length = last - first + 1
    if length == count or len(places) < NEARLY_ALL * length:
        return None
    words = f"{one} {first:,}" if first == last else f"{many} {first:,} to {last:,}"
    tile = next((tile for tile in TILES if first and first == count // tile * tile), None)
    return f"{words}, past the last whole tile of {tile}" if tile and last == count - 1 else words


def names_of(axis: int, rank: int) -> tuple[str, str]:
    """The words for one index along an axis, and for several."""
    if rank != 2:
        return f"dimension {axis}'s index", f"dimension {axis}'s indices"
    return ("row", "rows") if axis == 0 else ("column", "columns")


def flat_tail(first: int, count: int) -> str:
    """Describes the elements from a flat index to the end of a tensor that has `count`."""
    words = f"the elements from flat index {first:,} on"
    block = math.gcd(first, TILES[0])
    return f"{words}, past the last whole block of {block}" if count - first < block else words


def _wrong_tail(wrong: Tensor) -> str | None:
    """Describes wrong elements that fill the end of the memory, unless they are better described by rows."""
    flat = wrong.flatten()
    width = wrong.shape[-1]
    first = int(flat.view(torch.uint8).argmax())
    rest = len(flat) - first
    crosses_rows = first % width and NEARLY_ALL * rest > width
    if first and (wrong.dim() == 1 or crosses_rows) and wrong.sum() >= NEARLY_ALL * rest:
        return flat_tail(first, len(flat))
    return None


def _wrong_spans(wrong: Tensor) -> str | None:
    """Describes the span along each axis that has one."""
    axes = range(wrong.dim())
    spans = []
    for axis in axes:
        along_axis = wrong.any([other for other in axes if other != axis])
        spans.append(span(along_axis, *names_of(axis, wrong.dim())))
    return " and ".join(filter(None, spans)) or None


def _wrong_edges(wrong: Tensor) -> str | None:
    """Describes a matrix in which some whole rows and some whole columns are wrong, and nothing else."""
    rows = wrong.all(1)
    columns = wrong.all(0)
    if not (rows.any() and columns.any() and wrong.equal(rows[:, None] | columns)):
        return None
    in_rows = span(rows, "row", "rows")
    in_columns = span(columns, "column", "columns")
    return f"{in_rows} and in {in_columns}" if in_rows and in_columns else None


def _region(wrong: Tensor) -> str | None:
    """Describes the part of a tensor that the wrong elements are confined to, if there is one."""
    if wrong.sum() == 1:
        return f"the one element {wrong.nonzero()[0].tolist()}" if wrong.numel() > 1 else None
    region = _wrong_tail(wrong)
    if not region and wrong.dim() > 1:
        region = _wrong_spans(wrong)
    if not region and wrong.dim() == 2:
        region = _wrong_edges(wrong)
    return region


def _error_map(decades: Tensor) -> tuple[tuple[float, ...], ...]:
    """Shrinks a matrix to at most MAP_ROWS by MAP_COLUMNS patches, each with its largest value."""
    rows, columns = decades.shape
    bands = [band.amax(0).float() for band in decades.tensor_split(min(MAP_ROWS, rows))]
    patches = torch.nn.functional.adaptive_max_pool1d(torch.stack(bands)[None], min(MAP_COLUMNS, columns))[0]
    return tuple(tuple(round(value, 1) for value in row) for row in patches.tolist())


def locate(actual: Tensor, truth: KeptTensor, limit: float) -> Location:
    """Finds where the elements lie whose error is past `limit`."""
    logs = ((chunk.relative / limit).log10() for chunk in errors(actual, truth))
    decades = torch.cat([chunk.nan_to_num(-FARTHEST).clamp(-FARTHEST, FARTHEST).half() for chunk in logs])
    columns = max(actual.shape[-1:], default=1)
    size = (len(decades) // columns, columns)
    error_map = _error_map(decades.view(size))

    wrong = (decades > 0).view(actual.shape)
    count = int(wrong.sum())
    if not count:
        return Location("is small, but everywhere", confined=False, size=size, error_map=error_map)
    region = _region(wrong)
    text = f"lies in {region}" if region else f"is spread over {count:,} of {wrong.numel():,} values"
    if not (wrong & actual.isfinite()).any():
        text += ", all unwritten or not finite"
    elif not (wrong & (actual != 0)).any():
        text += ", all left at zero"
    return Location(text, confined=region is not None, size=size, error_map=error_map)
