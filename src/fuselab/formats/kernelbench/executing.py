"""Runs a user's file as a module, with some of its top-level sizes set."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from fuselab.formats.kernelbench import dropout
from fuselab.formats.kernelbench.workloads import assigned_by
from fuselab.pytorch.flags import Flags
from fuselab.spec.cases import Case
from fuselab.spec.files import Source
from fuselab.spec.shapes import Assignments
from fuselab.text import digest
from fuselab.verdicts.endings import Halt, Unjudged

CALLS_DROPOUT = "__calls_dropout__"  # a name in a reference's module
REQUIRED = ("Model", "get_inputs", "get_init_inputs")


class ChangedSize(NamedTuple):
    """A top-level size that the overrides change, directly or not. Its values are source text."""

    name: str
    default: str
    present: str


def _with_settings(tree: ast.Module, settings: Mapping[str, str]) -> ast.Module:
    """Sets each name right after the file's own assignment to it, so that whatever the file derives from it follows."""
    statements, tree.body = tree.body, []
    for statement in statements:
        tree.body.append(statement)
        for name in assigned_by(statement):
            if name in settings:
                tree.body += ast.parse(f"{name} = {settings[name]}").body
    return tree


@contextmanager
def importing_beside(source: Source) -> Iterator[None]:
    """Lets a user's file import those beside it, and leaves no __pycache__ in its folder."""
    sys.argv = [source.path]
    folder = str(Path(source.path).parent)
    if folder not in sys.path:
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


def run_reference(source: Source, sizes: Assignments = ()) -> ModuleType:
    """Runs a reference at those sizes, with its calls of dropout switched off. It halts if a name is missing."""
    tree = reference_tree(source, sizes)
    calls_dropout = dropout.switch_off_calls(tree)
    with Flags().applied():  # undoes any global flag that the file sets, so that the baseline stays fp32
        module = run_as_module(source, tree, sizes, {CALLS_DROPOUT: calls_dropout})
    if missing := [name for name in REQUIRED if not hasattr(module, name)]:
        raise Halt(Unjudged(f"It does not define {' or '.join(missing)}."))
    return module


_run_once = functools.cache(run_reference)


def reference_module(case: Case) -> ModuleType:
    """The module of a case's workload, which is run once in a process."""
    return _run_once(case.workload.source, case.workload.assignments(case.shape))


def _is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, tuple | list) and all(map(_is_size, value)))


@functools.lru_cache(8)
def _changed_sizes(case: Case) -> list[ChangedSize]:
    defaults = vars(run_reference(case.workload.source))
    present = vars(reference_module(case))
    return [
        ChangedSize(name, repr(default), repr(present[name]))
        for name, default in defaults.items()
        if _is_size(default) and _is_size(present.get(name)) and default != present[name]
    ]


def sizes_in(candidate: Source, case: Case) -> tuple[ChangedSize, ...]:
    """Lists the changed sizes of the reference that a candidate mentions."""
    mentioned = set(case.workload.top_level_names).intersection(re.findall(r"\w+", candidate.text))
    if not (mentioned and case.workload.assignments(case.shape)):
        return ()
    return tuple(size for size in _changed_sizes(case) if size.name in mentioned)


def candidate_tree(source: Source, case: Case) -> ast.Module:
    """Parses a candidate. Where it repeats one of the reference's sizes, it gets the override too.

    A name with another value, such as an `N` that is its tile's width, is its own.
    """
    settings = {}
    for name, default, present in sizes_in(source, case):
        has_the_default = f"f'{{{name}!r}}' == {default!r}"  # needs no built-in, which the file may have redefined
        settings[name] = f"{present} if {has_the_default} else {name}"
    return _with_settings(ast.parse(source.text), settings)
