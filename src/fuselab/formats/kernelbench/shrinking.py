"""Finds smaller values for a file's top-level sizes, at which its model still runs and is quick on a CPU.

No name is known in advance. A whole number is a size if changing it changes a tensor's shape. The sizes are halved
together, which keeps their proportions. After each step the model is run on the meta device, to see that it still can.
"""

import ast
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fuselab.formats.kernelbench.executing import run_reference
from fuselab.formats.kernelbench.workloads import assigned_by
from fuselab.pytorch.flags import Flags
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves
from fuselab.spec.files import Source
from fuselab.spec.shapes import Assignments, Size

QUICK = 2**18  # values that one call's steps read and write
LEAST_GAIN = 0.9  # a step must bring the cost down to this share; what is left over is written into the model's code
LARGEST_SETTING = 16  # a number up to this that is in no input's shape, such as a stride, defines the model and stays
FEWEST_NORMALISED = 16  # a norm's statistics over fewer values are too ill-conditioned to tell right from wrong
LARGEST_REAL_CALL = 2**24  # values of inputs and parameters, for a model that cannot run on the meta device
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Stage(NamedTuple):
    """The rules for halving, which hold until no size can be halved under them."""

    floor: int  # that no size goes under
    strict: bool = True  # a divisor stays one, and sizes that differ stay apart, or a kernel could confuse them unseen


# High floors come first, so that whole tiles stay whole longest.
STAGES = (Stage(32), Stage(16), Stage(8), Stage(4), Stage(4, strict=False), Stage(2, strict=False))


class Place(NamedTuple):
    """A top-level name, or one element of a tuple or a list."""

    name: str
    position: int | None = None


Numbers = dict[Place, int]


class _Work(NamedTuple):
    """What one call of a model takes."""

    values: float  # that the steps read and write; infinite if the model does not run
    normalised: float = math.inf  # the fewest values that a norm takes its statistics over


def _normalised(func: Callable[..., Any], args: Sequence[Any]) -> float:
    """Counts the values that each statistic of a norm is taken over. It is infinite for any other function."""
    if func is functional.batch_norm:
        return args[0].numel() // args[0].shape[1]
    if func is functional.group_norm:
        return math.prod(args[0].shape[1:]) // args[1]
    if func is functional.instance_norm:
        return math.prod(args[0].shape[2:])
    return math.prod(args[1]) if func is functional.layer_norm else math.inf


def _from_one_step(layer: Callable[..., Any], x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Gives a recurrent layer's results their shapes. On the meta device each of its steps takes a millisecond."""
    time = 1 if rest[-1] else 0  # the last argument is batch_first
    output, *states = layer(x.narrow(time, 0, 1), *rest)
    return output.new_empty(*x.shape[:2], output.shape[2]), *states


class _Counting(TorchFunctionMode):
    """Counts the work of whatever runs within its `with` block, in the fields of a `_Work`."""

    values = 0
    normalised = math.inf

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recurrent = func in RECURRENT and args[0].is_meta and args[0].dim() == 3 and not kwargs
        result = _from_one_step(func, *args) if recurrent else func(*args, **(kwargs or {}))
        if made := leaves(result):
            self.values += sum(tensor.numel() for tensor in (*made, *leaves(args)))
            self.normalised = min(self.normalised, _normalised(func, args))
        return result


def _has_names(expression: ast.AST) -> bool:
    return any(isinstance(node, ast.Name) for node in ast.walk(expression))


def _written_numbers(source: Source, module: ModuleType) -> Numbers:
    """Finds the whole numbers that the file writes out. Those that it derives from others follow by themselves."""
    expressions: dict[str, ast.AST] = {}
    for statement in ast.parse(source.text).body:
        value = getattr(statement, "value", None)
        if value:
            expressions |= dict.fromkeys(assigned_by(statement), value)
    found = {}
    for name, expression in expressions.items():
        value = getattr(module, name, None)
        if type(value) is int and not _has_names(expression):
            found[Place(name)] = value
        elif isinstance(value, tuple | list) and all(type(size) is int for size in value):
            parts = getattr(expression, "elts", [])
            each = parts if len(parts) == len(value) else [expression] * len(value)
            found |= {Place(name, at): size for at, size in enumerate(value) if not _has_names(each[at])}
    return {place: value for place, value in found.items() if value > 1}


@dataclass(frozen=True)
class _File:
    """A reference that can be run with some of its numbers changed."""

    source: Source
    fixed: Assignments  # the user's own overrides

    @contextmanager
    def _executed(self, sizes: Mapping[str, Size]) -> Iterator[ModuleType]:
        with Flags().applied():
            module = run_reference(self.source, (*self.fixed, *sizes.items()))
            try:
                yield module
            finally:
                sys.modules.pop(module.__name__, None)

    def numbers(self) -> Numbers:
        with torch.device("meta"), self._executed({}) as module:
            return _written_numbers(self.source, module)

    def sizes(self, changed: Numbers) -> dict[str, Size]:
        """Turns changed numbers into overrides. A tuple is set whole, and its other elements may derive from them."""
        sizes: dict[str, Size] = {place.name: value for place, value in changed.items() if place.position is None}
        if tuples := {place.name for place in changed} - sizes.keys():
            with torch.device("meta"), self._executed(sizes) as module:
                for name in tuples:
                    elements = enumerate(getattr(module, name))
                    sizes[name] = tuple(changed.get(Place(name, at), size) for at, size in elements)
        return dict(sorted(sizes.items()))

    def shapes(self, changed: Numbers, *, of_model: bool) -> list[torch.Size] | None:
        """Finds the shapes of the inputs, or of the model's own tensors. None if the file refuses these numbers."""
        try:
            with torch.device("meta"), self._executed(self.sizes(changed)) as module:
                made = state_of(module.Model(*module.get_init_inputs())) if of_model else module.get_inputs()
                return [tensor.shape for tensor in leaves(made)]
        except Exception:
            return None

    def _counted(self, changed: Numbers, *, meta: bool) -> _Work:
        with torch.device("meta") if meta else nullcontext(), self._executed(self.sizes(changed)) as module:
            model = module.Model(*module.get_init_inputs())
            inputs = module.get_inputs()
            with _Counting() as counting:
                outputs = leaves(model(*inputs) if isinstance(inputs, list | tuple) else model(inputs))
        return _Work(counting.values if all(output.numel() for output in outputs) else math.inf, counting.normalised)

    def work(self, changed: Numbers, *, meta: bool) -> _Work:
        """Counts the work of one call. A model that needs real values is trusted until it is small enough to run."""
        if not meta:
            shapes = (self.shapes(changed, of_model=False) or []) + (self.shapes(changed, of_model=True) or [])
            held = sum(shape.numel() for shape in shapes)
            if held > LARGEST_REAL_CALL:
                return _Work(held * LARGEST_REAL_CALL)  # above any cost that is counted
        try:
            return self._counted(changed, meta=meta)
        except Exception:
            return _Work(math.inf)


def _sizes_among(file: _File, numbers: Numbers) -> set[Place]:
    """Finds the numbers that set a shape. One that the constructor checks, such as a norm's groups, counts too."""
    inputs = file.shapes({}, of_model=False)
    model = file.shapes({}, of_model=True)

    def is_size(place: Place) -> bool:
        changed = {place: numbers[place] + 1}
        if file.shapes(changed, of_model=False) != inputs:
            return True
        return numbers[place] > LARGEST_SETTING and file.shapes(changed, of_model=True) != model

    fixed = dict(file.fixed)
    return {place for place in numbers if place.name not in fixed and is_size(place)}


@dataclass(frozen=True)
class _Halving:
    """The ways to halve a file's sizes in one stage."""

    written: Numbers
    sizes: set[Place]
    stage: Stage

    def _keeps_relation(self, larger: Place, smaller: Place, new: Numbers) -> bool:
        """True if two numbers relate as they did in the file. Equal sizes always stay equal."""
        if self.written[larger] == self.written[smaller]:
            return new[larger] == new[smaller] or not {larger, smaller} <= self.sizes
        if not self.stage.strict:
            return True
        was_divisor = self.written[larger] % self.written[smaller] == 0
        return new[larger] != new[smaller] and (not was_divisor or new[larger] % new[smaller] == 0)

    def _halved(self, now: Numbers, chosen: set[Place]) -> Numbers:
        """Halves as many of the chosen sizes as keeps every relation between two numbers."""
        related = [place for place, value in self.written.items() if place in self.sizes or value <= LARGEST_SETTING]
        related.sort(key=self.written.__getitem__, reverse=True)
        while True:
            new = {place: value // 2 if place in chosen else value for place, value in now.items()}
            affected = ((a, b) for a, b in itertools.combinations(related, 2) if a in chosen or b in chosen)
            broken = next(({a, b} for a, b in affected if not self._keeps_relation(a, b, new)), None)
            if broken is None:
                return new
            chosen = chosen - broken

    def options(self, now: Numbers) -> Iterator[Numbers]:
        """Halves all the sizes at once; then all but those of one value; then each value alone, from the largest."""
        free = {place for place in self.sizes if now[place] // 2 >= self.stage.floor}
        values = sorted({self.written[place] for place in free}, reverse=True)
        alike = [{place for place in free if self.written[place] == value} for value in values]
        for chosen in (free, *(free - places for places in alike), *alike):
            yield self._halved(now, chosen)


class _Costs:
    """Counts the values that a call reads and writes with other numbers, once for each set of them."""

    def __init__(self, file: _File, written: Numbers) -> None:
        self.file, self.written = file, written
        as_written = file.work({}, meta=True)
        self.meta = math.isfinite(as_written.values)  # the model runs on the meta device
        if not self.meta:
            as_written = file.work({}, meta=False)
        self.fewest_normalised = min(as_written.normalised, FEWEST_NORMALISED)
        self.known = {tuple(written.values()): as_written.values}

    def changed(self, numbers: Numbers) -> Numbers:
        return {place: value for place, value in numbers.items() if value != self.written[place]}

    def of(self, numbers: Numbers) -> float:
        """The cost is infinite if the model does not run, or if a norm is left too few values."""
        key = tuple(numbers.values())
        if key not in self.known:
            work = self.file.work(self.changed(numbers), meta=self.meta)
            self.known[key] = work.values if work.normalised >= self.fewest_normalised else math.inf
        return self.known[key]


def shrunk(source: Source, fixed: Assignments) -> Assignments:
    """Returns `fixed` and the sizes that were made smaller. A file that is quick, or cannot be shrunk, adds none."""
    file = _File(source, fixed)
    written = file.numbers()
    costs = _Costs(file, written)
    sizes = _sizes_among(file, written) if QUICK < costs.of(written) < math.inf else set()
    now = written
    for stage in STAGES:
        halving = _Halving(written, sizes, stage)
        while costs.of(now) > QUICK:
            cheaper = next((new for new in halving.options(now) if costs.of(new) < LEAST_GAIN * costs.of(now)), None)
            if cheaper is None:
                break
            now = cheaper
    return tuple(sorted((dict(fixed) | file.sizes(costs.changed(now))).items()))
