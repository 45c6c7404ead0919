"""Notices a build that fails inside a candidate's `try`, after which it usually falls back to PyTorch."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from fuselab.runtime import diagnostics, heartbeat
from fuselab.runtime.serving import is_users
from fuselab.spec.files import File, Source
from fuselab.text import TERMINAL_CODE

MAY_CATCH = re.compile(r"\bexcept\b|\bsuppress\b")
COMPILER = re.compile(r"\b(nvcc|g?cc|clang|ninja|c?make)\b|[gc]\+\+")
first_errors: dict[Source, str] = {}  # by candidate, for as long as this process lives, as its import does


def _is_build_error(error: BaseException) -> bool:
    if isinstance(error, subprocess.CalledProcessError) and COMPILER.search(str(error.cmd)):
        return True
    return isinstance(error, Exception) and heartbeat.came_from_a_compiler(error)


@contextmanager
def recording(file: File) -> Iterator[None]:
    """Keeps in `first_errors` the first build error that reaches the user's code and that it does not let through.

    Its hook slows each Python call, so this is not for timed calls, and a file that can catch nothing is spared it.
    """
    if not (file.helpers or MAY_CATCH.search(file.source.text)):
        yield
        return
    errors: list[str] = []

    def on_event(frame: FrameType, event: str, raised: Any) -> Any:
        if event == "exception":
            kind, error, traceback = raised
            if _is_build_error(error.with_traceback(traceback)):
                errors.append(f"{kind.__name__}: {error}")
        return on_event

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        name = frame.f_code.co_filename
        if name.startswith("<") or not is_users(name):
            return None
        frame.f_trace_lines = False
        return on_event

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
    if errors:
        first_errors.setdefault(file.source, diagnostics.summary(TERMINAL_CODE.sub("", errors[0])))
