"""Copies and changes a tensor without losing its strides and its offset.

torch's own copies make a sliced or an expanded tensor dense, which would hide a kernel that ignores strides.
"""

import torch
from torch import Tensor


def is_plain(x: Tensor) -> bool:
    """True if an ordinary copy has the same layout: the tensor fills its memory from the start, or has no strides."""
    if x.layout != torch.strided or x.is_nested or not x.numel():
        return True
    if x.storage_offset():
        return False
    if x.is_contiguous():  # as most are
        return True
    outermost_first = sorted(range(x.dim()), key=x.stride, reverse=True)
    return x.permute(outermost_first).is_contiguous()


def may_overlap(x: Tensor) -> bool:
    """True unless each element is sure to have an address of its own, as it has not in an expanded tensor."""
    if is_plain(x):
        return False
    reach = 0  # of the dimensions so far, from the innermost out
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def memory_of(x: Tensor) -> Tensor:
    """A view that holds each of the tensor's elements once, with whatever lies between them.

    An elementwise change to it changes the tensor alike, even where the tensor's elements overlap.
    """
    if is_plain(x):
        return x
    last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1,), (1,), 0)


def copy_with_layout(x: Tensor, dtype: torch.dtype | None = None, device: str | None = None) -> Tensor:
    """Copies a tensor with its strides, its offset and the values between its elements."""
    memory = memory_of(x).to(device=device, dtype=dtype, copy=True)
    if is_plain(x):
        return memory
    # A kernel that takes an expanded tensor to be dense should give a wrong result, and not read past its memory.
    if len(memory) < x.storage_offset() + x.numel():
        memory = torch.cat([memory, memory.new_zeros(x.storage_offset() + x.numel() - len(memory))])
    return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def overwrite(target: Tensor, values: Tensor) -> None:
    """Copies values into a tensor, bypassing its version counter. With equal layouts the elements may overlap."""
    if is_plain(target) or _layout(target) != _layout(values):
        target.data.copy_(values)
    else:
        memory_of(target.data).copy_(memory_of(values))


def _layout(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.storage_offset()


def is_row_major(x: Tensor) -> bool:
    """True if a kernel that takes the tensor's pointer and shape alone would read it rightly."""
    return x.layout != torch.strided or x.is_nested or x.is_contiguous()
