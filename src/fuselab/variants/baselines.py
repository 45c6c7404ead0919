"""What PyTorch offers without a custom kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]


def eager(model: nn.Module) -> Forward:
    return model


def eager_tf32(model: nn.Module) -> Forward:
    def forward(x: Tensor) -> Tensor:
        torch.set_float32_matmul_precision("high")
        try:
            return model(x)
        finally:
            torch.set_float32_matmul_precision("highest")  # the flag is global, and other variants share the process

    return forward


def _compile(model: nn.Module, **how: Any) -> Forward:
    def forward(x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile fell back to eager")
        return model(x)

    return torch.compile(forward, fullgraph=True, dynamic=False, **how)


def compiled(model: nn.Module) -> Forward:
    # Shapes are compiled side by side on a busy device. Without the cache of launch settings,
    # the timing worker picks them again on a quiet one.
    return _compile(model, options={"autotune_local_cache": False, "compile_threads": 1})


def autotuned(model: nn.Module) -> Forward:
    # Timing hides launch overhead already; CUDA graphs would only add a copy of x.
    return _compile(model, mode="max-autotune-no-cudagraphs")
