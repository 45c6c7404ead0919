"""Finds and copies what a model holds outside torch's tables: in a closure, a partial or a plain container.

`copy.deepcopy` shares a function with the original. A copy of a model that keeps `lambda x: self.fc(x)` would so go on
calling the original's layer.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from fuselab.pytorch import private

CONTAINERS = (dict, list, tuple)
HOLDERS = (*CONTAINERS, Tensor, nn.Module, FunctionType, MethodType, partial)


def _captured(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables of a function's closure that have been assigned, by name."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents


def _parts(value: Any) -> list[tuple[Any, Any]]:
    """What an object holds directly, each with its name or its position."""
    if isinstance(value, nn.Module):
        tables = private.parameter_table(value), private.buffer_table(value), private.child_table(value), vars(value)
        return [entry for table in tables for entry in table.items()]
    if isinstance(value, FunctionType):
        return [*_captured(value), *enumerate(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items()]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, dict):
        return list(enumerate(value.values()))
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def reachable(root: Any) -> Iterator[tuple[str, Any]]:
    """Yields each tensor, layer, function and container that `root` leads to, once, with its shortest dotted path."""
    seen = {id(root)}
    found = [("", root)]
    for path, value in found:  # breadth first: the list grows while it is read
        yield path, value
        for name, part in _parts(value):
            is_empty = isinstance(part, CONTAINERS) and not part
            if not is_empty and isinstance(part, HOLDERS) and id(part) not in seen:
                seen.add(id(part))
                found.append((f"{path}.{name}" if path else str(name), part))


def _holds_state(value: Any) -> bool:
    return any(isinstance(part, Tensor | nn.Module) for _, part in reachable(value))


def _with_empty_cells(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, closure=cells)
    vars(twin).update(vars(function))
    return twin


def deep_copy(model: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """As `copy.deepcopy` with that memo, but functions that capture a layer or a tensor capture its copy."""
    functions = [value for _, value in reachable(model) if isinstance(value, FunctionType) and _holds_state(value)]
    # A function and the model may each hold the other, so the twins are made first and filled last.
    copies |= {id(function): _with_empty_cells(function) for function in functions}
    copied = copy.deepcopy(model, copies)

    def copy_if_stateful(value: Any) -> Any:
        return copy.deepcopy(value, copies) if _holds_state(value) else value

    for function in functions:
        twin = copies[id(function)]
        cells = dict(zip(twin.__code__.co_freevars, twin.__closure__ or (), strict=True))
        for name, value in _captured(function):
            cells[name].cell_contents = copy_if_stateful(value)
        twin.__defaults__ = copy_if_stateful(function.__defaults__)
        twin.__kwdefaults__ = copy_if_stateful(function.__kwdefaults__)
    return copied
