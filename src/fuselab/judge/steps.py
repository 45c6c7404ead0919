"""Runs a model one torch call at a time, so that a caller can watch or change each."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuselab.judge.passes import Results
from fuselab.judge.subject import Setup
from fuselab.pytorch.state import copy_of
from fuselab.pytorch.tensors import DTYPES, cast, leaves, mapped, share_memory

EXTREMES = re.compile(r"^(a|arg|f)?(max|min)(imum)?$|max_pool")
KINKS = re.compile(r"relu|^s?elu$|^hard|shrink|threshold|^cl(amp|ip)|^abs|^l1|^(topk|sort|median|[gl][te])$")
CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}  # a tensor's methods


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

    @property
    def works_in_place(self) -> bool:
        return bool(re.fullmatch(r".*[^_]_", self.function.__name__) or self.kwargs.get("inplace"))

    @property
    def picks_an_extreme(self) -> bool:
        return bool(EXTREMES.search(self.name))

    @property
    def has_kink(self) -> bool:
        """True if its derivative jumps at some values, or if it compares them."""
        return self.picks_an_extreme or bool(KINKS.search(self.name))

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def without_casts_to(self, narrow: Collection[torch.dtype], dtype: torch.dtype) -> "Step":
        """The same call with `dtype` wherever it asks for one of the narrow types."""
        if CASTS.get(getattr(self.function, "__name__", "")) in narrow:  # `name` would also match `__float__`
            return Step(Tensor.to, (self.args[0], dtype), {})
        if self.name == "view":  # it reads the bits as another type
            return self

        def widened(value: Any) -> Any:
            return dtype if isinstance(value, torch.dtype) and value in narrow else value

        kwargs = {key: widened(value) for key, value in self.kwargs.items()}
        return Step(self.function, tuple(map(widened, self.args)), kwargs)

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


def call(setup: Setup, take: Callable[[Step], Any]) -> Any:
    """Calls the model, and hands each step of its forward pass to `take`."""

    def forward(*inputs: Any, **keywords: Any) -> Any:
        with Stepping(take):
            return setup.model(*inputs, **keywords)

    return setup.call(forward)


def run(setup: Setup, dtype: torch.dtype, take: Callable[[Step], Any] = Step.__call__) -> Results:
    """Calls a model that is in `dtype`, and keeps each step in it, even where the model asks for another type.

    A cast to fp32, or to the subject's own type, is how the model happens to be computed, and is left out. A cast to
    any other type is meant to round, and does.
    """
    incidental = {torch.float32, DTYPES.get(setup.subject.precision, torch.float32)}

    def take_in_type(step: Step) -> Any:
        result = take(step.without_casts_to(incidental, dtype).in_type(dtype))
        return cast(result, dtype, share=True) if isinstance(result, Tensor) else result

    return setup.subject.results_of(setup.model, call(setup, take_in_type))


def run_in_float64(setup: Setup) -> Results:
    """Calls a float64 copy of the model, and leaves the setup as it is."""
    return run(converted(setup, torch.float64), torch.float64)


def run_changing_values(setup: Setup, dtype: torch.dtype, change: Callable[[Tensor], object]) -> Results:
    """As `run`, with `change` applied in place to the inputs, each new tensor of real numbers, and its gradient."""

    def changed(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        copy = gradient.clone(memory_format=torch.contiguous_format)
        change(copy)
        return copy

    def take(step: Step) -> Any:
        result = step()
        if isinstance(result, Tensor) and result.dtype == dtype and not step.aliases(result):
            change(result.data)
            if result.requires_grad:
                result.register_hook(changed)
        return result

    for x in leaves(setup.inputs):
        if x.is_floating_point():
            change(x)
    return run(setup, dtype, take)
