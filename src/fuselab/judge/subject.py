"""The thing that contenders are judged against: a reference, a way to draw its inputs, and names for its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fuselab.judge.passes import Forward, Results, outputs_of
from fuselab.pytorch import private
from fuselab.pytorch.layout import copy_with_layout
from fuselab.verdicts import Precision, Result


def seed_torch(seed: int) -> None:
    """Seeds torch's generators, on every device."""
    if torch.cuda.is_available():
        torch.manual_seed(seed)
    else:  # torch.manual_seed would format a stack trace for each absent device, which takes a millisecond
        torch.default_generator.manual_seed(seed)


class Function(nn.Module):
    """A plain function as a model without weights."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.function(*inputs, **keywords)


def signed_function(model: Callable[..., Any]) -> Callable[..., Any]:
    """Finds the function whose signature names a model's inputs."""
    if isinstance(model, Function):
        return signed_function(model.function)
    module = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    is_its_call = isinstance(module, nn.Module) and model in (module, module.__call__)
    return module.forward if module is not None and is_its_call else model


@dataclass(frozen=True, eq=False, kw_only=True)
class Subject:
    """A reference and its inputs. Any process that has the same callables makes the same tensors from it."""

    make_model: Callable[..., Callable[..., Any]]  # returns a new module, or a function
    model_arguments: Callable[[], Sequence[Any]] = tuple  # returns what `make_model` is given
    draw_inputs: Callable[[], Sequence[Any]]  # returns the arguments of one call, each on the device where it belongs
    passes: Forward = Forward()  # noqa: RUF009 (it is frozen)
    device: str = "cpu"
    seed: int = 0
    reseed: Callable[[int], None] = seed_torch  # seeds every generator that the callables use
    training: bool = True  # the mode that it is timed in
    precision: Precision = "fp32"  # the accuracy class of its own arithmetic, once it is cast
    cast_to: torch.dtype | None = None  # the type that its model and its real inputs are converted to
    elements: int = 0  # about how many values its inputs and weights have, if that is known
    # The places of the arguments whose values a trial may move, if that is known. The others are only drawn again.
    free_inputs: frozenset[int] | None = None
    states_its_types: bool = False  # the type of each of its steps is meant, and so are the choices that follow from it

    @property
    def back_end(self) -> str:
        return torch.device(self.device).type

    def new_model(self) -> nn.Module:
        """Builds the reference on the device, with the weights that it draws itself."""
        self.reseed(self.seed)
        with torch.device(self.device):
            made = self.make_model(*self.model_arguments())
        return made.to(self.device) if isinstance(made, nn.Module) else Function(made)

    def new_inputs(self, draw: int) -> tuple[Any, ...]:
        """Draws inputs. They are copies, since `draw_inputs` may hand out the same tensors each time."""
        self.reseed(self.seed + 1 + draw)
        with torch.device(self.device):
            values, structure = private.tree_flatten(tuple(self.draw_inputs()))
        for place, value in enumerate(values):  # each is freed once it is copied, so all are never held twice
            if isinstance(value, torch.Tensor):
                values[place] = copy_with_layout(value.detach())
        return private.tree_unflatten(values, structure)

    def results_of(self, model: nn.Module, output: Any) -> Results:
        """Names all that a call of the reference has produced: its outputs, any gradients, and then its buffers."""
        return outputs_of(output) | {Result(name, "buffer"): buffer for name, buffer in model.named_buffers()}


class Setup(NamedTuple):
    """A subject's reference and inputs for one trial, ready to call."""

    subject: Subject
    model: nn.Module
    inputs: tuple[Any, ...]

    def with_inputs(self, inputs: tuple[Any, ...]) -> "Setup":
        return Setup(self.subject, self.model, inputs)

    @property
    def input_names(self) -> list[str]:
        """The name of each tensor among the inputs."""
        return self.subject.passes.names_of(signed_function(self.model), self.inputs)

    def call(self, forward: Callable[..., Any] | None = None) -> Any:
        """Calls the model itself, or a `forward` that wraps it."""
        return self.subject.passes.run(forward or self.model, self.inputs, dict(self.model.named_parameters()))
