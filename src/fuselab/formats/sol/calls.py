"""One workload of a definition, in a worker: the inputs of a call, and the outputs that it must give."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselab.formats.sol import drawing, reference, schema
from fuselab.formats.sol.distributions import distribution_of
from fuselab.formats.sol.workloads import Posed
from fuselab.spec.terms import Benchmark

SPREAD_OF_CONSTANTS = 0.5


class Output(NamedTuple):
    """An output as the definition declares it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def default_device() -> torch.device:
    """The device on which a new tensor would be made here."""
    return torch.empty(0).device


def in_order(returned: Any, outputs: Sequence[Output], device: torch.device) -> list[Any]:
    """Lists what a function returned in the definition's order. Numbers become tensors, and all go to the device."""
    if isinstance(returned, dict):
        values = [returned[output.name] for output in outputs if output.name in returned]
    else:
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
    for place, value in enumerate(values[: len(outputs)]):
        if isinstance(value, int | float):
            values[place] = torch.tensor(value, dtype=outputs[place].dtype, device=device)
        elif type(value) is Tensor and value.device != device:
            values[place] = value.to(device)
    return values


def _loaded(given: schema.Input, device: torch.device) -> Tensor:
    import safetensors  # only a few problems need it

    assert given.path and given.tensor_key
    with safetensors.safe_open(given.path, "pt") as stored:
        return stored.get_tensor(given.tensor_key).to(device, copy=True)


@dataclass(frozen=True)
class Call:
    """A definition at one of its workloads. It is the one argument that the models are built with."""

    benchmark: Benchmark
    path: str
    definition: schema.Definition
    workload: schema.Workload

    @classmethod
    def of(cls, posed: str, number: int) -> "Call":
        """Takes the workload of that number from the JSON of a `Posed`."""
        problem = Posed.model_validate_json(posed)
        return cls(problem.benchmark, problem.path, problem.definition, problem.workloads[number])

    @property
    def outputs(self) -> tuple[Output, ...]:
        sizes = self.workload.sizes_in(self.definition)
        declared = self.definition.outputs.items()
        return tuple(Output(name, operand.shape_at(sizes), getattr(torch, operand.dtype)) for name, operand in declared)

    def module(self, device: torch.device) -> ModuleType:
        """The reference's module."""
        return reference.module_of(self.path, self.definition.reference, device)

    def model_arguments(self) -> list["Call"]:
        return [self]

    def _custom_inputs(self, device: torch.device) -> dict[str, Any]:
        """Calls the definition's own function, if the workload takes any input from it."""
        inputs = self.workload.inputs
        wanted = [name for name, given in inputs.items() if given.type == "custom"]
        if not wanted:
            return {}
        function = self.definition.custom_inputs_entrypoint or ""
        scalars = {name: given.value for name, given in inputs.items() if given.type == "scalar"}
        with torch.enable_grad():
            made = getattr(self.module(device), function)(self.workload.sizes_in(self.definition) | scalars, device)
        if missing := [name for name in wanted if not (isinstance(made, dict) and name in made)]:
            raise ValueError(f"{function} must return a dict that has the input {missing[0]}")
        return {name: made[name].to(device) if isinstance(made[name], Tensor) else made[name] for name in wanted}

    def _random_input(self, name: str, device: torch.device, *, varies_constants: bool) -> Any:
        operand = self.definition.inputs[name]
        shape = operand.shape_at(self.workload.sizes_in(self.definition))
        distribution = distribution_of(self.benchmark, name, operand, shape)
        values = drawing.draw(distribution, shape, getattr(torch, operand.dtype), device)
        if varies_constants and distribution in drawing.CONSTANTS:
            values.normal_(drawing.CONSTANTS[distribution], SPREAD_OF_CONSTANTS)
        return values.item() if operand.shape is None else values

    def inputs(self, device: torch.device, *, varies_constants: bool = False) -> list[Any]:
        """Draws the inputs as their harness does, in the definition's order."""
        found: list[Any] = []
        with torch.device("cpu"):  # a custom function takes that for the default, as with a generator of its own
            custom = self._custom_inputs(device)
            for name in self.definition.inputs:
                given = self.workload.input(name)
                match given.type:
                    case "scalar":
                        found.append(given.value)
                    case "custom":
                        found.append(custom[name])
                    case "safetensors":
                        found.append(_loaded(given, device))
                    case "random":
                        found.append(self._random_input(name, device, varies_constants=varies_constants))
        return found

    def inputs_to_judge_on(self) -> list[Any]:
        """Draws the inputs on the default device. A norm's ones and zeros would hide a kernel that ignores them."""
        return self.inputs(default_device(), varies_constants=True)
