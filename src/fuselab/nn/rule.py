"""Asks the dispatch heuristic of kernels/nn/rule.h whose kernel is to run, and why. It builds none of our kernels."""

import ctypes
import functools
import math
import os
import warnings
from enum import IntEnum
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fuselab.build import builds_tuned, libraries
from fuselab.nn.failures import warn
from fuselab.pytorch.gpu import capability_of

HALF_TYPES = (torch.bfloat16, torch.float16)
LEAST_FLOPS = 4e6  # of any product that is ours: kLeastFlopsOnCpu in rule.h
ANY_SIZE = 2**16  # stands for a size that is not known yet. The operator chooses again when it runs
# Three fp16 products beat one in fp32 only where the tensor cores are several times faster: not on consumer GPUs.
TRITON_CAPABILITIES = (80, 90, 100, 103)
EMULATING_CAPABILITIES = (100, 103)  # where cuBLAS has fp32 of its own on the tensor cores


class Kernels(IntEnum):
    """Which of our libraries a device gets. The values are those of rule.h."""

    CPU = 0
    HOPPER = 1
    TRITON = 2


def _size(size: Any, unknown: int = ANY_SIZE) -> int:
    return size if isinstance(size, int) else unknown


def _is_transposed(matrices: Tensor) -> bool:
    return _size(matrices.stride(-2)) == 1 and _size(matrices.stride(-1)) != 1


class Product(ctypes.Structure):
    """A product, as rule.h describes it."""

    _fields_ = (
        *((name, ctypes.c_double) for name in ("batch", "in_features", "out_features", "matrices", "copied")),
        *((name, ctypes.c_bool) for name in ("x_transposed", "weight_transposed", "indirect", "has_epilogue")),
        ("is_half", ctypes.c_bool),
    )

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, **more: Any) -> "Product":
        """Describes `x @ weight.mT`, for matrices or stacks of them. They may be fake, and their sizes symbolic."""
        is_half = x.dtype in HALF_TYPES
        unknown = 1 if is_half else ANY_SIZE  # a half type gains too little to risk a size that turns out small
        return cls(
            batch=_size(x.shape[-2], unknown),
            in_features=_size(x.shape[-1], unknown),
            out_features=_size(weight.shape[-2], unknown),
            is_half=is_half,
            matrices=_size(math.prod(x.shape[:-2])),
            x_transposed=_is_transposed(x),
            weight_transposed=_is_transposed(weight),
            **more,
        )


class Attention(ctypes.Structure):
    """A call of attention, as rule.h describes it."""

    _fields_ = (
        *((name, ctypes.c_double) for name in ("heads", "queries", "keys", "key_depth", "value_depth")),
        *((name, ctypes.c_bool) for name in ("has_dropout", "mask_wants_gradient")),
    )

    @classmethod
    def of(cls, query: Tensor, value: Tensor, **more: bool) -> "Attention":
        """Describes attention on tensors of [batch, heads, length, depth]."""
        return cls(
            heads=_size(query.shape[0] * query.shape[1], unknown=64),
            queries=_size(query.shape[2]),
            keys=_size(value.shape[2]),
            key_depth=_size(query.shape[3], unknown=64),
            value_depth=_size(value.shape[3], unknown=64),
            **more,
        )


def setting() -> str:
    """Returns the value of FUSELAB_KERNELS. The dispatcher reads it for itself, in kernels/nn/choice.h."""
    value = os.environ.get("FUSELAB_KERNELS") or "auto"
    if value not in ("auto", "always", "never"):
        raise ValueError(f"FUSELAB_KERNELS must be auto, always or never, not {value!r}")
    return value


# os.environ takes as long to miss a name as a tiny product takes to run.
_getenv = ctypes.PyDLL(None).getenv
_getenv.restype = ctypes.c_char_p


def is_too_small(x: Any, out_features: int) -> bool:
    """True if a layer's product is too small to be ours on any device. It is far quicker than the whole heuristic."""
    values = x.numel() if type(x) is Tensor else None  # which is a tensor under the JIT's tracer
    return type(values) is int and 2 * values * out_features < LEAST_FLOPS and not _getenv(b"FUSELAB_KERNELS")


@functools.cache
def kernels_of(device: torch.device) -> Kernels | None:
    """Names the kernels that suit a device, if any do."""
    if device.type == "cpu":
        return Kernels.CPU
    if device.type != "cuda" or torch.version.hip:
        return None
    capability = capability_of(device)
    if capability == 90 and builds_tuned(libraries.nvcc_version()):
        return Kernels.HOPPER
    has_triton = capability in TRITON_CAPABILITIES and find_spec("triton")
    if capability == 90:
        instead = "its slower Triton" if has_triton else "the plain"
        warnings.warn(
            f"fuselab.nn uses {instead} kernels, because it found no nvcc 12.5 or later. "
            "Install the CUDA toolkit, or set CUDA_HOME.",
            stacklevel=1,
        )
    return Kernels.TRITON if has_triton else None


def cublas_emulates(device: torch.device) -> bool:
    """True if `fp32_precision="bfx9"` gets cuBLAS's own emulation on that device."""
    return device.type == "cuda" and capability_of(device) in EMULATING_CAPABILITIES


@functools.cache
def library() -> ctypes.CDLL | None:
    """Builds and loads kernels/nn/rule.cpp, or warns that it cannot."""
    try:
        loaded = libraries.rule()
    except (RuntimeError, OSError) as error:
        warn("its own could not be built", error)
        return None
    for name in ("objection_to_product", "objection_to_attention", "objection_to_product_on_cpu"):
        getattr(loaded, name).restype = ctypes.c_char_p
    return loaded


def _precision_asked_for(device: torch.device) -> str:
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision


def objection(work: Product | Attention, device: torch.device) -> str | None:
    """Says why PyTorch's kernel is to do that work, or returns None if ours is."""
    wanted = setting()
    if wanted == "never":
        return "FUSELAB_KERNELS is never"
    kernels = kernels_of(device)
    if kernels is None:
        return "we have no kernels for this device"
    rule = library()
    if rule is None:
        return "our kernels cannot be built"
    always = ctypes.c_bool(wanted == "always")
    if isinstance(work, Attention):
        found = rule.objection_to_attention(ctypes.byref(work), kernels.value, always)
        return found and found.decode()
    precision = _precision_asked_for(device)
    is_cheaper = precision in ("tf32", "bf16") or (precision == "bfx9" and cublas_emulates(device))
    if is_cheaper and not work.is_half:
        return f"fp32_precision is {precision}"
    found = rule.objection_to_product(ctypes.byref(work), kernels.value, torch.get_num_threads(), always)
    return found and found.decode()


def takes_large_products(device: torch.device) -> bool:
    """True if a product without an epilogue can be ours on that device."""
    side = 48 * 128 * torch.get_num_threads()  # which the threads share evenly
    return not objection(Product(side, side, side, matrices=1), device)
