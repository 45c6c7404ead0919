"""Measures how far a tensor is from its truth, a chunk at a time, so that no size runs it out of memory."""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.judge.storage import CHUNK, chunks, exact_chunks, finite_norm
from fuselab.judge.truth import KeptTensor, OnDisk
from fuselab.verdicts import RelativeError

CASUAL_TOLERANCE = 1e-4  # for telling whether two results are roughly the same
FAR_IN_LIMITS = 8  # an element that is this many limits from the truth is far off
MANY_SHARE = 0.01  # of the elements
FEW_BYTES = 2**16  # the distance of such a tensor is mostly Python's time


class Distance(NamedTuple):
    """How far a tensor is from another."""

    error: RelativeError
    max_abs_error: float
    non_finite: int  # values that are not finite, where the other's are


class ChunkErrors(NamedTuple):
    """The errors of one chunk's elements."""

    absolute: Tensor
    relative: Tensor  # as shares of |t| + rms(t)
    truth_norm: float  # of the whole truth


_known: weakref.WeakKeyDictionary[KeptTensor, dict[Hashable, Distance]] = weakref.WeakKeyDictionary()
_latest_on_disk: deque[OnDisk] = deque(maxlen=16)  # each task gets new handles on the same files. These keep their keys


def errors(actual: Tensor, truth: Tensor | KeptTensor) -> Iterator[ChunkErrors]:
    """Yields each chunk's errors. A value that is not finite is infinitely far off, unless the truth is that value."""
    if isinstance(truth, KeptTensor):
        norm = truth.norm
        finite = truth.finite
    else:
        norm, finite = finite_norm(truth, actual.device)
    rms = norm / math.sqrt(actual.numel())
    for mine, theirs in zip(exact_chunks(actual, actual.device), exact_chunks(truth, actual.device), strict=True):
        error = (mine - theirs).abs().nan_to_num_(nan=math.inf, posinf=math.inf)
        scale = theirs.abs()
        if not finite:
            error.masked_fill_((mine == theirs) | (mine.isnan() & theirs.isnan()), 0)
            scale.nan_to_num_(0, 0)
        yield ChunkErrors(error, error / scale.add_(rms), norm)


def distance(actual: Tensor, truth: Tensor | KeptTensor) -> Distance:
    """Measures how far a tensor is from a truth of the same shape."""
    if not actual.numel():
        return Distance(RelativeError(norm=0.0, element=0.0), max_abs_error=0.0, non_finite=0)
    norms = []
    element = largest = 0.0
    non_finite = 0
    for chunk, mine in zip(errors(actual, truth), chunks(actual), strict=True):
        measures = torch.linalg.vector_norm(chunk.absolute), chunk.relative.max(), chunk.absolute.max()
        size, own_element, own_largest = torch.stack(measures).tolist()
        norms.append(size / chunk.truth_norm)
        element, largest = max(element, own_element), max(largest, own_largest)
        if own_largest == math.inf:
            non_finite += int((chunk.absolute.isinf() & ~mine.isfinite()).sum())
    return Distance(RelativeError(norm=math.hypot(*norms), element=element), largest, non_finite)


def far_off(actual: Tensor, expected: Tensor, limit: float, like: KeptTensor) -> bool:
    """True if many elements are far past `limit`, which was worked out for the truth `like`.

    On another input an honest kernel may pass that limit a little, or break a near tie the other way.
    """
    if actual.shape != expected.shape or not actual.numel():
        return False
    count = 0
    for chunk in errors(actual, expected):
        far = FAR_IN_LIMITS * limit * max(1.0, like.norm / chunk.truth_norm)
        count += int((chunk.relative > far).sum())
    return count > MANY_SHARE * actual.numel()


def _checksum(tensor: Tensor) -> tuple[int, ...]:
    """Returns one number for each chunk, which depends on its bits and their positions."""
    weights = torch.arange(1, 2 * CHUNK["cuda"], 2, device=tensor.device)
    words = (chunk.float().contiguous().view(torch.int32) for chunk in chunks(tensor))
    return tuple(torch.stack([(part * weights[: len(part)]).sum() for part in words]).tolist())


def _fingerprint(tensor: Tensor) -> Hashable | None:
    """Stands for a tensor's values, where that is far cheaper to find than their distance."""
    if not tensor.is_floating_point():
        return None
    if tensor.is_cuda:  # copying a large truth to a GPU is slow
        return _checksum(tensor) if tensor.numel() > CHUNK["cuda"] and tensor.itemsize <= 4 else None
    if not 0 < tensor.nbytes <= FEW_BYTES:
        return None
    dense = tensor.resolve_neg().contiguous()
    return tensor.dtype, ctypes.string_at(dense.data_ptr(), dense.nbytes)


def cached_distance(actual: Tensor, truth: KeptTensor) -> Distance:
    """As `distance`, but it remembers the answer, since one output comes many times."""
    fingerprint = _fingerprint(actual)
    if fingerprint is None:
        return distance(actual, truth)
    if isinstance(truth, OnDisk) and truth not in _known:
        _latest_on_disk.append(truth)
    known = _known.setdefault(truth, {})
    if fingerprint not in known:
        known[fingerprint] = distance(actual, truth)
    return known[fingerprint]


def identical(one: Tensor, other: Tensor) -> bool:
    """True if the two have the same shape and values, where NaN equals NaN."""
    if one.shape != other.shape:
        return False
    pairs = zip(chunks(one), chunks(other), strict=True)
    return all(torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)


def agree(actual: Tensor, expected: Tensor, tolerance: float = CASUAL_TOLERANCE) -> bool:
    """torch.allclose with NaN equal to NaN, but false where that would raise."""
    if actual.device.type not in CHUNK or actual.layout != torch.strided or actual.is_nested:
        return False
    if actual.shape != expected.shape:
        return False
    pairs = zip(chunks(actual), chunks(expected, actual.device), strict=True)
    return all(torch.allclose(a.to(b.device, b.dtype), b, tolerance, tolerance, equal_nan=True) for a, b in pairs)
