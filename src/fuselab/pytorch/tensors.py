"""Finds, converts and copies the tensors in any nest of tuples, lists and dicts."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fuselab.pytorch import private
from fuselab.pytorch.layout import copy_with_layout
from fuselab.verdicts import Precision

T = TypeVar("T")
DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}  # of the half classes


def leaves(tree: Any) -> list[Tensor]:
    """Lists the tensors in a nest of containers, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in private.tree_leaves(tree) if isinstance(leaf, Tensor)]


def mapped(change: Callable[[Tensor], Tensor], tree: T) -> T:
    """Rebuilds a nest of containers with each tensor replaced by what `change` makes of it."""
    return private.tree_map_only(Tensor, change, tree)


def share_memory(one: Tensor, other: Tensor) -> bool:
    """True if the two are views of one storage."""
    return one.layout == other.layout == torch.strided and one.untyped_storage() is other.untyped_storage()


def cast(tensor: Tensor, dtype: torch.dtype | None, *, share: bool = False) -> Tensor:
    """Copies a tensor, and converts it if it holds real numbers. With `share`, one of the right type is not copied."""
    return tensor.to(dtype if dtype and tensor.is_floating_point() else tensor.dtype, copy=not share)


def copy_inputs(inputs: T, dtype: torch.dtype | None = None) -> T:
    """Copies each tensor with its strides. Real numbers get `dtype`, if one is given."""
    return mapped(lambda x: copy_with_layout(x, dtype if x.is_floating_point() else None), inputs)


def replaced(tree: T, tensors: Mapping[int, Tensor]) -> T:
    """Rebuilds a nest of containers with other tensors at those places among its `leaves`."""
    places = itertools.count()
    return mapped(lambda x: tensors.get(next(places), x), tree)
