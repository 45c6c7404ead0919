"""Presents a definition's reference and a solution's function as the two models of KernelBench's format."""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fuselab.formats.sol.calls import Call, default_device, in_order
from fuselab.pytorch import private


class _Function(nn.Module):
    """A function that is called as the benchmark's own harness calls it. It is built on the default device."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.outputs = call.outputs
        self.device = default_device()
        self.grad_enabled = call.benchmark == "SOL-ExecBench"  # so a function may use autograd within itself
        if all(operand.shape is None for operand in call.definition.inputs.values()):
            self.anchor = torch.empty(0)  # the judge tells a model's device by its inputs or its own tensors

    def compute(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Any) -> list[Any]:
        with torch.set_grad_enabled(self.grad_enabled):
            return in_order(self.compute(*inputs), self.outputs, self.device)


class Reference(_Function):
    """A definition's `run`."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.run = call.module(self.device).run

    def compute(self, *inputs: Any) -> Any:
        return self.run(*inputs)


class Solution(_Function):
    """A solution that returns its outputs. `model_of` gives a subclass its function."""

    function: ClassVar[Callable[..., Any]]

    def compute(self, *inputs: Any) -> Any:
        return type(self).function(*inputs)

    def prepare(self) -> None:
        """Does ahead of the next call what their harness does outside the timed span."""


class PassedOutputs(Solution):
    """A solution that is passed its outputs, after its inputs. SOL-ExecBench fills them with zeros first."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.allocate = torch.zeros if call.benchmark == "SOL-ExecBench" else torch.empty
        self.prepared: deque[list[Tensor]] = deque(maxlen=1)  # the judge would take those in a list for weights

    def _new_outputs(self) -> list[Tensor]:
        return [self.allocate(output.shape, dtype=output.dtype, device=self.device) for output in self.outputs]

    def prepare(self) -> None:
        self.prepared.clear()
        if self.allocate is torch.zeros:  # `empty` launches nothing, and within a call the judge fills it with NaN
            self.prepared.append(self._new_outputs())

    def compute(self, *inputs: Any) -> Any:
        # A mode may be the one that puts a guard zone after each new tensor.
        outputs = self.prepared.pop() if self.prepared and not private.active_modes() else self._new_outputs()
        type(self).function(*inputs, *outputs)
        return outputs


def model_of(function: Callable[..., Any], *, is_passed_outputs: bool) -> type[Solution]:
    """Makes the class `ModelNew` of a solution."""
    return type("ModelNew", (PassedOutputs if is_passed_outputs else Solution,), {"function": staticmethod(function)})
