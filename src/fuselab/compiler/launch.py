"""Builds programs into kernels, and puts a GEMM and its epilogue together in each of the three ways."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fuselab.build import libraries
from fuselab.compiler import nodes
from fuselab.compiler.program import Program, Z
from fuselab.compiler.source import translation_unit
from fuselab.compiler.unfused import passes_of

# From x, the [out, in] weight, the bias and the program's operands, to y and the program's further results.
Run = Callable[..., list[Tensor]]


@functools.cache
def _launchers(
    programs: tuple[Program, ...], gemm: str | None, library: str, device: torch.device
) -> dict[Program, int]:
    """Their addresses, from one build. The tuned CUDA kernel takes 20 s for each, so those build side by side."""
    distinct, cuda = list(dict.fromkeys(programs)), device.type == "cuda"
    if not distinct:
        return {}
    libraries.operators(library, device)

    def addresses(group: list[Program]) -> list[int]:
        loaded = ctypes.CDLL(str(libraries.generated(translation_unit(group, gemm, cuda), library, device)))
        return [ctypes.cast(loaded[f"launch_{number}"], ctypes.c_void_p).value or 0 for number in range(len(group))]

    groups = [[one] for one in distinct] if cuda and gemm in ("tuned", "transposed") else [distinct]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return dict(zip(distinct, itertools.chain(*threads.map(addresses, groups)), strict=True))


def _further_results(program: Program, y: Tensor) -> list[Tensor]:
    return [y.new_empty(shape, dtype=nodes.DTYPES[kind]) for shape, kind in program.further_results(*y.shape)]


def _readable(x: Tensor, weight: Tensor, bias: Tensor | None, gemm: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Only the tuned GEMM reads a transposed operand where it lies."""
    if not (x.is_contiguous() or (gemm in ("tuned", "transposed") and x.t().is_contiguous())):
        x = x.contiguous()
    return x, weight if gemm == "transposed" else weight.contiguous(), bias if bias is None else bias.contiguous()


def reads_transposed(weight: Tensor) -> bool:
    """TMA needs its lines to start on 16-byte boundaries."""
    aligned = weight.is_cpu or all(nodes.equal(size % 4, 0) for size in (weight.shape[0], weight.storage_offset()))
    return aligned and nodes.is_transposed(weight)


def inside(programs: Sequence[Program], gemm: str, library: str, device: torch.device) -> list[Run]:
    """Each epilogue runs in the GEMM's own kernel. `gemm="transposed"` is for a weight that `reads_transposed`."""
    launchers, call = (
        _launchers(tuple(programs), gemm, library, device),
        libraries.operators(library, device).traced_gemm.default,
    )

    def run(program: Program, launcher: int, x: Tensor, weight: Tensor, bias: Any, *operands: Tensor) -> list[Tensor]:
        results = _further_results(program, y := x.new_empty(x.shape[0], weight.shape[0]))
        call(launcher, *_readable(x, weight, bias, gemm), y, [operand.contiguous() for operand in operands], results)
        return [y, *results]

    return [functools.partial(run, program, launchers[program]) for program in programs]


def after(
    programs: Sequence[Program], gemm: str | None, library: str, device: torch.device, *, fused: bool
) -> list[Run]:
    """Each epilogue follows its GEMM, as one pass or as a pass a step. No `gemm` is PyTorch's."""
    plans = [passes_of(program, fused=fused) for program in programs]
    launchers = _launchers(tuple(one for plan in plans for one in plan), None, library, device)
    operators = libraries.operators(library, device)

    def run(whole: Program, plan: Any, x: Tensor, weight: Tensor, bias: Any, *operands: Tensor) -> list[Tensor]:
        z = x.new_empty(len(x), len(weight)) if gemm else functional.linear(x, weight, bias).contiguous()
        if gemm:
            operators.linear(gemm, *_readable(x, weight, bias, gemm), z)
        known = {Z: z} | {value.name: given.contiguous() for value, given in zip(whole.operands, operands, strict=True)}
        statistics: list[Tensor] = []
        for one, launcher in plan:
            source = known[one.source]
            y = source if fused or not one.computes else torch.empty_like(source)
            results = _further_results(one, y)
            operators.traced_pass(launcher, source, y, [known[value.name] for value in one.operands], results)
            known |= {one.result: y, **dict(zip(one.saved, results, strict=False))}
            statistics = results[len(one.saved) :]
        return [known[name] for name in (whole.result, *whole.saved)] + statistics

    return [
        functools.partial(run, p, [(one, launchers[one]) for one in plan])
        for p, plan in zip(programs, plans, strict=True)
    ]
