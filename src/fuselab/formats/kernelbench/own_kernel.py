"""Finds out whether a candidate runs any kernel of its own, or only PyTorch's operators."""

import os
import re
import sys
from types import FrameType
from typing import Any

from fuselab.formats.kernelbench.candidate import CandidateInstance

UNSEEN_CALLS = re.compile(r"\b(ctypes|cffi|numba|cupy|tilelang|cutlass)\b")  # Python's profiler misses these
TRITON_LAUNCHERS = ("triton/runtime/jit.py", "triton/runtime/interpreter.py")


def _custom_operator(frame: FrameType) -> bool:
    """True if the frame is a call of a registered operator that is not one of PyTorch's."""
    if not frame.f_code.co_filename.endswith("torch/_ops.py") or "self" not in frame.f_locals:
        return False
    fields = vars(frame.f_locals["self"])
    name = fields.get("_qualified_op_name") or fields.get("_name")
    return bool(name) and not name.startswith(("aten::", "prim"))


def from_calls(instance: CandidateInstance) -> bool | None:
    """Watches one call for an extension, a custom operator, Triton or compiled code. None if it could miss one."""
    libraries = {library.name.partition(".")[0] for library in instance.contender.folder.rglob("*.so")}
    found = False

    def note(frame: FrameType, event: str, function: Any) -> None:
        nonlocal found
        file = frame.f_code.co_filename
        in_extension = event == "c_call" and getattr(function, "__module__", None) in libraries
        compiled = file.startswith(os.environ["TORCHINDUCTOR_CACHE_DIR"]) or file.endswith(TRITON_LAUNCHERS)
        found = found or in_extension or compiled or _custom_operator(frame)

    instance()  # it may build
    with instance.watched():
        sys.setprofile(note)
        try:
            instance.call()
        finally:
            sys.setprofile(None)
    if not found and UNSEEN_CALLS.search(instance.contender.source.text):
        return None
    return found
