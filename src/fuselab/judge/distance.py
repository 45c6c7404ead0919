"""Measures how far a tensor is from its truth, a chunk at a time, so that no size runs it out of memory."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.judge import StoredTensor
from fuselab.store.records import Loss

CHUNK = {"cuda": 2**24, "cpu": 2**16}  # elements; on a CPU the temporaries then stay in cache
HUGE = 2**28  # elements. A larger truth is kept in fp32, whose rounding is under a thirtieth of any limit
TOLERANCE = 1e-4  # KernelBench's
FAR, MANY = 8, 0.01  # in limits, and as a share of the elements


class Distance(NamedTuple):
    loss: Loss
    max_abs_error: float
    non_finite: int


_known: dict[tuple[StoredTensor, tuple[int, ...]], Distance] = {}


def chunks(tensor: Tensor, device: torch.device | None = None) -> tuple[Tensor, ...]:
    return tensor.detach().reshape(-1).split(CHUNK[(device or tensor.device).type])


def store(tensor: Tensor, file: Path) -> StoredTensor:
    dtype = torch.float32 if tensor.dtype == torch.float64 and tensor.numel() > HUGE else tensor.dtype
    with file.open("wb") as stream:
        for chunk in chunks(tensor):
            stream.write(chunk.to(dtype).cpu().contiguous().view(torch.uint8).numpy().data)
    norm, finite = _size(tensor, tensor.device)
    infinities = 0 if finite else sum(int(chunk.isinf().sum()) for chunk in chunks(tensor))
    nans = 0 if finite else sum(int(chunk.isnan().sum()) for chunk in chunks(tensor))
    return StoredTensor(file, tuple(tensor.shape), str(dtype).removeprefix("torch."), norm, infinities, nans)


def load(stored: StoredTensor) -> Tensor:
    size, dtype = math.prod(stored.shape), getattr(torch, stored.dtype)
    return torch.from_file(str(stored.file), shared=False, size=size, dtype=dtype).view(stored.shape)


def _exact(tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return (chunk.to(device).to(wide) for chunk in chunks(tensor, device))


def _size(tensor: Tensor, device: torch.device) -> tuple[float, bool]:
    """The norm of its finite values, and whether those are all of them."""
    norm = math.hypot(*(torch.linalg.vector_norm(chunk).item() for chunk in _exact(tensor, device)))
    if not (finite := math.isfinite(norm)):
        norm = math.hypot(*(chunk.abs().nan_to_num_(0, 0).norm().item() for chunk in _exact(tensor, device)))
    return max(norm, sys.float_info.min), finite


def errors(actual: Tensor, truth: Tensor | StoredTensor) -> Iterator[tuple[Tensor, Tensor, float]]:
    """For each chunk: the errors, the same as shares of |t| + rms(t), and the norm of the whole truth.

    A value that is not finite is infinitely far from the truth, unless the truth is that very value.
    """
    norm, finite = (truth.norm, truth.finite) if isinstance(truth, StoredTensor) else _size(truth, actual.device)
    rms = norm / math.sqrt(actual.numel())
    exact = _exact(load(truth) if isinstance(truth, StoredTensor) else truth, actual.device)
    for mine, theirs in zip(_exact(actual, actual.device), exact, strict=True):
        error, scale = (mine - theirs).abs().nan_to_num_(nan=math.inf, posinf=math.inf), theirs.abs()
        if not finite:
            error.masked_fill_((mine == theirs) | (mine.isnan() & theirs.isnan()), 0)
            scale.nan_to_num_(0, 0)
        yield error, error / scale.add_(rms), norm


def distance(actual: Tensor, truth: Tensor | StoredTensor) -> Distance:
    if not actual.numel():
        return Distance(Loss(norm=0, element=0), 0, 0)
    measures = []
    for (error, share, norm), mine in zip(errors(actual, truth), chunks(actual), strict=True):
        size, element, largest = torch.stack((torch.linalg.vector_norm(error), share.max(), error.max())).tolist()
        non_finite = int((error.isinf() & ~mine.isfinite()).sum()) if largest == math.inf else 0
        measures.append((size / norm, element, largest, non_finite))
    norms, elements, largests, counts = zip(*measures, strict=True)
    return Distance(Loss(norm=math.hypot(*norms), element=max(elements)), max(largests), sum(counts))


def far_off(actual: Tensor, expected: Tensor, limit: float, like: StoredTensor) -> bool:
    """Whether many elements are far past `limit`, which was worked out for the truth `like`.

    On another input an honest kernel may pass that limit a little, or break a near tie the other way.
    """
    if actual.shape != expected.shape or not actual.numel():
        return False
    count = sum(
        int((share > FAR * limit * max(1.0, like.norm / norm)).sum()) for _, share, norm in errors(actual, expected)
    )
    return count > MANY * actual.numel()


def _checksum(tensor: Tensor) -> tuple[int, ...]:
    """One number for each chunk, which depends on its bits and their positions."""
    weights = torch.arange(1, 2 * CHUNK["cuda"], 2, device=tensor.device)
    words = (chunk.float().contiguous().view(torch.int32) for chunk in chunks(tensor))
    return tuple(torch.stack([(part * weights[: len(part)]).sum() for part in words]).tolist())


def distance_once(actual: Tensor, truth: StoredTensor) -> Distance:
    """Cached by checksum: a candidate gives one output many times, and copying a large truth to a GPU is slow."""
    if not actual.is_cuda or actual.numel() <= CHUNK["cuda"] or actual.itemsize > 4 or not actual.is_floating_point():
        return distance(actual, truth)
    key = truth, _checksum(actual)
    return _known.get(key) or _known.setdefault(key, distance(actual, truth))


def identical(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    pairs = zip(chunks(one), chunks(other), strict=True)
    return all(torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)


def agree(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """torch.allclose with NaN equal to NaN, but false where that would raise."""
    if actual.device.type not in CHUNK or actual.layout != torch.strided or actual.is_nested:
        return False
    pairs = zip(chunks(actual), chunks(expected, actual.device), strict=True)
    close = (torch.allclose(a.to(b.device, b.dtype), b, tolerance, tolerance, equal_nan=True) for a, b in pairs)
    return actual.shape == expected.shape and all(close)
