"""Keeps a tensor for later, in memory or on disk, and reads tensors a chunk at a time."""

import ctypes
import math
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fuselab.judge.truth import HUGE, InMemory, KeptResults, KeptTensor, OnDisk
from fuselab.verdicts import Result

CHUNK = {"cuda": 2**24, "cpu": 2**16}  # elements; on a CPU the temporaries then stay in cache
STAGED = ("cuda",)  # the devices to which a large file is read through a buffer, by so many threads:
READERS = 4


def chunks(tensor: Tensor, device: torch.device | None = None) -> tuple[Tensor, ...]:
    """Splits a tensor's elements into pieces that suit `device`, by default its own."""
    flat = tensor.detach().reshape(-1)
    size = CHUNK[(device or tensor.device).type]
    return flat.split(size) if flat.numel() > size else (flat,)


def sample_of(tensor: Tensor, count: int) -> Tensor:
    """Takes about that many of a tensor's values, evenly spaced. The stride is odd, so that it meets every lane."""
    return tensor.detach().reshape(-1)[:: (tensor.numel() // count) | 1]


def _memory_of(dense: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the host, which must outlive them."""
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())).cast("B")


def _fill(memory: memoryview, descriptor: int, offset: int) -> None:
    """Reads from that place in a file until the memory is full."""
    while memory:
        count = os.preadv(descriptor, [memory], offset)
        if not count:
            raise EOFError("the file of a kept tensor is too short")
        memory = memory[count:]
        offset += count


def _read(kept: OnDisk, device: torch.device) -> Iterator[Tensor]:
    """Yields a file's chunks on that device. Threads that read into pinned memory are far faster than a mapping."""
    size, step = math.prod(kept.shape), CHUNK[device.type]
    staging = torch.empty(step, dtype=getattr(torch, kept.dtype), device="cpu", pin_memory=device.type == "cuda")
    with kept.file.open("rb") as stream, ThreadPoolExecutor(READERS) as threads:
        for start in range(0, size, step):
            values = staging[: size - start]
            offset = start * values.itemsize
            readings = []
            for part in values.chunk(READERS):
                readings.append(threads.submit(_fill, _memory_of(part), stream.fileno(), offset))
                offset += part.nbytes
            for reading in readings:
                reading.result()
            yield values.to(device, copy=True)


def _is_worth_reading(tensor: Tensor | KeptTensor, device: torch.device) -> TypeGuard[OnDisk]:
    return isinstance(tensor, OnDisk) and device.type in STAGED and math.prod(tensor.shape) > CHUNK[device.type]


def chunks_on(tensor: Tensor | KeptTensor, device: torch.device) -> Iterator[Tensor]:
    """Yields the chunks of a tensor, or of a kept one, on that device."""
    if _is_worth_reading(tensor, device):
        return _read(tensor, device)
    values = load(tensor) if isinstance(tensor, KeptTensor) else tensor
    return (chunk.to(device) for chunk in chunks(values, device))


def exact_chunks(tensor: Tensor | KeptTensor, device: torch.device) -> Iterator[Tensor]:
    """As `chunks_on`, in double precision."""
    return (chunk.to(torch.complex128 if chunk.is_complex() else torch.float64) for chunk in chunks_on(tensor, device))


def finite_norm(tensor: Tensor, device: torch.device) -> tuple[float, bool]:
    """Returns the norm of a tensor's finite values, which is never 0, and whether those are all of its values."""
    norm = math.hypot(*(torch.linalg.vector_norm(chunk).item() for chunk in exact_chunks(tensor, device)))
    finite = math.isfinite(norm)
    if not finite:
        norm = math.hypot(*(chunk.abs().nan_to_num_(0, 0).norm().item() for chunk in exact_chunks(tensor, device)))
    return max(norm, sys.float_info.min), finite


def _write(tensor: Tensor, dtype: torch.dtype, file: Path) -> None:
    parts = chunks(tensor)
    # A GPU copies far faster into pinned memory, and new memory for each chunk would cost a fault for each page.
    staging = torch.empty(len(parts[0]), dtype=dtype, device="cpu", pin_memory=tensor.is_cuda and len(parts) > 1)
    with file.open("wb") as stream:
        for chunk in parts:
            values = staging[: len(chunk)].copy_(chunk.to(dtype))
            stream.write(_memory_of(values))


def keep(tensor: Tensor, folder: Path | None) -> KeptTensor:
    """Keeps a copy of a tensor in a new file in `folder`, or without one in the host's memory."""
    dtype = torch.float32 if tensor.dtype == torch.float64 and tensor.numel() > HUGE else tensor.dtype
    norm, finite = finite_norm(tensor, tensor.device)
    facts: dict[str, Any] = {
        "shape": tuple(tensor.shape),
        "dtype": str(dtype).removeprefix("torch."),
        "norm": norm,
        "infinities": 0 if finite else sum(int(chunk.isinf().sum()) for chunk in chunks(tensor)),
        "nans": 0 if finite else sum(int(chunk.isnan().sum()) for chunk in chunks(tensor)),
    }
    if folder is None:
        values = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        return InMemory(values=values, **facts)
    file = folder / uuid.uuid4().hex
    _write(tensor, dtype, file)
    return OnDisk(file=file, **facts)


def keep_all(results: Mapping[Result, Tensor], folder: Path | None) -> KeptResults:
    """Keeps each result, as `keep` does."""
    return {result: keep(tensor, folder) for result, tensor in results.items()}


def load(kept: KeptTensor) -> Tensor:
    """Gives a kept tensor back, on the host. It must not be changed."""
    if isinstance(kept, InMemory):
        return kept.values
    assert isinstance(kept, OnDisk)
    size = math.prod(kept.shape)
    dtype = getattr(torch, kept.dtype)
    return torch.from_file(str(kept.file), shared=False, size=size, dtype=dtype).view(kept.shape)


def load_on(kept: KeptTensor, device: torch.device | str) -> Tensor:
    """As `load`, on that device."""
    device = torch.device(device)
    if not _is_worth_reading(kept, device):
        return load(kept).to(device)
    values = torch.empty(kept.shape, dtype=getattr(torch, kept.dtype), device=device)
    for own, read in zip(chunks(values), _read(kept, device), strict=True):
        own.copy_(read)
    return values
