"""Sentences on a trace that is set aside, and on a time that is too good to be true."""

from fuselab.analysis.kernels import TraceConflict
from fuselab.report.notation import duration
from fuselab.verdicts.remarks import UnderFloor


def trace_conflict(conflict: TraceConflict) -> str:
    times = f"it has {duration(conflict.traced_ms)} of kernels, in a call of {duration(conflict.call_ms)}"
    return f"The trace of {conflict.variant} is set aside: {times}."


def under_floor(found: UnderFloor) -> str:
    return (
        f"Its time, {duration(found.median_ms)}, is under the physical floor of {duration(found.floor_ms)} "
        "that the measured ceilings give."
    )
