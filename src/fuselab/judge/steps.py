"""Runs a model one torch call at a time, so that a caller can watch or change each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuselab.judge.subject import Results, Setup
from fuselab.pytorch.state import copy_of
from fuselab.pytorch.tensors import cast, leaves, mapped, share_memory


@dataclass(frozen=True)
class Step:
    """One call of a torch function or of a tensor's method."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The function's name, which is the same for `a + b`, `a += b` and `torch.add`."""
        return getattr(self.function, "__name__", "").strip("_")

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def aliases(self, result: Tensor) -> bool:
        """True if the result is a view of an argument, or the argument itself."""
        return any(share_memory(result, argument) for argument in leaves((self.args, self.kwargs)))

    def in_type(self, dtype: torch.dtype) -> "Step":
        """The same call with all its real arguments in that type, as a global tensor of the model's may not be."""
        arguments = (*self.args, *self.kwargs.values())
        if not any(isinstance(x, Tensor) and x.is_floating_point() and x.dtype != dtype for x in arguments):
            return self
        args, kwargs = mapped(lambda x: cast(x, dtype, share=True), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)


class Stepping(TorchFunctionMode):
    """Hands each step to `take`, which must return its result."""

    def __init__(self, take: Callable[[Step], Any]) -> None:
        super().__init__()
        self.take = take

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.take(Step(func, args, kwargs or {}))


def converted(setup: Setup, dtype: torch.dtype) -> Setup:
    """Copies the model and the inputs into that type, so that a call may change them."""
    return Setup(setup.subject, copy_of(setup.model, dtype), mapped(lambda x: cast(x, dtype), setup.inputs))


def run(setup: Setup, dtype: torch.dtype, take: Callable[[Step], Any] = Step.__call__) -> Results:
    """Calls a model that is in `dtype`, and keeps each step in it, even where the model asks for another type."""

    def take_in_type(step: Step) -> Any:
        result = take(step.in_type(dtype))
        return cast(result, dtype, share=True) if isinstance(result, Tensor) else result

    with Stepping(take_in_type):
        output = setup.model(*setup.inputs)
    return setup.subject.results_of(setup.model, output)


def run_in_float64(setup: Setup) -> Results:
    """Calls a float64 copy of the model, and leaves the setup as it is."""
    return run(converted(setup, torch.float64), torch.float64)


def run_changing_values(setup: Setup, dtype: torch.dtype, change: Callable[[Tensor], object]) -> Results:
    """As `run`, with `change` applied in place to the inputs and to each new tensor of real numbers."""

    def take(step: Step) -> Any:
        result = step()
        if isinstance(result, Tensor) and result.dtype == dtype and not step.aliases(result):
            change(result)
        return result

    for x in leaves(setup.inputs):
        if x.is_floating_point():
            change(x)
    return run(setup, dtype, take)
