"""Says what a text of Python is and does, without running it.

Python's compiler takes quadratic time or memory on some texts, such as `import a.a.a...`, and cannot be interrupted.
So a long text is first compiled in a process with limits, which runs this file with only the standard library.
"""

import ast
import codeop
import dis
import functools
import re
import resource
import subprocess
import sys
import warnings
from types import CodeType
from typing import NamedTuple

LONG_TEXT = 2**15  # characters
MOST_CPU_S, MOST_MEMORY = 3, 2**30
TOO_DEEP = "it is nested too deeply"
NOT_PYTHON = (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError)


class TooCostly(Exception):
    """Python cannot compile the text within the limits."""


def _compiled(text: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(text, "", "exec", dont_inherit=True)


def _error_in(text: str) -> str:
    try:
        _compiled(text)
    except SyntaxError as error:
        return f"{error.msg} at line {error.lineno or 1}"
    except NOT_PYTHON as error:
        return str(error) or TOO_DEEP
    return ""


@functools.lru_cache(8)
def syntax_error(text: str) -> str:
    """Why the text does not compile, or else an empty string. It may raise TooCostly."""
    if len(text) <= LONG_TEXT:
        return _error_in(text)
    command = [sys.executable, "-I", "-S", __file__]
    child = subprocess.run(command, input=text.encode(errors="surrogatepass"), capture_output=True, check=False)
    if child.returncode:
        raise TooCostly(f"takes Python more than the limit of {MOST_CPU_S} s or {MOST_MEMORY >> 30} GiB to compile")
    return child.stdout.decode()


def tree_of(text: str) -> ast.Module | None:
    """None if the text cannot be parsed."""
    try:
        if len(text) > LONG_TEXT and syntax_error(text):
            return None
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (*NOT_PYTHON, TooCostly):
        return None


def _is_incomplete(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            return codeop.compile_command(text, symbol="exec") is None
    except NOT_PYTHON:
        return False


def stops_early(text: str, name: str) -> bool:
    """Whether the text ends inside a statement, or inside the class of that name before its `forward` has returned."""
    if error := syntax_error(text):
        return error != TOO_DEEP and _is_incomplete(text)
    tree = tree_of(text)
    last = tree.body[-1] if tree and tree.body else None
    if not isinstance(last, ast.ClassDef) or last.name != name:
        return False
    for method in last.body:
        if isinstance(method, ast.FunctionDef) and method.name == "forward":
            return not any(isinstance(node, ast.Return) for node in ast.walk(method))
    return not any(isinstance(base, ast.Name) and base.id == "Model" for base in last.bases)  # which has a forward


class Names(NamedTuple):
    """The global names of a piece of code."""

    bound: set[str]  # `*` stands for those of a wildcard import
    needed_at_once: set[str]  # it reads them as it runs, and has not bound them by then
    needed_later: set[str]  # its functions and classes read them, and it never binds them


def _bound_and_read(code: CodeType) -> tuple[set[str], set[str]]:
    """The names that one scope binds, and the global ones that it reads before that."""
    bound: set[str] = set()
    read: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            bound.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and instruction.argval not in bound:
            read.add(instruction.argval)
    return bound, read


def names_of(text: str) -> Names | None:
    """None if the text does not compile."""
    if syntax_error(text):
        return None
    try:
        module = _compiled(text)
    except NOT_PYTHON:  # the other process had more room to recurse
        return None
    bound, at_once = _bound_and_read(module)
    if re.search(r"\bimport \*", text):
        bound.add("*")
    later: set[str] = set()
    waiting = list(module.co_consts)
    while waiting:
        inner = waiting.pop()
        if isinstance(inner, CodeType):
            later |= _bound_and_read(inner)[1]
            waiting += inner.co_consts
    return Names(bound, at_once - {"__annotations__"}, later - bound)


if __name__ == "__main__":
    for kind, most in {resource.RLIMIT_CPU: MOST_CPU_S, resource.RLIMIT_AS: MOST_MEMORY}.items():
        inherited = resource.getrlimit(kind)[1]
        limit = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
        resource.setrlimit(kind, (limit, limit))
    found = _error_in(sys.stdin.buffer.read().decode(errors="surrogatepass"))
    sys.stdout.buffer.write(found.encode(errors="replace"))
