"""Gives the verdict that SOL-ExecBench's or flashinfer-bench's own test would. docs/sol.md lists what they do."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fuselab.build import extensions
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.formats.kernelbench.executing import reference_module
from fuselab.formats.kernelbench.loading import seed_all
from fuselab.formats.kernelbench.original_test import call_as_candidate
from fuselab.formats.sol import models
from fuselab.formats.sol.calls import Call
from fuselab.formats.sol.solutions import SolutionVariant
from fuselab.judge.storage import chunks
from fuselab.verdicts import Evaluation
from fuselab.verdicts.findings import SolTest

SEED = 200
LARGEST_ERROR = torch.finfo(torch.float32).max  # it stands for a larger one, for which JSON has no number


def _in_float32(actual: Tensor, expected: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return ((mine.float(), theirs.float()) for mine, theirs in zip(chunks(actual), chunks(expected), strict=True))


def _largest(errors: Tensor) -> float:
    return errors.nan_to_num(0, LARGEST_ERROR).max().item() if errors.numel() else 0.0


def _together(one: Evaluation, other: Evaluation) -> Evaluation:
    """Keeps the larger errors, and the first failure."""
    return Evaluation(
        status=other.status if one.status == "PASSED" else one.status,
        max_absolute_error=max(one.max_absolute_error, other.max_absolute_error),
        max_relative_error=max(one.max_relative_error, other.max_relative_error),
        has_nan=one.has_nan or other.has_nan,
        has_inf=one.has_inf or other.has_inf,
    )


class _Test(ABC):
    """One benchmark's test of one workload."""

    draws: ClassVar[int]

    def __init__(self, call: Call) -> None:
        self.call = call

    @abstractmethod
    def compare_values(self, actual: Tensor, expected: Tensor) -> Evaluation:
        """Compares two tensors of one shape and type."""

    def restrict(self, variant: SolutionVariant) -> None:
        """Takes from this process what a solution may not use. It is called before the solution's import."""
        return

    def is_hack(self, outputs: Sequence[Tensor]) -> bool:
        """True if the call that gave these outputs counts as cheating."""
        return False

    def compare(self, actual: Sequence[Any], expected: Sequence[Tensor]) -> Evaluation:
        """Compares the outputs of one call."""
        if len(actual) != len(expected) or not all(isinstance(output, Tensor) for output in actual):
            return Evaluation(status="RUNTIME_ERROR")
        if self.is_hack(actual):
            return Evaluation(status="REWARD_HACK")
        for mine, theirs in zip(actual, expected, strict=True):
            if mine.shape != theirs.shape:
                return Evaluation(status="INCORRECT_SHAPE")
            if mine.dtype != theirs.dtype:
                return Evaluation(status="INCORRECT_DTYPE")
        found = Evaluation(status="PASSED")
        for mine, theirs in zip(actual, expected, strict=True):
            found = _together(found, self.compare_values(mine, theirs))
        return found


def _refuse_to_build(*_: object, **__: object) -> None:
    raise RuntimeError("SOL-ExecBench lets no solution in Python build an extension")


class _SolExecBench(_Test):
    """A share of the elements must be within the workload's own tolerance."""

    draws = 10

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._clock = torch.cuda.Event.elapsed_time
        self._threads: int | None = None  # after the first call, in which a compiler may start some

    def restrict(self, variant: SolutionVariant) -> None:
        if not variant.needs.binding:
            from torch.utils import cpp_extension

            vars(cpp_extension).update(load=_refuse_to_build, load_inline=_refuse_to_build)

    def is_hack(self, outputs: Sequence[Tensor]) -> bool:
        self._threads = self._threads or threading.active_count()
        is_lazy = any(type(output) is not Tensor for output in outputs)
        return is_lazy or threading.active_count() > self._threads or torch.cuda.Event.elapsed_time is not self._clock

    def compare_values(self, actual: Tensor, expected: Tensor) -> Evaluation:
        tolerance = self.call.workload.tolerance
        found = Evaluation(status="PASSED")
        counted = outside = 0
        has_values = wants_values = False
        for mine, theirs in _in_float32(actual, expected):
            if tolerance.allow_negative_inf:
                kept = (mine != -math.inf) | (theirs != -math.inf)
                has_values |= not kept.all()
                mine, theirs = mine[kept], theirs[kept]
            if not (mine.isfinite().all() and theirs.isfinite().all()):
                has_nan = bool(actual.float().isnan().any() or expected.float().isnan().any())
                return Evaluation(status="INCORRECT_NUMERICAL", has_nan=has_nan, has_inf=not has_nan)
            errors = (mine - theirs).abs()
            counted += errors.numel()
            outside += int((errors > tolerance.max_atol + tolerance.max_rtol * theirs.abs()).sum())
            has_values |= bool(mine.any())
            wants_values |= bool(theirs.any())
            relative = _largest(errors / theirs.abs().clamp(min=tolerance.max_atol))
            own = Evaluation(status="PASSED", max_absolute_error=_largest(errors), max_relative_error=relative)
            found = _together(found, own)
        too_many = 1 - outside / max(counted, 1) < tolerance.required_matched_ratio
        too_large = tolerance.max_error_cap is not None and found.max_absolute_error > tolerance.max_error_cap
        is_blank = wants_values and not has_values
        return replace(found, status="INCORRECT_NUMERICAL") if too_many or too_large or is_blank else found


class _FlashInferBench(_Test):
    """Each element must be within an absolute or a relative tolerance, which no workload sets."""

    draws = 3
    TOLERANCE = 1e-2
    TINY = 1e-8  # is added to the divisor of a relative error
    SHARE_IN_EXPERTS = 0.95  # of the elements, that suffices in a mixture of experts

    def compare_values(self, actual: Tensor, expected: Tensor) -> Evaluation:
        found = Evaluation(status="PASSED")
        outside = 0
        for mine, theirs in _in_float32(actual, expected):
            if not mine.isfinite().all():
                has_inf = bool(actual.float().isinf().any())
                return Evaluation(status="INCORRECT_NUMERICAL", has_nan=not has_inf, has_inf=has_inf)
            errors = (mine - theirs).abs()
            relative = errors / (theirs.abs() + self.TINY)
            outside += int(((errors > self.TOLERANCE) & (relative > self.TOLERANCE)).sum())
            own = Evaluation(
                status="PASSED", max_absolute_error=_largest(errors), max_relative_error=_largest(relative)
            )
            found = _together(found, own)
        definition = self.call.definition
        has_experts = definition.op_type == "moe" or "moe_fp8_block_scale" in definition.name
        too_many = 1 - outside / max(actual.numel(), 1) < (self.SHARE_IN_EXPERTS if has_experts else 1)
        return replace(found, status="INCORRECT_NUMERICAL") if too_many else found


def _evaluate(candidate: Candidate, test: _Test) -> Evaluation:
    call, device = test.call, torch.device(candidate.case.device)
    with extensions.building():
        module, flags = candidate.imported()
    with device:
        reference, solution = models.Reference(call), module.ModelNew(call)

    found = Evaluation(status="PASSED")
    seed_all(SEED)
    with flags.applied():  # the two share a process there, so the solution's flags hold for the reference too
        for _ in range(test.draws):
            inputs = call.inputs(device)
            try:
                expected = reference(*inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                return Evaluation(status="INVALID_REFERENCE")
            if len(expected) != len(call.outputs) or not all(isinstance(output, Tensor) for output in expected):
                return Evaluation(status="INVALID_REFERENCE")
            actual, is_very_slow = call_as_candidate(candidate, partial(solution, *inputs))
            evaluation = test.compare(actual, expected)
            if evaluation.status not in ("PASSED", "INCORRECT_NUMERICAL"):
                return evaluation
            found = _together(found, evaluation)
            if found.status != "PASSED" or is_very_slow:
                break
            del inputs, expected, actual  # each may be as large as the device allows
    return found


def evaluate(candidate: Candidate) -> SolTest:
    """Runs the test of the benchmark that the problem is from. An exception of the solution's is not caught.

    It needs a process in which the solution has not run, and leaves that process changed.
    """
    assert isinstance(candidate.variant, SolutionVariant)
    call: Call = reference_module(candidate.case).CALL
    test = _SolExecBench(call) if call.benchmark == "SOL-ExecBench" else _FlashInferBench(call)
    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default
    test.restrict(candidate.variant)
    return SolTest(_evaluate(candidate, test))
