"""Loads the C++ dispatcher of kernels/nn, and a library of kernels for each device. What fails is left to PyTorch."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fuselab.build import libraries
from fuselab.nn import rule
from fuselab.nn.failures import warn

LAYERS = ("linear", "sigmoid_residual", "scale_batchnorm")
TENSORS = (Tensor, torch.nn.Parameter)


class _NoDispatcher:
    """Stands in for a dispatcher that could not be built. Each of its functions leaves the work to PyTorch."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


@functools.cache
def load() -> Any:
    """Builds and loads the dispatcher. Its functions return None where PyTorch is to compute the result."""
    global native
    found: Any = _NoDispatcher()
    try:
        if rule.library():  # or it has warned already
            found = libraries.dispatcher()
    except Exception as error:
        warn("its own could not be built", error)
    native = found
    return found


@functools.cache
def _has_dispatcher() -> bool:
    return libraries.has_dispatcher()


@functools.lru_cache(maxsize=4096)
def _is_worth_loading(name: str, values: int, shape: torch.Size, device: torch.device, setting: str, _: int) -> bool:
    """True if the dispatcher is built already, or that layer might be ours for an x of that many values.

    The last argument is the number of threads, which the answer depends on.
    """
    if setting == "never" or device.type not in ("cpu", "cuda") or not shape[1]:
        return False
    product = rule.Product(values // shape[1], shape[1], shape[0], matrices=1, has_epilogue=name != "linear")
    return _has_dispatcher() or not rule.objection(product, device)


def _load_and_call(name: str, x: Any, weight: Any, *rest: Any) -> Tensor | None:
    """Stands in for a layer's function of the dispatcher, which is not built until one of our kernels will run."""
    if type(x) not in TENSORS or type(weight) not in TENSORS or x.dtype is not torch.float32:
        return None
    shape = weight.shape
    if len(shape) != 2 or rule.is_too_small(x, shape[0]):
        return None
    values = x.numel()  # a tensor under the JIT's tracer
    if type(values) is int and _is_worth_loading(
        name, values, shape, x.device, rule.setting(), torch.get_num_threads()
    ):
        return getattr(load(), name)(x, weight, *rest)
    return None


# What the layers call. `load` replaces it with the dispatcher itself.
native: Any = SimpleNamespace(**{name: functools.partial(_load_and_call, name) for name in LAYERS})


def _has_run(operator: Callable[..., None], *args: Any) -> bool:
    """Calls the operator, and returns False if memory ran out. C++ could not tell that from other errors of Python."""
    try:
        operator(*args)
    except torch.OutOfMemoryError:
        return False
    return True


@functools.cache
def _triton_namespace() -> str:
    """Registers the Triton kernels as operators, which is how C++ calls them."""
    from fuselab.build import triton_operators

    for name in LAYERS:
        operator = getattr(triton_operators, name)
        arguments, _ = torch.library.infer_schema(operator, mutates_args="unknown").split(" -> ")
        torch.library.define(f"fuselab_triton::{name}", f"{arguments} -> bool")
        torch.library.impl(f"fuselab_triton::{name}", "cuda", functools.partial(_has_run, operator))
    return "fuselab_triton"


def _tried(device: torch.device, load_and_launch: Callable[[], str]) -> str | None:
    """Returns the namespace that `load_and_launch` does, or warns of its error.

    A toolkit that is too new for the driver shows only at a launch. That has a thread of its own, so that the caller's
    modes, transforms and CUDA graph do not see it.
    """
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(load_and_launch).result()
        except Exception as error:
            warn(f"its own do not work on {device}", error)
            return None


def _zeros(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=device)


@functools.cache
def library_for(device: torch.device) -> str | None:
    """Loads and tries the products of a device that has kernels, and returns the namespace of their operators."""
    is_triton = rule.kernels_of(device) is rule.Kernels.TRITON

    def load_and_launch() -> str:
        operators = libraries.operators("triton" if is_triton else "tuned", device)
        for side in (16, 256):
            x = _zeros(device, side, side)
            operators.linear("tuned", x, x, None, torch.empty_like(x))
        return _triton_namespace() if is_triton else operators.name

    return _tried(device, load_and_launch)


def attention_library_for(device: torch.device) -> str | None:
    """Loads and tries attention on a Hopper GPU, and returns the namespace of its operators."""

    def load_and_launch() -> str:
        operators = libraries.attention()
        x = _zeros(device, 1, 1, 64, 64)
        operators.forward(x, x, x, None, False, 1.0, False, False)
        return operators.name

    return _tried(device, load_and_launch)


def takes_epilogues(device: torch.device) -> bool:
    """Loads the device's GEMM, and returns True if a generated epilogue can run in it. None can in Triton's."""
    return rule.kernels_of(device) is not rule.Kernels.TRITON and bool(library_for(device))
