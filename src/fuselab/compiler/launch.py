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
from fuselab.compiler.program import HALF_TYPES, Program, Type, Z
from fuselab.compiler.source import translation_unit
from fuselab.compiler.unfused import passes_of

# From x, the [out, in] weight, the bias and the program's operands and buffers, to y and the program's further results.
Launch = Callable[..., list[Tensor]]
TUNED_GEMMS = ("tuned", "transposed")


@functools.cache
def _launchers(
    programs: tuple[Program, ...], gemm: str | None, library: str, device: torch.device
) -> dict[Program, int]:
    """Builds and loads the programs, and returns the address of each one's launcher."""
    distinct = list(dict.fromkeys(programs))
    if not distinct:
        return {}
    libraries.operators(library, device)  # built first, since the threads below all link to it
    cuda = device.type == "cuda"

    def addresses(group: list[Program]) -> list[int]:
        binary = libraries.generated(translation_unit(group, gemm, cuda=cuda), library, device)
        loaded = ctypes.CDLL(str(binary))
        return [ctypes.cast(loaded[f"launch_{number}"], ctypes.c_void_p).value or 0 for number in range(len(group))]

    # The tuned CUDA kernel takes 20 s for each program, so those build side by side.
    groups = [[program] for program in distinct] if cuda and gemm in TUNED_GEMMS else [distinct]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return dict(zip(distinct, itertools.chain(*threads.map(addresses, groups)), strict=True))


def _new_y(program: Program, like: Tensor, columns: int) -> Tensor:
    """Allocates y for a z with that many columns, and the rows of `like`."""
    return like.new_empty(like.shape[0], columns // program.sides, dtype=nodes.DTYPES[program.element])


def _further_results(program: Program, like: Tensor, columns: int) -> list[Tensor]:
    """Allocates the tensors that the program writes beside that y."""
    further = program.further_results(like.shape[0], columns // program.sides)
    return [like.new_empty(shape, dtype=nodes.DTYPES[kind]) for shape, kind in further]


def _readable(x: Tensor, weight: Tensor, bias: Tensor | None, gemm: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Copies each operand that this GEMM cannot read where it lies. Only the tuned one reads a transposed one."""
    if not (x.is_contiguous() or (gemm in TUNED_GEMMS and x.t().is_contiguous())):
        x = x.contiguous()
    if not (weight.is_contiguous() or gemm == "transposed"):
        weight = weight.contiguous()
    if not (bias is None or bias.is_contiguous()):
        bias = bias.contiguous()
    return x, weight, bias


def reads_transposed(weight: Tensor) -> bool:
    """True if the weight lies as [in, out] in memory, and the tuned GEMM can read it so."""
    # TMA needs its lines to start on 16-byte boundaries, and in a half type a gate's second side too.
    unit = 4 if weight.dtype == torch.float32 else 16
    aligned = weight.is_cpu or all(nodes.equal(size % unit, 0) for size in (weight.shape[0], weight.storage_offset()))
    return aligned and nodes.is_transposed(weight)


def fits_inside(program: Program, gemm: str | None, device: torch.device) -> bool:
    """True if that GEMM can run the epilogue. A GPU's manual fp32 ones take no gate, which then follows as one pass."""
    return program.gate == "kNone" or gemm in TUNED_GEMMS or device.type != "cuda" or program.element in HALF_TYPES


def _calling(traced_gemm: Any, launcher: int, program: Program, gemm: str) -> Launch:
    """Makes the function that calls one launcher. A small product takes microseconds, so it works little out itself."""
    sides = program.sides
    operand_count = len(program.operands)
    has_results = bool(program.further_results(1, 1))

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *tensors: Tensor) -> list[Tensor]:
        results = _further_results(program, x, weight.shape[0]) if has_results else []
        x, weight, bias = _readable(x, weight, bias, gemm)
        written = results or tensors[operand_count:]
        return [traced_gemm(launcher, sides, x, weight, bias, tensors[:operand_count], written), *results]

    return run


def inside(programs: Sequence[Program], gemm: str, library: str, device: torch.device) -> list[Launch]:
    """Builds each epilogue into the GEMM's own kernel. `gemm="transposed"` is for a weight that `reads_transposed`."""
    launchers = _launchers(tuple(programs), gemm, library, device)
    call = libraries.operators(library, device).traced_gemm.default

    return [_calling(call, launchers[program], program, gemm) for program in programs]


def _plain(gemm: str | None, element: Type, library: str, device: torch.device) -> Callable[..., Tensor]:
    """Makes a function from x, the weight and the bias to z, on that GEMM or on PyTorch's."""
    if not gemm:
        return lambda *operands: functional.linear(*operands).contiguous()
    if element in HALF_TYPES:  # a library has only fp32 kernels
        (without_steps,) = inside([Program(element=element)], gemm, library, device)
        return lambda *operands: without_steps(*operands)[0]
    linear = libraries.operators(library, device).linear

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        z = x.new_empty(len(x), len(weight))
        linear("tuned" if gemm in TUNED_GEMMS else gemm, *_readable(x, weight, bias, gemm), z)
        return z

    return run


def after(
    programs: Sequence[Program], gemm: str | None, library: str, device: torch.device, *, fused: bool
) -> list[Launch]:
    """Builds each epilogue to follow its GEMM, as one pass or as a pass a step. With no `gemm`, that is PyTorch's."""
    plans = [passes_of(program, fused=fused) for program in programs]
    launchers = _launchers(tuple(part for plan in plans for part in plan), None, library, device)
    traced_pass = libraries.operators(library, device).traced_pass
    product = _plain(gemm, programs[0].element, library, device)

    def run(whole: Program, plan: Any, x: Tensor, weight: Tensor, bias: Any, *tensors: Tensor) -> list[Tensor]:
        z = product(x, weight, bias)
        operands, buffers = tensors[: len(whole.operands)], tensors[len(whole.operands) :]
        known = {Z: z} | {value.name: given for value, given in zip(whole.operands, operands, strict=True)}
        statistics: list[Tensor] = []
        for part, launcher in plan:
            source = known[part.source]
            in_place = part.sides == 1 and (fused or not part.computes)
            y = source if in_place else _new_y(part, source, source.shape[1])
            results = _further_results(part, source, source.shape[1])
            read = [known[value.name] for value in part.operands]
            traced_pass(launcher, part.sides, source, y, read, buffers if part.normalisation else results)
            known[part.result] = y
            known.update(zip(part.saved, results, strict=False))
            statistics = results[len(part.saved) :]
        return [known[name] for name in (whole.result, *whole.saved)] + statistics

    return [
        functools.partial(run, program, [(part, launchers[part]) for part in plan])
        for program, plan in zip(programs, plans, strict=True)
    ]


def batched(gemm: str | None, element: Type, library: str, device: torch.device) -> Launch:
    """Makes a batched product of that GEMM, or of PyTorch's.

    Only the tuned library takes a whole stack at once, and only in fp32. In a half type it leaves one to PyTorch.
    """
    operators = libraries.operators(library, device)
    if library == "tuned" and element in HALF_TYPES:
        gemm = None
    product = _plain(gemm, element, library, device)

    def run(left: Tensor, right: Tensor) -> list[Tensor]:
        if not gemm:
            return [torch.bmm(left, right)]
        if library != "tuned":
            pairs = zip(left.contiguous(), right.mT.contiguous(), strict=True)
            return [torch.stack([product(x, weight, None) for x, weight in pairs])]
        ys = left.new_empty(*left.shape[:2], right.shape[2])
        operators.batched(left, right.mT, ys)
        return [ys]

    return run
