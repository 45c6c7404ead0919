"""Says what a text of Python is and does, without running it.

Python's compiler takes quadratic time or memory on some texts, such as `import a.a.a...`, and cannot be interrupted.
So a long text is first compiled in a process with limits, which runs this file with only the standard library.
"""

import ast
import codeop
import dis
import functools
import json
import re
import resource
import subprocess
import sys
import warnings
from types import CodeType
from typing import NamedTuple

LONG_TEXT = 2**15  # characters
MOST_CPU_S = 3
MOST_MEMORY = 2**30  # bytes
NOT_PYTHON = (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError)


class TooCostly(Exception):
    """Python cannot compile the text within the limits."""


class CompileError(NamedTuple):
    """Why a text does not compile."""

    message: str  # Python's. It has none for a text that is nested too deeply
    line: int | None = None

    def __str__(self) -> str:
        if self.line is None:
            return self.message or "it is nested too deeply"
        return f"{self.message} at line {self.line}"


def _compiled(text: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(text, "", "exec", dont_inherit=True)


def _error_in(text: str) -> CompileError | None:
    try:
        _compiled(text)
    except SyntaxError as error:
        return CompileError(error.msg, error.lineno or 1)
    except NOT_PYTHON as error:
        return CompileError(str(error))
    return None


@functools.lru_cache(8)
def syntax_error(text: str) -> CompileError | None:
    """Finds why the text does not compile, if it does not. It may raise TooCostly."""
    if len(text) <= LONG_TEXT:
        return _error_in(text)
    command = [sys.executable, "-I", "-S", __file__]
    child = subprocess.run(command, input=text.encode(errors="surrogatepass"), capture_output=True, check=False)
    if child.returncode:
        raise TooCostly(f"takes Python more than the limit of {MOST_CPU_S} s or {MOST_MEMORY >> 30} GiB to compile")
    fields = json.loads(child.stdout)
    return CompileError(*fields) if fields else None


def tree_of(text: str) -> ast.Module | None:
    """Parses a text, or returns None if that cannot be done within the limits."""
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
    """True if the text ends inside a statement, or inside the class of that name before its `forward` returns."""
    if error := syntax_error(text):
        return bool(error.message) and _is_incomplete(text)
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
    """Finds the names that one scope binds, and the global ones that it reads before that."""
    bound: set[str] = set()
    read: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            bound.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and instruction.argval not in bound:
            read.add(instruction.argval)
    return bound, read


def names_of(text: str) -> Names | None:
    """Finds the global names that a text binds and needs. None if it does not compile."""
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


def _main() -> None:
    """Limits this process, compiles its standard input, and prints the error as JSON."""
    for kind, most in {resource.RLIMIT_CPU: MOST_CPU_S, resource.RLIMIT_AS: MOST_MEMORY}.items():
        inherited = resource.getrlimit(kind)[1]
        limit = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
        resource.setrlimit(kind, (limit, limit))
    found = _error_in(sys.stdin.buffer.read().decode(errors="surrogatepass"))
    sys.stdout.buffer.write(json.dumps(found, ensure_ascii=False).encode(errors="replace"))


if __name__ == "__main__":
    _main()
