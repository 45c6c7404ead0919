"""Finds the files beside a user's file that it imports, compiles or includes, without running it."""

import ast
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fuselab.formats.kernelbench.syntax import tree_of

MOST_HELPERS = 1000
MOST_BYTES = 2**24  # that are read of each
MOST_NAMES = 10_000  # of the modules, and of the other files, that one file mentions
LONGEST_NAME = 300
DEFINES_CANDIDATE = re.compile(r"^[ \t]*+class ModelNew\b", re.M)
COMPILED = re.compile(r"(?<![\w./-])[\w./-]+\.(?:c|cc|cpp|cu|cuh|h|hpp|ptx)\b")


def _modules(node: ast.AST) -> list[str]:
    """Lists the modules that a statement may import."""
    if isinstance(node, ast.ImportFrom):  # what it imports may be a module too
        package = (node.module or "")[:LONGEST_NAME]
        return [".".join(filter(None, [package, alias.name])) for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """Yields the files that importing the module from this folder may run."""
    for part in module.split("."):
        yield folder / f"{part}.py"
        folder /= part
        if not os.path.isdir(folder):  # noqa: PTH112  (it raises for a name that is too long)
            return
        yield folder / "__init__.py"


def _imported(text: str, home: Path, folder: Path) -> Iterator[Path]:
    """Yields where each of a text's imports would be found in `home`, or a relative one from `folder`."""
    tree = tree_of(text) if "import" in text else None
    if tree is None:
        return
    imports: dict[tuple[int, str], None] = {}
    for node in ast.walk(tree):
        level = node.level if isinstance(node, ast.ImportFrom) else 0
        imports.update(dict.fromkeys((level, module) for module in _modules(node)))
    folders = [home, folder, *folder.parents]  # by the number of dots
    for level, module in itertools.islice(imports, MOST_NAMES):
        if level < len(folders):
            yield from _files_of(module, folders[level])


def _named(text: str, folder: Path) -> Iterator[Path]:
    """Yields where each source file or header that the text names would be."""
    names = dict.fromkeys(name for name in COMPILED.findall(text) if len(name) <= LONGEST_NAME)
    for name in itertools.islice(names, MOST_NAMES):
        yield from (folder / name, folder / name.lstrip("/"))  # as in f"{HERE}/gemm.cu"


def _content(helper: Path, home: Path) -> bytes | None:
    """Reads a helper, if there is such a file. One in the user's own folder that cannot be read raises OSError."""
    is_dangling = os.path.islink(helper) and not os.path.exists(helper)  # noqa: PTH110, PTH114
    if not (os.path.isfile(helper) or is_dangling):  # noqa: PTH113  (it raises for a name that is too long)
        return None
    try:
        with helper.open("rb") as stream:
            return stream.read(MOST_BYTES)
    except OSError:
        if helper.is_relative_to(home):
            raise
        return None


def helpers_of(path: Path, text: str) -> dict[Path, bytes]:
    """Finds the files that a file uses, and those that they use in turn, with their contents. `text` is its code."""
    path = Path(os.path.normpath(path.absolute()))
    found: dict[Path, bytes] = {}
    waiting = [(path, text)]
    while waiting and len(found) < MOST_HELPERS:
        file, code = waiting.pop()
        imported = _imported(code, path.parent, file.parent) if file == path or file.suffix == ".py" else ()
        mentioned = {Path(os.path.normpath(other)) for other in (*imported, *_named(code, file.parent))}
        for helper in mentioned.difference(found, [path]):
            content = _content(helper, path.parent)
            if content is not None:
                found[helper] = content
                waiting.append((helper, content.decode("utf-8-sig", "replace")))
    return found


def own_helpers(path: Path, text: str) -> list[Path]:
    """Lists those of a candidate's helpers that are its to read: in its folder or beneath, and no other candidate."""
    folder = Path(os.path.normpath(path.absolute())).parent
    beneath = {helper: content for helper, content in helpers_of(path, text).items() if helper.is_relative_to(folder)}
    return [
        helper for helper, content in beneath.items() if not DEFINES_CANDIDATE.search(content.decode(errors="replace"))
    ]


def checksum_of(helpers: dict[Path, bytes]) -> str:
    """Hashes helpers by name and content, so that their folder can move. Empty if there are none."""
    entries = sorted((path.name, hashlib.sha256(content).hexdigest()) for path, content in helpers.items())
    return hashlib.sha256(repr(entries).encode()).hexdigest() if entries else ""
