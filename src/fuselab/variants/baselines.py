"""Makes the variants that need no hand-picked kernel: torch.compile's, and `fuselab.nn.accelerate`."""

from typing import Any

import torch
from torch import nn

from fuselab.variants import Forward
from fuselab.verdicts.endings import Halt, Skipped

# Shapes are compiled side by side on a busy device. Without the cache of launch settings,
# the timing worker picks them again on a quiet one.
INDUCTOR_OPTIONS = {"autotune_local_cache": False, "compile_threads": 1}


def accelerated(model: nn.Module) -> Forward:
    """Puts each of a model's Linear layers on the tuned GEMM. It halts if there is none."""
    from fuselab.nn import accelerate

    if not any(type(layer) is nn.Linear for layer in model.modules()):
        cause = "The model has no torch.nn.Linear, so fuselab.nn.accelerate would leave it as it is."
        raise Halt(Skipped(cause))
    return accelerate(model)


def _compile(model: nn.Module, **how: Any) -> Forward:
    """Compiles a model for static shapes. A call raises if torch.compile has fallen back to eager."""

    def forward(*inputs: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile fell back to eager")
        return model(*inputs)

    return torch.compile(forward, dynamic=False, **how)


def compiled(model: nn.Module, *, fullgraph: bool = True) -> Forward:
    """Compiles a model with Inductor's default choices."""
    return _compile(model, fullgraph=fullgraph, options=dict(INDUCTOR_OPTIONS))


def on_our_back_end(model: nn.Module) -> Forward:
    """Compiles a model with fuselab's back end, which chooses its kernels as it would for a user."""
    from fuselab.nn.compiler import backend

    return _compile(model, backend=backend, options=dict(INDUCTOR_OPTIONS))


def autotuned(model: nn.Module, *, fullgraph: bool = True) -> Forward:
    """Compiles a model, and lets Inductor choose its kernels by timing them."""
    # Timing hides launch overhead already; CUDA graphs would only add a copy of x.
    return _compile(model, fullgraph=fullgraph, mode="max-autotune-no-cudagraphs")
