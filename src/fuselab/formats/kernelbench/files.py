"""Reads a reference and its candidates, without running them."""

import errno
import hashlib
import io
import os
import re
import shlex
import stat
import tokenize
import warnings
from collections.abc import Sequence
from pathlib import Path

from fuselab.formats.kernelbench import replies
from fuselab.formats.kernelbench.helpers import DEFINES_CANDIDATE, checksum_of, helpers_of
from fuselab.formats.kernelbench.syntax import TooCostly, syntax_error
from fuselab.spec.errors import UsageError
from fuselab.spec.files import File, Source
from fuselab.text import printable

MAX_BYTES = 2**20
MAX_NAME_BYTES = 120
MAX_CANDIDATES = 1000
MAX_MODELS = 250
LONGEST_LINE = 200
NO_TEXT = hashlib.sha256().hexdigest()  # the checksum of a file that could not be read
CODE = re.compile(r"^[ \t]*+(class|def|import|from|return)\s|[=(]", re.M)
PLAIN_ASCII = "# x.xn--bcher-kva\n"  # an encoding for source files leaves this alone, unlike hex, UTF-16 or idna
MARKDOWN = (".md", ".markdown")
MODEL_CLASS = re.compile(r"^class (Model|ModelNew)\b", re.M)
DOCUMENT = re.compile(  # a word in the name of a file that lies among replies, and is none
    r"(?<![a-z])(readme|notes?|todo|changelog|licen[sc]e|contributing|prompts?)(?![a-z])", re.I
)


class Unreadable(Exception):
    """A file holds no code that could be run. The message is a predicate, as in "is not UTF-8 text"."""

    def __init__(self, flaw: str, detail: str = "") -> None:
        super().__init__(flaw)
        self.detail = detail


def _quoted_line(text: str, number: int) -> str:
    """Quotes the line of that number, unless it is blank or past the end."""
    lines = text.split("\n")
    line = lines[number - 1] if number <= len(lines) else ""
    return f"line {number}: {printable(line.expandtabs(4)[:LONGEST_LINE])}" if line.strip() else ""


def _decoded(content: bytes, is_python: bool) -> str:
    """Decodes a file's content, with Unix newlines. Only a Python file can declare an encoding."""
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0] if is_python else "utf-8-sig"
        if PLAIN_ASCII.encode().decode(encoding) != PLAIN_ASCII:
            raise LookupError(encoding)
        with warnings.catch_warnings(action="ignore"):
            return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except (SyntaxError, LookupError, ValueError):
        if is_python and any(b"coding" in line for line in content.split(b"\n", 2)[:2]):
            raise Unreadable("cannot be read in the encoding that it declares; save it as UTF-8") from None
        raise Unreadable("is not UTF-8 text; save it as that") from None


def _text_of(path: Path) -> str:
    if path.suffix == ".ipynb":
        raise Unreadable("is a notebook; save its code as a .py file, as `jupyter nbconvert --to script` does")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe could wait for ever
        raise OSError(errno.EINVAL, "Not a regular file")
    if status.st_size > MAX_BYTES:
        raise Unreadable(f"is larger than the limit of {MAX_BYTES // 2**20} MiB")
    return _decoded(path.read_bytes(), is_python=path.suffix.lower() not in (*MARKDOWN, ".txt"))


def _code_of(text: str, wanted: str) -> str:
    """Returns valid Python as it is, and takes anything else for a reply that holds the code."""
    error = syntax_error(text)
    if error and "\0" not in text:
        text = replies.code_of(text, wanted)
        error = syntax_error(text)
    if error:
        flaw = f"is not Python, for there is a syntax error: {error}"
        if "\0" not in text and not CODE.search(text):
            raise Unreadable(f"{flaw}. It has no code in it, only text")
        raise Unreadable(flaw, _quoted_line(text, error.line) if error.line else "")
    if not re.search(rf"\b{wanted}\b|import \*", text):
        raise Unreadable(f"defines no class {wanted}")
    return text


def _read_error(path: Path, error: OSError) -> str:
    """Says why the file, or a helper of it, could not be read."""
    failed = Path(error.filename or path)
    reason = error.strerror or type(error).__name__
    if isinstance(error, FileNotFoundError) and os.path.islink(failed):  # noqa: PTH114
        reason = "Dangling symbolic link"
    return reason if failed.name == path.name else f"{reason} ({printable(failed.name)}, which it uses)"


def _real(path: Path | str) -> str:
    """The path without symbolic links. Unlike `Path.resolve`, it does not raise for a loop of them."""
    return os.path.realpath(path)


def _read_model(path: Path, role: str) -> File:
    """Reads a file that must define `Model`, and refuses one that does not."""
    model = read_file(path, "Model")
    if model.read_error:
        raise UsageError(f"the {role} {printable(str(path))} cannot be read: {model.read_error}")
    if model.flaw:
        raise UsageError(f"the {role} {printable(str(path))} {model.flaw}")
    return model


def read_file(path: Path, wanted: str) -> File:
    """Reads a file that must define the class `wanted`. One that cannot be run is returned with the reason."""
    if len(path.stem.encode(errors="replace")) > MAX_NAME_BYTES:
        raise UsageError(f"the name of {path} is longer than the limit of {MAX_NAME_BYTES} bytes")
    text = flaw = detail = helpers = ""
    try:
        text = _code_of(_text_of(path), wanted)
        helpers = checksum_of(helpers_of(path, text))
    except Unreadable as error:
        flaw = str(error)
        detail = error.detail
    except (replies.NoAnswer, TooCostly) as error:
        flaw = str(error)
    except OSError as error:
        return File(Source(str(path.absolute()), ""), checksum=NO_TEXT, read_error=_read_error(path, error))
    checksum = hashlib.sha256((text + flaw + detail).encode(errors="replace")).hexdigest()
    return File(Source(str(path.absolute()), text), flaw, detail, checksum, helpers)


def _is_reply(path: Path) -> bool:
    """True if a Markdown or text file among candidates is a model's reply, and not a document about them."""
    if DOCUMENT.search(path.stem):
        return False
    is_markdown = path.suffix.lower() in MARKDOWN
    try:
        text = _text_of(path)
    except (Unreadable, OSError):  # its row will say why
        return is_markdown
    if "class ModelNew" in text or replies.has_markers(text):
        return True
    # A refusal has no code at all, so all that sets other notes apart from one is their title.
    return is_markdown and (not text.lstrip().startswith("#") or replies.ends_in_code(text))


def _in_folder(folder: Path) -> list[Path]:
    """Lists all that is not hidden or a folder. That includes what cannot be read, such as a dangling link."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"the folder {printable(str(folder))} cannot be read: {error.strerror}") from None
    visible = [path for path in entries if not path.name.startswith(".") and path.name != "__init__.py"]
    return [path for path in visible if not os.path.isdir(path)]  # noqa: PTH112  (it raises without permission)


def _is_candidate(path: Path) -> bool:
    return path.suffix == ".py" or (path.suffix.lower() in (*MARKDOWN, ".txt") and _is_reply(path))


def _used_by(file: File) -> set[str]:
    """The real paths of a file's helpers."""
    return {_real(path) for path in helpers_of(Path(file.source.path), file.source.text)}


def _without_helpers(files: Sequence[File]) -> tuple[File, ...]:
    """Drops each file that another one imports, unless it defines a candidate itself."""
    used = {path for file in files if file.helpers for path in _used_by(file)}
    return tuple(
        file for file in files if _real(file.source.path) not in used or DEFINES_CANDIDATE.search(file.source.text)
    )


def _is_same_file(path: Path, other: str) -> bool:
    try:
        return path.samefile(other)
    except OSError:
        return False


def read_reference(name: str) -> File:
    """Reads the file that candidates are judged against, and refuses one that cannot be that."""
    if not os.path.isfile(name):  # noqa: PTH113
        raise UsageError(f"{name} is not a file")
    return _read_model(Path(name), "reference")


def refuse_swapped(first: str, others: Sequence[str]) -> None:
    """Refuses a check whose first argument holds candidates, where a later one is a reference."""

    def classes_in(name: str) -> set[str]:
        texts = (read_file(Path(name), wanted).source.text for wanted in ("Model", "ModelNew"))
        return {found for text in texts for found in MODEL_CLASS.findall(text)}

    if not (os.path.isdir(first) or classes_in(first) == {"ModelNew"}):  # noqa: PTH112
        return
    for name in others:
        if classes_in(name) == {"Model"}:
            order = shlex.join([name, first, *(other for other in others if other != name)])
            raise UsageError(
                printable(f"the arguments are swapped, for the reference comes first: fuselab check {order}")
            )


def read_candidates(names: Sequence[str], reference: File) -> tuple[File, ...]:
    """Reads the candidates in those files and folders, less the reference and any file that is only a helper."""
    paths: dict[str, Path] = {}
    for name in names:
        if not os.path.lexists(name):
            raise UsageError(f"{name} is not a file or a folder")
        inside = [Path(name)]
        if os.path.isdir(name):  # noqa: PTH112
            found = filter(_is_candidate, _in_folder(Path(name)))
            inside = [path for path in found if not _is_same_file(path, reference.source.path)]
        if not inside:
            raise UsageError(f"{Path(name)} has no .py file or reply to check; folders within it are not searched")
        paths |= {_real(path): path for path in inside}
    if len(paths) > MAX_CANDIDATES:
        raise UsageError(f"there are {len(paths):,} candidates, and the limit is {MAX_CANDIDATES:,}")
    used = _used_by(reference)
    files = (read_file(path, "ModelNew") for path in paths.values())
    return _without_helpers([file for file in files if not (file.flaw and _real(file.source.path) in used)])


def read_models(names: Sequence[str]) -> tuple[File, ...]:
    """Reads the files of `fuselab sweep MODEL.py...`. A folder stands for the Python files in it."""
    paths: dict[str, Path] = {}
    for given in map(Path, names):
        inside = [path for path in _in_folder(given) if path.suffix == ".py"] if given.is_dir() else [given]
        if not (inside and os.path.lexists(inside[0])):
            raise UsageError(f"{printable(str(given))} is neither a file nor a folder with .py files")
        paths |= {_real(path): path for path in inside}
    if len(paths) > MAX_MODELS:
        raise UsageError(f"there are {len(paths):,} models, and the limit is {MAX_MODELS:,}")
    models: dict[str, File] = {}
    for path in paths.values():
        model = _read_model(path, "model")
        if models.setdefault(model.stem, model) is not model:
            raise UsageError(f"two models would both be called {model.stem}; rename one of the files")
    return tuple(models.values())
