"""Runs a model one torch call at a time, so that a caller can watch or change each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuselab.reference.tensors import Problem, cast, copy_of, leaves, mapped, results_of, share_memory

MATRIX_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum")


@dataclass(frozen=True)
class Step:
    number: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The same for `a + b`, `a += b` and `torch.add`."""
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def multiplies_matrices(self) -> bool:
        return self.name in MATRIX_PRODUCTS or self.name.startswith("conv")

    def __call__(self, *first: Any, **changed: Any) -> Any:
        """Takes the step, with other values for its first arguments or for named ones."""
        return self.function(*first, *self.args[len(first) :], **self.kwargs | changed)

    def aliases(self, result: Tensor) -> bool:
        """Whether the result is a view of an argument, or the argument itself."""
        return any(share_memory(result, argument) for argument in leaves((self.args, self.kwargs)))


class _Stepping(TorchFunctionMode):
    def __init__(self, take: Callable[[Step], Any]) -> None:
        super().__init__()
        self.take, self.taken = take, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.taken += 1
        return self.take(Step(self.taken, func, args, kwargs or {}))


def converted(problem: Problem, dtype: torch.dtype) -> Problem:
    """A copy, which a call may change."""
    return problem._replace(
        model=copy_of(problem.model, dtype), inputs=mapped(lambda x: cast(x, dtype), problem.inputs)
    )


def run(problem: Problem, dtype: torch.dtype | None, take: Callable[[Step], Any] = Step.__call__) -> dict[str, Tensor]:
    """`problem` is already in `dtype`. So is each step's result, even where the model asks for another type."""

    def is_of_another_type(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype

    def take_in_type(step: Step) -> Any:
        if dtype and any(map(is_of_another_type, (*step.args, *step.kwargs.values()))):  # as a global tensor may be
            args, kwargs = mapped(lambda x: cast(x, dtype, share=True), (step.args, step.kwargs))
            step = replace(step, args=args, kwargs=kwargs)
        result = take(step)
        return cast(result, dtype, share=True) if isinstance(result, Tensor) else result

    with _Stepping(take_in_type):
        output = problem.model(*problem.inputs)
    return results_of(problem.model, output)


def run_changing_values(problem: Problem, dtype: torch.dtype, change: Callable[[Tensor], object]) -> dict[str, Tensor]:
    """`change` works in place, on the inputs and on each new tensor of real numbers that a step makes."""

    def take(step: Step) -> Any:
        result = step()
        if isinstance(result, Tensor) and result.dtype == dtype and not step.aliases(result):
            change(result)
        return result

    for x in leaves(problem.inputs):
        if x.is_floating_point():
            change(x)
    return run(problem, dtype, take)
