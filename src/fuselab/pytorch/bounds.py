"""Checks the arguments of operators that do not fail cleanly, since a probe or a mistake can put them out of range.

BatchNorm would write past its running statistics. The others assert on a GPU, which ends the process's CUDA context.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves

ALONG_A_DIMENSION = ("gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy")


def _ranges(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Yields the arguments whose values are bounded, each with the least and the largest that it may hold."""
    if name in ALONG_A_DIMENSION and args[0].dim():
        yield args[2], 0, args[0].shape[args[1]] - 1
    elif name == "embedding":
        yield args[1], 0, len(args[0]) - 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores, labels, ignored = args[0], args[1], args[4]
        classes = scores.shape[1] if scores.dim() > 1 else len(scores)
        yield labels[labels != ignored], 0, classes - 1
    elif name == "binary_cross_entropy":
        yield from ((values, 0, 1) for values in args[:2])
    elif name in ("index", "index_put"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[dim], args[0].shape[dim] - 1
            dim += index.dim() if is_mask else 1


def check(name: str, args: Sequence[Any]) -> None:
    """Raises ValueError unless the operator of that name can safely take these arguments."""
    if name == "native_batch_norm" and any(len(x) != args[0].shape[1] for x in leaves(args[1:5])):
        raise ValueError("the channels do not fit")
    if not all(((least <= values) & (values <= most)).all() for values, least, most in _ranges(name, args)):
        raise ValueError(f"an argument of {name} is out of range")


class _Checking(private.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check(func.overloadpacket.__name__.strip("_"), args)
        return func(*args, **(kwargs or {}))


def checked(device: str) -> AbstractContextManager[object]:
    """Checks every operator that runs within it. On a CPU, PyTorch checks indices itself."""
    return nullcontext() if device == "cpu" else _Checking()
