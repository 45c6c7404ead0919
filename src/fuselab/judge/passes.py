"""What one call of a model is: its forward pass, or its forward and its backward pass."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselab.pytorch.tensors import leaves, mapped
from fuselab.verdicts import Result

FORWARD_PASS, BACKWARD_PASS = "forward pass", "backward pass"
Results = dict[Result, Tensor]
Parameters = Mapping[str, Tensor]  # by the reference's names


class Upstream(NamedTuple):
    """The last input of a training step: the gradient of each output, or None for one that has no gradient."""

    gradients: tuple[Tensor | None, ...]


class Backpropagated(NamedTuple):
    """What a training step returns. Its gradients go by the name of their input or parameter."""

    outputs: tuple[Tensor, ...]
    gradients: dict[str, Tensor]
    missing: frozenset[str]  # the backward pass gave nothing for these, so zeros stand for them


def gradient_of(name: str) -> Result:
    return Result(f"gradient of {name}", "gradient")


def outputs_of(returned: Any) -> Results:
    """Names the tensors that a call returned: `output`, or `output 0`, `output 1` and so on, and then any gradients."""
    if isinstance(returned, Backpropagated):
        gradients = {gradient_of(name): tensor for name, tensor in returned.gradients.items()}
        return outputs_of(returned.outputs) | gradients
    tensors = leaves(returned)
    if len(tensors) == 1:
        return {Result("output", "output"): tensors[0]}
    return {Result(f"output {place}", "output"): tensor for place, tensor in enumerate(tensors)}


@dataclass(frozen=True, kw_only=True)
class Forward:
    """A call is a forward pass, without gradients."""

    keywords: tuple[str, ...] = ()  # the names of the inputs, if they are passed by keyword

    @property
    def forward_only(self) -> "Forward":
        return Forward(keywords=self.keywords)

    def run(self, forward: Callable[..., Any], inputs: Sequence[Any], parameters: Parameters) -> Any:
        """Makes one call. A container that it returns is unpacked here, since it could compute as it is read."""
        output = forward(**dict(zip(self.keywords, inputs, strict=True))) if self.keywords else forward(*inputs)
        return output if isinstance(output, Tensor) else tuple(leaves(output))

    def _argument_names(self, function: Callable[..., Any], count: int) -> list[str]:
        if self.keywords:
            return list(self.keywords)
        declared = inspect.signature(function).parameters.values() if _is_python(function) else ()
        names = [one.name for one in declared if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
        return names[:count] + [f"input {place}" for place in range(len(names), count)]

    def names_of(self, function: Callable[..., Any], inputs: Sequence[Any]) -> list[str]:
        """Names each tensor among the inputs, as that function does: `x`, or `states[1]` within a container."""
        arguments = [given for given in inputs if not isinstance(given, Upstream)]
        names = []
        for name, given in zip(self._argument_names(function, len(arguments)), arguments, strict=True):
            names += [name] if isinstance(given, Tensor) else [f"{name}[{i}]" for i in range(len(leaves(given)))]
        upstream = leaves(inputs[len(arguments) :])
        if len(upstream) == 1:
            return [*names, "the upstream gradient"]
        return names + [f"upstream gradient {place}" for place in range(len(upstream))]


def _is_python(function: Callable[..., Any]) -> bool:
    """False for a function of torch's that is written in C++, which has no signature to read."""
    return not (inspect.isbuiltin(function) or inspect.ismethoddescriptor(function))


@dataclass(frozen=True, kw_only=True)
class ForwardAndBackward(Forward):
    """A call is a training step. Its inputs end with an `Upstream`, and it returns a `Backpropagated`."""

    inputs: Mapping[int, str]  # the names of the input tensors that want a gradient, by their place among all
    parameters: tuple[str, ...]  # and those of the reference's parameters that do
    around: Callable[[str], AbstractContextManager[object]] = nullcontext  # is held during a pass, given its name

    def tracked(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
        """Returns the arguments with those that want a gradient requiring one, and those by name."""
        tracked = mapped(Tensor.detach, tuple(arguments))
        tensors = leaves(tracked)
        return tracked, {name: tensors[place].requires_grad_() for place, name in self.inputs.items()}

    @torch.enable_grad()
    def forward_with_graph(
        self, forward: Callable[..., Any], arguments: Sequence[Any]
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Runs the forward pass alone. Returns its outputs, and by name the inputs that they were derived from."""
        tracked, sources = self.tracked(arguments)
        return leaves(super().run(forward, tracked, {})), sources

    def run(self, forward: Callable[..., Any], inputs: Sequence[Any], parameters: Parameters) -> Backpropagated:
        *arguments, upstream = inputs
        with self.around(FORWARD_PASS):
            outputs, sources = self.forward_with_graph(forward, arguments)
        sources |= {name: parameters[name] for name in self.parameters if name in parameters}
        with self.around(BACKWARD_PASS):
            found = _gradients(outputs, upstream, sources)
        gradients = {name: found[name] if name in found else torch.zeros_like(x) for name, x in sources.items()}
        missing = frozenset(sources.keys() - found.keys())
        return Backpropagated(tuple(output.detach() for output in outputs), gradients, missing)


def _gradients(outputs: Sequence[Tensor], upstream: Upstream, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Runs the backward pass, and returns the gradients that it gives. It leaves every `.grad` alone."""
    # An output of the wrong shape is reported as that, and not as autograd's error.
    pairs = [
        (output, gradient)
        for output, gradient in zip(outputs, upstream.gradients, strict=False)
        if gradient is not None and output.requires_grad and output.shape == gradient.shape
    ]
    wanted = {name: source for name, source in sources.items() if source.requires_grad}
    if not (pairs and wanted):
        return {}
    starts, given = zip(*pairs, strict=True)
    found = torch.autograd.grad(starts, list(wanted.values()), given, allow_unused=True)
    dense = (
        gradient if gradient is None else gradient.to_dense() for gradient in found
    )  # an embedding's may be sparse
    return {name: gradient for name, gradient in zip(wanted, dense, strict=True) if gradient is not None}
