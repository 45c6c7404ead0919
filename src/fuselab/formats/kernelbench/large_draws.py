"""Draws a large model's weights on the host with several threads. One thread takes seconds for each gigabyte."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fuselab.pytorch import private

aten = torch.ops.aten
LARGE = 2**26  # elements
PIECES = 8
FILLS = (aten.uniform_.default, aten.normal_.default)
FACTORIES = {aten.rand.default: aten.uniform_.default, aten.randn.default: aten.normal_.default}  # with their fills


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > LARGE and tensor.is_contiguous()


def _fill(tensor: Tensor, fill: Any, parameters: tuple[float, ...]) -> Tensor:
    """Fills each piece of a tensor from a generator of its own. torch's generator gives those their seeds."""
    pieces = tensor.detach().view(-1).tensor_split(PIECES)
    seeds = torch.randint(2**32, (PIECES,), device="cpu").tolist()

    def draw(piece: Tensor, seed: int) -> None:
        with torch.no_grad():
            fill(piece, *parameters, generator=torch.Generator().manual_seed(seed))

    with ThreadPoolExecutor(PIECES) as threads:
        list(threads.map(draw, pieces, seeds))
    return tensor


class InPieces(private.DispatchMode):
    """Within this, a large tensor on the host gets other values of the same distribution, and gets them sooner.

    They still follow from the seed and from the draws before, so two models that draw alike are equal.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES and _is_large(blank := torch.empty(*args, **kwargs)):
            return _fill(blank, FACTORIES[func], ())
        if func in FILLS and _is_large(args[0]) and not kwargs.get("generator"):
            return _fill(args[0], func, args[1:])
        return func(*args, **kwargs)
