"""Finds out whether a candidate runs any kernel of its own, or only PyTorch's operators."""

import os
import re
import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch.profiler import record_function

from fuselab.build import extensions
from fuselab.formats.kernelbench.candidate import CandidateInstance

RANGE = "a kernel of its own"
UNSEEN_CALLS = re.compile(r"\b(ctypes|cffi|numba|cupy|tilelang|cutlass)\b")  # Python's profiler misses these
TRITON_LAUNCHERS = ("triton/runtime/jit.py", "triton/runtime/interpreter.py")


def _custom_operator(frame: FrameType) -> bool:
    """True if the frame is a call of a registered operator that is not one of PyTorch's."""
    if not frame.f_code.co_filename.endswith("torch/_ops.py") or "self" not in frame.f_locals:
        return False
    fields = vars(frame.f_locals["self"])
    name = fields.get("_qualified_op_name") or fields.get("_name")
    return bool(name) and not name.startswith(("aten::", "prim", "profiler::"))


class _OwnCalls:
    """Python's profile function. It notes each call of an extension, a custom operator, Triton or compiled code."""

    def __init__(self) -> None:
        self.found = False
        self._libraries = {library.name.partition(".")[0] for library in extensions.build_folder().rglob("*.so")}
        self._range = ExitStack()
        self._ends_at: tuple[FrameType, tuple[str, ...]] | None = None  # the frame and the events that end the call

    def _is_own(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        is_compiled = file.startswith(os.environ["TORCHINDUCTOR_CACHE_DIR"]) or file.endswith(TRITON_LAUNCHERS)
        return is_compiled or _custom_operator(frame)

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self._ends_at:
            if frame is self._ends_at[0] and event in self._ends_at[1]:
                self._range.close()
                self._ends_at = None
            return
        if event == "c_call" and getattr(function, "__module__", None) in self._libraries:
            self._ends_at = frame, ("c_return", "c_exception")
        elif event == "call" and self._is_own(frame):
            self._ends_at = frame, ("return",)
        else:
            return
        self.found = True
        self._range.enter_context(record_function(RANGE))


def from_calls(instance: CandidateInstance) -> bool | None:
    """Watches one call of an instance that has built what it builds. None if it could have missed a kernel.

    For a profiler that is running, it marks each call of the candidate's own as a range with the name `RANGE`.
    """
    calls = _OwnCalls()
    with instance.watched():
        sys.setprofile(calls)
        try:
            instance.call()
        finally:
            sys.setprofile(None)
    if not calls.found and UNSEEN_CALLS.search(instance.contender.source.text):
        return None
    return calls.found
