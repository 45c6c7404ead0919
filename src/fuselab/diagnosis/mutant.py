"""Runs the reference in float64 with some mistakes in it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis, operators
from fuselab.diagnosis.operators import Address, Call, Operation
from fuselab.judge.subject import Results, Setup
from fuselab.judge.trials import is_continuous
from fuselab.pytorch.state import copy_of, state_of
from fuselab.pytorch.tensors import cast, leaves, mapped, share_memory

# Once a mistake has changed a decomposition, the address of another may lead to an operator with other arguments.
CANNOT_RUN = (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError, AttributeError)


def _changed(change: Change, call: Call, results: int, /, **args: Any) -> Any:
    """A change may give only the first of an operator's results."""
    result = change(call := Call(call.function, args, call.kept))
    if not isinstance(result, Tensor) or results == 1:
        return result
    return (result, *call.again()[1:])


def _as_usual(result: Any, operation: Operation) -> Any:
    """Later operators may write to a result, and may rely on its strides."""
    if operation.in_place:
        return operation.args[0].copy_(result)
    if not isinstance(result, Tensor):
        return result
    if operation.operator.is_view and (usual := operation()).shape == result.shape:
        return torch.empty_like(usual).copy_(result)
    shared = any(share_memory(result, operand) for operand in leaves(operation.args))
    return result.clone(memory_format=torch.contiguous_format) if shared else result.contiguous()


def _in_fp32(largest: float, values: Tensor) -> Tensor:
    if values.dtype != torch.float64:
        return values
    held = values if largest == math.inf else torch.where(values.abs() > largest, values * math.inf, values)
    return values.copy_(held.float())


def _nudge(x: Tensor) -> None:
    """By fp32's rounding error, up or down. That shows how far a sum whose terms cancel can be off."""
    signs = torch.empty_like(x).bernoulli_(generator=torch.Generator(x.device).manual_seed(0)) - 0.5
    x.addcmul_(x, signs, value=torch.finfo(torch.float32).eps)


class Reference:
    """One float64 copy of a setup, which every mutant starts from: copying a small model takes longer than a call."""

    def __init__(self, setup: Setup) -> None:
        self.given, self.model = setup, copy_of(setup.model, torch.float64)
        self.state = list(zip(state_of(self.model).values(), state_of(setup.model).values(), strict=True))
        tables = (table for layer in self.model.modules() for table in (vars(layer), layer._buffers))
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = [(table, dict(table)) for table in tables]

    def restored(self) -> Setup:
        for table, entries in self.tables:
            table.clear()
            table.update(entries)
        for tensor, values in self.state:
            tensor.copy_(values)
        return self.given._replace(model=self.model, inputs=mapped(lambda x: cast(x, torch.float64), self.given.inputs))

    def detached(self, results: Results) -> Results:
        """From the model's own tensors, which the next mutant overwrites."""
        own = {id(tensor.untyped_storage()) for tensor, _ in self.state}
        return {name: x.clone() if id(x.untyped_storage()) in own else x for name, x in results.items()}


def mutant(
    reference: Reference, hypotheses: Sequence[Hypothesis], *, rounded: bool = False, largest: float = math.inf
) -> Results | None:
    """None if it cannot run.

    With `rounded`, the inputs and all operators' results have fp32's rounding errors, and overflow beyond `largest`.
    """
    setup = reference.restored()
    for x in filter(is_continuous, leaves(setup.inputs)) if rounded else ():
        _nudge(x)
    changes: dict[Address, list[Change]] = {}
    for hypothesis in sorted(hypotheses, key=lambda one: not one.approximate):  # a later change wraps an earlier one
        for address, change in hypothesis.changes.items():
            changes.setdefault(address, []).append(change)
    opened = {address[:depth] for address in changes for depth in range(1, len(address))}
    kept: dict[Any, Any] = {}

    def take(operation: Operation) -> Any:
        opens = operation.address in opened or (rounded and operation.can_be_opened)
        if opens or operation.address in changes:
            call = operation.as_call(kept, opened=opens)
            for change in changes.get(operation.address, ()):
                call = Call(partial(_changed, change, call, len(operation.operator._schema.returns)), call.args, kept)
            result = _as_usual(call(), operation)
        else:
            result = operation()
        return mapped(partial(_in_fp32, largest), result) if rounded and not operation.operator.is_view else result

    try:
        for hypothesis in hypotheses:
            if hypothesis.before:
                hypothesis.before(setup.model)
        results = reference.detached(operators.run(setup, take))
        for hypothesis in hypotheses:
            if hypothesis.after:
                hypothesis.after(results)
    except CANNOT_RUN:
        return None
    return results
