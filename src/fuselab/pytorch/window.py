"""Memory that two processes both map, through which one hands tensors to the other without leaving the device."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselab.sealed import sealed_memory

BYTES = {"cpu": 2**24, "cuda": 2**27}
WIDENING = 8  # times as many, in a wide window. Each page costs a request, and on a GPU two changes of context
# As in cuda.h.
PINNED, ON_A_DEVICE, AS_DESCRIPTOR, READ_WRITE, SUPPORTS_DESCRIPTORS = 1, 1, 1, 3, 103
Wide = ctypes.c_uint64  # a size, a handle, an address, or flags


def _driver(function: str, *arguments: Any) -> None:
    """Calls a function of the CUDA driver."""
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} failed with the CUDA driver's error {status}")


def _can_be_shared(device: torch.device) -> bool:
    """True for a GPU whose memory another process can map by a descriptor. It makes the GPU's context current."""
    if device.type != "cuda" or torch.version.hip:
        return False
    torch.zeros(1, device=device)
    answer = ctypes.c_int()
    _driver("cuDeviceGetAttribute", ctypes.byref(answer), SUPPORTS_DESCRIPTORS, device.index)
    return bool(answer.value)


def _size(kind: str, *, wide: bool) -> int:
    return BYTES[kind] * (WIDENING if wide else 1)


def _mapped_on_gpu(handle: Wide, size: Wide, device: torch.device) -> Tensor:
    address = Wide()
    _driver("cuMemAddressReserve", ctypes.byref(address), size, Wide(0), Wide(0), Wide(0))
    _driver("cuMemMap", address, size, Wide(0), handle, Wide(0))
    access = (ctypes.c_int * 3)(ON_A_DEVICE, device.index, READ_WRITE)  # a CUmemAccessDesc
    _driver("cuMemSetAccess", address, size, access, Wide(1))
    layout = {"shape": (size.value,), "typestr": "|u1", "data": (address.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=device)


def _mapped_on_host(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> Tensor:
    """Gives a tensor's elements in row-major order, as bytes. For a contiguous tensor that is a view."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8) if len(flat) < 2 else flat.contiguous().view(torch.uint8)


class _Piece(NamedTuple):
    """A part of one tensor's bytes, and the part of the window that it passes through."""

    own: Tensor
    shared: Tensor


@dataclass(frozen=True)
class Window:
    """One mapping of the shared memory. It lasts as long as the process.

    The tensors' bytes are laid end to end, and pass through it a page at a time: the writer fills a page, and then the
    reader empties it.
    """

    memory: Tensor

    @classmethod
    def create(cls, device: torch.device, *, wide: bool = False) -> tuple["Window", int]:
        """Allocates one, and gives the descriptor by which another process opens it. That cannot take it away."""
        if not _can_be_shared(device):
            descriptor = sealed_memory(_size("cpu", wide=wide))
            return cls(_mapped_on_host(descriptor)), descriptor
        handle = Wide()
        size = Wide(_size("cuda", wide=wide))
        exported = ctypes.c_int()
        properties = (ctypes.c_int * 8)(PINNED, AS_DESCRIPTOR, ON_A_DEVICE, device.index)  # a CUmemAllocationProp
        _driver("cuMemCreate", ctypes.byref(handle), size, properties, Wide(0))
        _driver("cuMemExportToShareableHandle", ctypes.byref(exported), handle, AS_DESCRIPTOR, Wide(0))
        return cls(_mapped_on_gpu(handle, size, device)), exported.value

    @classmethod
    def open(cls, descriptor: int, device: torch.device, *, wide: bool = False) -> "Window":
        """Maps the one that another process has created."""
        if not _can_be_shared(device):
            return cls(_mapped_on_host(descriptor))
        handle = Wide()
        _driver("cuMemImportFromShareableHandle", ctypes.byref(handle), ctypes.c_void_p(descriptor), AS_DESCRIPTOR)
        return cls(_mapped_on_gpu(handle, Wide(_size("cuda", wide=wide)), device))

    def pages_for(self, parts: Sequence[Tensor]) -> int:
        """Counts the pages that those tensors of bytes take."""
        return -(-sum(map(len, parts)) // len(self.memory))

    def _pieces(self, parts: Sequence[Tensor], page: int) -> Iterator[_Piece]:
        start = -page * len(self.memory)  # of the part, from the start of the page
        for part in parts:
            first, last = max(start, 0), min(start + len(part), len(self.memory))
            if first < last:
                yield _Piece(part[first - start : last - start], self.memory[first:last])
            start += len(part)

    def _wait(self) -> None:
        if self.memory.is_cuda:
            torch.cuda.current_stream(self.memory.device).synchronize()

    def fill(self, parts: Sequence[Tensor], page: int) -> None:
        """Writes that page of those tensors of bytes."""
        for piece in self._pieces(parts, page):
            piece.shared.copy_(piece.own)
        self._wait()

    def empty_into(self, parts: Sequence[Tensor], page: int) -> None:
        """Reads that page into those tensors of bytes."""
        for piece in self._pieces(parts, page):
            piece.own.copy_(piece.shared)
        self._wait()
