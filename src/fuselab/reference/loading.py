"""Runs a file in KernelBench's format as a module, and takes a workload's model and inputs from it."""

import ast
import functools
import linecache
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fuselab.reference import dropout
from fuselab.reference.flags import Flags
from fuselab.reference.layout import copy_with_layout
from fuselab.reference.tensors import DTYPES, Problem, leaves, mapped, state_of
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Assignments, Shape
from fuselab.spec.sources import Source, assigned_by, digest, top_level_names
from fuselab.spec.terms import Precision
from fuselab.spec.workloads import Case, Workload

CALLS_DROPOUT = "__calls_dropout__"  # a name in the reference's module


def _with_settings(tree: ast.Module, settings: Mapping[str, str]) -> ast.Module:
    """Each name is set right after the file's own assignment to it, so whatever the file derives from it follows."""
    statements, tree.body = tree.body, []
    for statement in statements:
        names = [name for name in assigned_by(statement) if name in settings]
        tree.body += [statement, *(ast.parse(f"{name} = {settings[name]}").body[0] for name in names)]
    return tree


@contextmanager
def importing_beside(source: Source) -> Iterator[None]:
    """Lets a user's file import those beside it, and leaves no __pycache__ in its folder."""
    sys.argv = [source.path]
    if (folder := str(Path(source.path).parent)) not in sys.path:
        sys.path.append(folder)  # last, or a candidate called triton.py would hide the package
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def run_as_module(source: Source, tree: ast.Module, key: object, names: Mapping[str, Any]) -> ModuleType:
    """Runs a file's tree in a new module that starts with `names`. `key` tells modules of one file apart."""
    module = ModuleType(f"fuselab_user_{digest(source, key)}")
    vars(module).update(names)
    module.__file__ = source.path
    sys.modules[module.__name__] = module
    # Triton and TorchScript read a function's source, which on disk may be inside a Markdown fence.
    linecache.cache[source.path] = (len(source.text), None, source.text.splitlines(keepends=True), source.path)
    with importing_beside(source):
        exec(compile(tree, source.path, "exec", dont_inherit=True), vars(module))
    return module


def reference_tree(source: Source, sizes: Assignments) -> ast.Module:
    """Parses a reference, and sets those sizes in it."""
    settings = {name: repr(size) for name, size in sizes}
    for name, size in sizes:
        if isinstance(size, tuple):  # a list stays one, since the file may add it to another
            settings[name] = f"{list(size)} if isinstance({name}, list) else {size}"
    return _with_settings(ast.parse(source.text), settings)


def execute(source: Source, sizes: Assignments = ()) -> ModuleType:
    """Runs a reference at those sizes, with its calls of dropout switched off."""
    tree = reference_tree(source, sizes)
    return run_as_module(source, tree, sizes, {CALLS_DROPOUT: dropout.switch_off_calls(tree)})


def seed_all(seed: int) -> None:
    if torch.cuda.is_available():
        torch.manual_seed(seed)
    else:  # torch.manual_seed would format a stack trace for each absent device, which takes a millisecond
        torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@functools.cache
def _module(source: Source, sizes: Assignments) -> ModuleType:
    with Flags().applied():  # undoes any global flag that the file sets, so that the baseline stays fp32
        module = execute(source, sizes)
    if missing := [name for name in ("Model", "get_inputs", "get_init_inputs") if not hasattr(module, name)]:
        raise UsageError(f"the reference {source.path} does not define {' or '.join(missing)}")
    return module


def _module_of(case: Case) -> ModuleType:
    return _module(case.workload.source, case.workload.assignments(case.shape))


def _is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, tuple | list) and all(map(_is_size, value)))


@functools.lru_cache(8)
def _changed_sizes(source: Source, sizes: Assignments) -> dict[str, tuple[object, object]]:
    """The top-level sizes that the overrides change, directly or not: each with its default and its present value."""
    with Flags().applied():
        defaults, present = vars(execute(source)), vars(_module(source, sizes))
    pairs = {name: (default, present.get(name)) for name, default in defaults.items() if _is_size(default)}
    return {name: pair for name, pair in pairs.items() if _is_size(pair[1]) and pair[0] != pair[1]}


def sizes_in(candidate: Source, case: Case) -> tuple[tuple[str, str, str], ...]:
    """The changed sizes that a candidate mentions: each name, its default and its present value, as source text."""
    source, sizes = case.workload.source, case.workload.assignments(case.shape)
    mentioned = set(top_level_names(source)).intersection(re.findall(r"\w+", candidate.text))
    changed = _changed_sizes(source, sizes) if sizes and mentioned else {}
    return tuple((name, repr(default), repr(size)) for name, (default, size) in changed.items() if name in mentioned)


def candidate_tree(source: Source, case: Case) -> ast.Module:
    """Parses a candidate. Where it repeats one of the reference's sizes, it gets the override too.

    A name with another value, such as an `N` that is its tile's width, is its own.
    """
    sizes = sizes_in(source, case)
    settings = {name: f"{size} if f'{{{name}!r}}' == {default!r} else {name}" for name, default, size in sizes}
    return _with_settings(ast.parse(source.text), settings)


def execute_candidate(source: Source, case: Case) -> ModuleType:
    """Runs a candidate among a copy of the reference's top-level names, with dropout off if the reference's is."""
    tree = candidate_tree(source, case)
    if dropout.switch_off_calls(ast.parse(source.text)) and problem_of(replace(case, device="cpu")).without_dropout:
        dropout.switch_off_calls(tree)
    names = {name: value for name, value in vars(_module_of(case)).items() if not re.match(r"__|ModelNew$", name)}
    return run_as_module(source, tree, sizes_in(source, case), names)


@functools.lru_cache(8)
def _rate_positions(module: ModuleType, rates: frozenset[float]) -> list[int]:
    """The places in get_init_inputs that set a dropout layer's rate. Another argument may have that value by chance."""
    given = list(module.get_init_inputs())
    return [
        place
        for place, value in enumerate(given)
        if isinstance(value, float)
        and value in rates
        and value / 3 in dropout.rates(module.Model(*given[:place], value / 3, *given[place + 1 :]))
    ]


def model_of(case: Case, zeroed: Sequence[int] = ()) -> tuple[nn.Module, tuple[Any, ...]]:
    """The model, and the arguments that it was built with. Those at the `zeroed` places are replaced by 0."""
    module = _module_of(case)
    seed_all(case.seed)
    arguments = tuple(0.0 if place in zeroed else value for place, value in enumerate(module.get_init_inputs()))
    seed_all(case.seed)
    return module.Model(*arguments).to(case.device), arguments


def problem_of(case: Case) -> Problem:
    """It has no inputs yet. Dropout is off, also in a rate among the arguments, which a candidate's kernel may use."""
    module, (model, arguments) = _module_of(case), model_of(case)
    if not (case.workload.training and (rates := dropout.rates(model))):
        return Problem(model, (), arguments, case, vars(module)[CALLS_DROPOUT])
    del model
    model, arguments = model_of(case, _rate_positions(module, frozenset(rates)))
    dropout.switch_off_layers(model)
    return Problem(model, (), arguments, case, without_dropout=True)


def inputs_of(case: Case, draw: int) -> tuple[Any, ...]:
    seed_all(case.seed + 1 + draw)
    given = _module_of(case).get_inputs()
    inputs = tuple(given) if isinstance(given, list | tuple) else (given,)
    # Copies: the file may hand out the same tensors each time.
    return mapped(lambda x: copy_with_layout(x.detach(), device=case.device), inputs)


def half_type_of(workload: Workload, shape: Shape) -> Precision | None:
    """The half type that a workload runs in, if any.

    Unless the user names one, it is the type of most of the real numbers in the inputs, or else in the model.
    """
    if workload.precision in DTYPES:
        return workload.precision
    module = _module.__wrapped__(workload.source, workload.assignments(shape))

    def commonest_type() -> torch.dtype | None:
        real = [x for x in leaves(module.get_inputs()) if x.is_floating_point()]
        real = real or [x for x in module.Model(*module.get_init_inputs()).parameters() if x.is_floating_point()]
        counts: Counter[torch.dtype] = Counter()
        for x in real:
            counts[x.dtype] += x.numel()
        return max(counts, key=counts.__getitem__, default=None)

    dtype = None
    for device in ("meta", "cpu"):  # a file may need real values. One that fails on both says why when it is run
        with suppress(Exception), torch.device(device):
            dtype = commonest_type()
            break
    return next((name for name, half in DTYPES.items() if half == dtype), None)


def _elements(module: ModuleType) -> int:
    """Of the inputs and the model, counted on the meta device. A file that needs real values counts as small."""
    try:
        with torch.device("meta"):
            tensors = leaves((module.get_inputs(), state_of(module.Model(*module.get_init_inputs()))))
            return sum(tensor.numel() for tensor in tensors)
    except (RuntimeError, NotImplementedError, AssertionError) as error:
        if "overflow" in str(error):
            raise
        return 0


def shapes_of(workload: Workload, grid: Sequence[Assignments]) -> list[Shape]:
    found = []
    for chosen in grid:
        module = _module.__wrapped__(workload.source, chosen)
        values = {size: getattr(module, name, None) for size, name in workload.size_names.items()}
        sizes = {size: value for size, value in values.items() if type(value) is int}
        found.append(Shape(**sizes, elements=_elements(module), chosen=chosen))
    return found
