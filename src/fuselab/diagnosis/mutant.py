"""Runs the reference in float64 with some mistakes in it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis, operators
from fuselab.diagnosis.operators import Address, Call, Operation
from fuselab.judge.passes import Results
from fuselab.judge.subject import Setup
from fuselab.judge.values import is_continuous
from fuselab.pytorch import private
from fuselab.pytorch.state import copy_of, state_of
from fuselab.pytorch.tensors import cast, leaves, mapped, share_memory

# Once a mistake has changed a decomposition, the address of another may lead to an operator with other arguments.
CANNOT_RUN = (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError, AttributeError)
MOST_KEPT = {"cpu": 2**22, "cuda": 2**27}  # elements of the results that one mutant leaves for the next


def _changed(change: Change, usual: Call, result_count: int, /, **args: Any) -> Any:
    """Makes a call with a change. One that gives only the first of several results gets the usual others."""
    call = Call(usual.function, args, usual.kept)
    result = change(call)
    if not isinstance(result, Tensor) or result_count == 1:
        return result
    return (result, *call.again()[1:])


def _as_usual(result: Any, operation: Operation) -> Any:
    """Gives a changed result memory like the operator's own: later ones may write to it, or rely on its strides."""
    if operation.in_place:
        return operation.args[0].copy_(result)
    if not isinstance(result, Tensor):
        return result
    if operation.operator.is_view:
        usual = operation()
        if usual.shape == result.shape:
            return torch.empty_like(usual).copy_(result)
    shared = any(share_memory(result, operand) for operand in leaves(operation.args))
    return result.clone(memory_format=torch.contiguous_format) if shared else result.contiguous()


def _in_fp32(largest: float, values: Tensor) -> Tensor:
    """Rounds float64 values to fp32's, in place. Those beyond `largest` overflow."""
    if values.dtype != torch.float64:
        return values
    held = values if largest == math.inf else torch.where(values.abs() > largest, values * math.inf, values)
    return values.copy_(held.float())


def _nudge(x: Tensor) -> None:
    """Moves each value up or down by fp32's rounding error, which shows how far a sum that cancels can be off."""
    signs = torch.empty_like(x).bernoulli_(generator=torch.Generator(x.device).manual_seed(0)) - 0.5
    x.addcmul_(x, signs, value=torch.finfo(torch.float32).eps)


class Original:
    """A float64 copy of a setup. Every mutant starts from this one, since a copy takes longer than a small call."""

    def __init__(self, setup: Setup) -> None:
        self.given = setup
        self.model = copy_of(setup.model, torch.float64)
        # Each of the copy's tensors with its right values, and each of its layers' tables with its right entries.
        self.state = list(zip(state_of(self.model).values(), state_of(setup.model).values(), strict=True))
        tables = (table for layer in self.model.modules() for table in (vars(layer), private.buffer_table(layer)))
        self.convolved: dict[Address, Tensor] = {}  # the right results of its convolutions, as mutants meet them
        self.convolved_flops = 0  # of all the convolutions that its mutants have computed
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = [(table, dict(table)) for table in tables]

    def restored(self) -> Setup:
        """Undoes whatever the last mutant did to the model, and returns it with new copies of the inputs."""
        for table, entries in self.tables:
            table.clear()
            table.update(entries)
        for tensor, values in self.state:
            tensor.copy_(values)
        inputs = mapped(lambda x: cast(x, torch.float64), self.given.inputs)
        return Setup(self.given.subject, self.model, inputs)

    def detached(self, results: Results) -> Results:
        """Copies those results that are the model's own tensors, which the next mutant overwrites."""
        own = {id(tensor.untyped_storage()) for tensor, _ in self.state}
        return {name: x.clone() if id(x.untyped_storage()) in own else x for name, x in results.items()}


class _Mutating:
    """Runs the operators of one mutant, each with the changes that the hypotheses have for it."""

    def __init__(self, original: Original, hypotheses: Sequence[Hypothesis], *, rounded: bool, largest: float) -> None:
        self.rounded, self.largest = rounded, largest
        self.original = original
        self.convolved = original.convolved
        self.is_right_so_far = not (rounded or any(hypothesis.before for hypothesis in hypotheses))
        self.changes: dict[Address, list[Change]] = {}
        # A later change wraps an earlier one, so roundings come first.
        for hypothesis in sorted(hypotheses, key=lambda one: not one.approximate):
            for address, change in hypothesis.changes.items():
                self.changes.setdefault(address, []).append(change)
        self.opened = {address[:depth] for address in self.changes for depth in range(1, len(address))}
        self.kept: dict[Any, Any] = {}

    def _counted(self, operation: Operation, result: Any) -> Any:
        """Notes the work of an operator that was computed, if it is a convolution, and passes its result on."""
        if operation.name == "convolution":
            x, weight, *_, is_transposed, _, _ = operation.args
            self.original.convolved_flops += 2 * (x if is_transposed else result).numel() * weight[0].numel()
        return result

    def _unchanged(self, operation: Operation) -> Any:
        """Runs an operator. A convolution that comes before every mistake is computed only for the first mutant."""
        if self.is_right_so_far and operation.address in self.convolved:
            return self.convolved[operation.address].clone()
        result = self._counted(operation, operation())
        if not (self.is_right_so_far and operation.name == "convolution"):
            return result
        if result.numel() + sum(x.numel() for x in self.convolved.values()) <= MOST_KEPT[result.device.type]:
            self.convolved[operation.address] = result.clone()
        return result

    def _with_changes(self, operation: Operation) -> Any:
        opens = operation.address in self.opened or (self.rounded and operation.can_be_opened)
        if not opens and operation.address not in self.changes:
            return self._unchanged(operation)
        self.is_right_so_far = False
        call = operation.as_call(self.kept, opened=opens)
        result_count = len(private.schema_of(operation.operator).returns)
        for change in self.changes.get(operation.address, ()):
            call = Call(partial(_changed, change, call, result_count), call.args, self.kept)
        return _as_usual(self._counted(operation, call()), operation)

    def take(self, operation: Operation) -> Any:
        result = self._with_changes(operation)
        if self.rounded and not operation.operator.is_view:
            return mapped(partial(_in_fp32, self.largest), result)
        return result


def mutant(
    original: Original, hypotheses: Sequence[Hypothesis], *, rounded: bool = False, largest: float = math.inf
) -> Results | None:
    """Calls the reference with those mistakes in it. Returns its results, or None if it cannot run.

    With `rounded`, the inputs and all operators' results have fp32's rounding errors, and overflow beyond `largest`.
    """
    setup = original.restored()
    if rounded:
        for x in filter(is_continuous, leaves(setup.inputs)):
            _nudge(x)
    mutating = _Mutating(original, hypotheses, rounded=rounded, largest=largest)
    try:
        for hypothesis in hypotheses:
            if hypothesis.before:
                hypothesis.before(setup.model)
        results = original.detached(operators.run(setup, mutating.take))
        for hypothesis in hypotheses:
            if hypothesis.after:
                hypothesis.after(results)
    except CANNOT_RUN:
        return None
    return results
