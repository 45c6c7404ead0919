"""Finds out whether a candidate runs any kernel of its own, or only PyTorch's operators."""

import os
import re
import sys
from types import FrameType
from typing import Any

from fuselab.measure import trace
from fuselab.spec.workloads import Case
from fuselab.variants.candidate import Candidate

UNSEEN_CALLS = re.compile(r"\b(ctypes|cffi|numba|cupy|tilelang|cutlass)\b")  # Python's profiler misses these
TRITON_LAUNCHERS = ("triton/runtime/jit.py", "triton/runtime/interpreter.py")


def _custom_operator(frame: FrameType) -> bool:
    """True if the frame is a call of a registered operator that is not one of PyTorch's."""
    if not frame.f_code.co_filename.endswith("torch/_ops.py") or "self" not in frame.f_locals:
        return False
    fields = vars(frame.f_locals["self"])
    name = fields.get("_qualified_op_name") or fields.get("_name")
    return bool(name) and not name.startswith(("aten::", "prim"))


def from_calls(candidate: Candidate) -> bool | None:
    """Watches one call for an extension, a custom operator, Triton or compiled code. None if it could miss one."""
    libraries = {library.name.partition(".")[0] for library in candidate.folder.rglob("*.so")}
    found = False

    def note(frame: FrameType, event: str, function: Any) -> None:
        nonlocal found
        file = frame.f_code.co_filename
        in_extension = event == "c_call" and getattr(function, "__module__", None) in libraries
        compiled = file.startswith(os.environ["TORCHINDUCTOR_CACHE_DIR"]) or file.endswith(TRITON_LAUNCHERS)
        found = found or in_extension or compiled or _custom_operator(frame)

    candidate()  # it may build
    with candidate.watched():
        sys.setprofile(note)
        try:
            candidate.call()
        finally:
            sys.setprofile(None)
    if not found and UNSEEN_CALLS.search(candidate.source.text):
        return None
    return found


def from_launches(case: Case, candidate: Candidate) -> bool:
    """Profiles one call on a GPU, and looks for a launch outside PyTorch's operators. Time nothing here afterwards."""
    events, _ = trace.record(case, [candidate], [1])
    operators = [event for event in events if event.get("cat") == "cpu_op" and event["name"].startswith("aten::")]
    calls = [event for event in events if event.get("cat") in trace.CUDA_CALLS]
    launches = [call for call in calls if "Launch" in call["name"]]
    return any(not any(trace.covers(operator, launch) for operator in operators) for launch in launches)
