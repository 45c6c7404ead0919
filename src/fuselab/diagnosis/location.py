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
    """Of a mask along one axis, if it is a single run and not the whole."""
    places, count = wrong.nonzero(), len(wrong)
    first, last = int(places[0]), int(places[-1])
    if last - first + 1 == count or len(places) < NEARLY_ALL * (last - first + 1):
        return None
    words = f"{one} {first:,}" if first == last else f"{many} {first:,} to {last:,}"
    tile = next((tile for tile in TILES if first and first == count // tile * tile), None)
    return f"{words}, past the last whole tile of {tile}" if tile and last == count - 1 else words


def names_of(axis: int, rank: int) -> tuple[str, str]:
    """Of one index along an axis, and of several."""
    numbered = f"dimension {axis}'s index", f"dimension {axis}'s indices"
    return (("row", "rows"), ("column", "columns"))[axis] if rank == 2 else numbered


def flat_tail(first: int, count: int) -> str:
    words, step = f"the elements from flat index {first:,} on", math.gcd(first, TILES[0])
    return f"{words}, past the last whole block of {step}" if count - first < step else words


def _region(wrong: Tensor) -> str | None:
    if wrong.sum() == 1:
        return f"the one element {wrong.nonzero()[0].tolist()}" if wrong.numel() > 1 else None
    parts = []
    for axis in range(wrong.dim()) if wrong.dim() > 1 else ():
        names = names_of(axis, wrong.dim())
        parts.append(span(wrong.any([other for other in range(wrong.dim()) if other != axis]), *names))
    flat = wrong.flatten()
    first = int(flat.view(torch.uint8).argmax())
    rest = len(flat) - first
    across_rows = first % wrong.shape[-1] and NEARLY_ALL * rest > wrong.shape[-1]
    if first and (wrong.dim() == 1 or across_rows) and wrong.sum() >= NEARLY_ALL * rest:
        return flat_tail(first, len(flat))
    if wrong.dim() == 2 and not any(parts):  # two edges at once
        rows, columns = wrong.all(1), wrong.all(0)
        if rows.any() and columns.any() and wrong.equal(rows[:, None] | columns):
            edges = span(rows, "row", "rows"), span(columns, "column", "columns")
            return " and in ".join(edges) if all(edges) else None  # type: ignore[arg-type]
    return " and ".join(filter(None, parts)) or None


def locate(actual: Tensor, truth: KeptTensor, limit: float) -> Location:
    """`limit` is that on an element."""
    logs = ((share / limit).log10() for _, share, _ in errors(actual, truth))
    decades = torch.cat([chunk.nan_to_num(-FARTHEST).clamp(-FARTHEST, FARTHEST).half() for chunk in logs])
    columns = max(actual.shape[-1:], default=1)
    wrong, size = (decades > 0).view(actual.shape), (len(decades) // columns, columns)
    bands = [band.amax(0).float() for band in decades.view(size).tensor_split(min(MAP_ROWS, size[0]))]
    patches = torch.nn.functional.adaptive_max_pool1d(torch.stack(bands)[None], min(MAP_COLUMNS, size[1]))[0]
    error_map = tuple(tuple(round(value, 1) for value in row) for row in patches.tolist())

    count = int(wrong.sum())
    region = _region(wrong) if count else None
    unconfined = f"is spread over {count:,} of {wrong.numel():,} values" if count else "is small, but everywhere"
    text = f"lies in {region}" if region else unconfined
    if count and not (wrong & actual.isfinite()).any():
        text += ", all unwritten or not finite"
    elif count and not (wrong & (actual != 0)).any():
        text += ", all left at zero"
    return Location(text, region is not None, size, error_map)
