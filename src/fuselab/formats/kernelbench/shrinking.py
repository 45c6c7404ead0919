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
FLOORS = (
    32,
    16,
    8,
    4,
    2,
)  # no size goes under one until none can be halved above it, so whole tiles stay whole longest
LEAST_GAIN = 0.9  # a step must bring the cost down to this share; what is left over is written into the model's code
LARGEST_SETTING = 16  # a number up to this that is in no input's shape, such as a stride, defines the problem and stays
FEWEST_NORMALISED = 16  # a norm's statistics over fewer values are too ill-conditioned to tell right from wrong
LARGEST_REAL_RUN = 2**24  # values of inputs and parameters, for a model that cannot run on the meta device
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Place(NamedTuple):
    """A top-level name, or one element of a tuple or a list."""

    name: str
    position: int | None = None


Numbers = dict[Place, int]


class _Work(NamedTuple):
    values: float  # that the steps read and write; infinite if the model does not run
    normalised: float = math.inf  # the fewest values that a norm takes its statistics over


def _normalised(func: Callable[..., Any], args: Sequence[Any]) -> float:
    if func is functional.batch_norm:
        return args[0].numel() // args[0].shape[1]
    if func is functional.group_norm:
        return math.prod(args[0].shape[1:]) // args[1]
    if func is functional.instance_norm:
        return math.prod(args[0].shape[2:])
    return math.prod(args[1]) if func is functional.layer_norm else math.inf


def _from_one_step(layer: Callable[..., Any], x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """A recurrent layer's results. On the meta device it would take a millisecond for each step of each layer."""
    time = 1 if rest[-1] else 0  # the last argument is batch_first
    output, *states = layer(x.narrow(time, 0, 1), *rest)
    return output.new_empty(*x.shape[:2], output.shape[2]), *states


class _Counting(TorchFunctionMode):
    values, normalised = 0, math.inf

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
    """The whole numbers that the file writes out. Those that it derives from others follow by themselves."""
    expressions: dict[str, ast.AST] = {}
    for statement in ast.parse(source.text).body:
        value = getattr(statement, "value", None)
        expressions |= dict.fromkeys(assigned_by(statement), value) if value else {}
    found = {}
    for name, expression in expressions.items():
        value, parts = getattr(module, name, None), getattr(expression, "elts", [])
        if type(value) is int and not _has_names(expression):
            found[Place(name)] = value
        elif isinstance(value, tuple | list) and all(type(size) is int for size in value):
            each = parts if len(parts) == len(value) else [expression] * len(value)
            found |= {Place(name, at): size for at, size in enumerate(value) if not _has_names(each[at])}
    return {place: value for place, value in found.items() if value > 1}


@dataclass(frozen=True)
class _File:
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
        """A tuple is set whole, and its other elements may derive from a size that has changed."""
        sizes: dict[str, Size] = {place.name: value for place, value in changed.items() if place.position is None}
        if tuples := {place.name for place in changed} - sizes.keys():
            with torch.device("meta"), self._executed(sizes) as module:
                for name in tuples:
                    elements = enumerate(getattr(module, name))
                    sizes[name] = tuple(changed.get(Place(name, at), size) for at, size in elements)
        return dict(sorted(sizes.items()))

    def shapes(self, changed: Numbers, of_model: bool) -> list[torch.Size] | None:
        """Of the inputs, or of the model's own tensors. None if the file refuses these numbers."""
        try:
            with torch.device("meta"), self._executed(self.sizes(changed)) as module:
                made = state_of(module.Model(*module.get_init_inputs())) if of_model else module.get_inputs()
                return [tensor.shape for tensor in leaves(made)]
        except Exception:
            return None

    def _counted(self, changed: Numbers, meta: bool) -> _Work:
        with torch.device("meta") if meta else nullcontext(), self._executed(self.sizes(changed)) as module:
            model, inputs = module.Model(*module.get_init_inputs()), module.get_inputs()
            with _Counting() as counting:
                outputs = leaves(model(*inputs) if isinstance(inputs, list | tuple) else model(inputs))
        return _Work(counting.values if all(output.numel() for output in outputs) else math.inf, counting.normalised)

    def work(self, changed: Numbers, meta: bool) -> _Work:
        """A model that needs real values is trusted until it is small enough to run."""
        if not meta:
            shapes = [shape for of_model in (False, True) for shape in self.shapes(changed, of_model) or ()]
            if (held := sum(shape.numel() for shape in shapes)) > LARGEST_REAL_RUN:
                return _Work(held * LARGEST_REAL_RUN)  # above any cost that is counted
        try:
            return self._counted(changed, meta)
        except Exception:
            return _Work(math.inf)


def _sizes_among(file: _File, numbers: Numbers) -> set[Place]:
    """A number that the constructor checks, such as that of a norm's groups, counts too."""
    inputs, model = file.shapes({}, False), file.shapes({}, True)
    found, fixed = set(), dict(file.fixed)
    for place, value in numbers.items():
        if place.name not in fixed and (
            file.shapes({place: value + 1}, False) != inputs
            or (value > LARGEST_SETTING and file.shapes({place: value + 1}, True) != model)
        ):
            found.add(place)
    return found


def _keeps_relation(was: tuple[int, int], now: tuple[int, int], both_sizes: bool, strict: bool) -> bool:
    """Of two numbers, the larger first. Equal sizes always stay equal.

    While it is `strict`, a divisor stays one, and sizes that differ stay apart, or a kernel could confuse them unseen.
    """
    if was[0] == was[1]:
        return now[0] == now[1] or not both_sizes
    return not strict or (now[0] != now[1] and (was[0] % was[1] != 0 or now[0] % now[1] == 0))


def _halved(written: Numbers, now: Numbers, sizes: set[Place], chosen: set[Place], strict: bool) -> Numbers:
    """Halves as many of the chosen sizes as keeps every relation between two numbers."""
    related = (place for place, value in written.items() if place in sizes or value <= LARGEST_SETTING)
    ordered = sorted(related, key=written.__getitem__, reverse=True)
    while True:
        new = {place: value // 2 if place in chosen else value for place, value in now.items()}
        broken = (
            {a, b}
            for a, b in itertools.combinations(ordered, 2)
            if {a, b} & chosen
            and not _keeps_relation((written[a], written[b]), (new[a], new[b]), {a, b} <= sizes, strict)
        )
        if not (pair := next(broken, None)):
            return new
        chosen = chosen - pair


def _steps(written: Numbers, now: Numbers, sizes: set[Place], floor: int, strict: bool) -> Iterator[Numbers]:
    """All the sizes at once; then all but those of one value; then each value alone, from the largest down."""
    free = {place for place in sizes if now[place] // 2 >= floor}
    alike = [{p for p in free if written[p] == value} for value in sorted({written[p] for p in free}, reverse=True)]
    for chosen in (free, *(free - places for places in alike), *alike):
        yield _halved(written, now, sizes, chosen, strict)


def shrunk(source: Source, fixed: Assignments) -> Assignments:
    """`fixed` and the sizes that were made smaller. A file that is quick already, or cannot be shrunk, adds none."""
    file = _File(source, fixed)
    written = now = file.numbers()
    meta = math.isfinite((first := file.work({}, meta=True)).values)
    first = first if meta else file.work({}, meta=False)
    costs = {tuple(written.values()): first.values}

    def changed(numbers: Numbers) -> Numbers:
        return {place: value for place, value in numbers.items() if value != written[place]}

    def cost(numbers: Numbers) -> float:
        if (key := tuple(numbers.values())) not in costs:
            work = file.work(changed(numbers), meta)
            costs[key] = work.values if work.normalised >= min(first.normalised, FEWEST_NORMALISED) else math.inf
        return costs[key]

    sizes = _sizes_among(file, written) if QUICK < cost(now) < math.inf else set()
    for floor, strict in (*((floor, True) for floor in FLOORS[:-1]), (FLOORS[-2], False), (FLOORS[-1], False)):
        while cost(now) > QUICK:
            better = (new for new in _steps(written, now, sizes, floor, strict) if cost(new) < LEAST_GAIN * cost(now))
            if (step := next(better, None)) is None:
                break
            now = step
    return tuple(sorted({**dict(fixed), **file.sizes(changed(now))}.items()))
