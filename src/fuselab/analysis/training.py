"""How the time of a training step divides between its two passes."""

from dataclasses import dataclass

from fuselab.analysis.kernels import own_times, trace_conflict
from fuselab.store.records import Row


@dataclass(frozen=True, kw_only=True)
class Pass:
    """The traced time of one pass."""

    gemm_ms: float  # with the epilogues that run inside the products
    other_ms: float


@dataclass(frozen=True, kw_only=True)
class ByPass:
    """One variant's training step."""

    row: Row
    passes: tuple[Pass, Pass] | None  # forward and backward. None if the trace disagrees with the timing
    saved_bytes: int


def by_pass(row: Row) -> ByPass | None:
    """Splits a row by its trace, if it is a training step that has one."""
    if not row.footprint or row.footprint.saved_bytes is None:
        return None

    def one_pass(*, is_backward: bool) -> Pass:
        own = [(kernel.role, ms) for kernel, ms in own_times(row) if kernel.is_backward == is_backward]
        gemm_ms = sum(ms for role, ms in own if role == "gemm")
        return Pass(gemm_ms=gemm_ms, other_ms=sum(ms for role, ms in own if role != "gemm"))

    passes = None if trace_conflict(row) else (one_pass(is_backward=False), one_pass(is_backward=True))
    return ByPass(row=row, passes=passes, saved_bytes=row.footprint.saved_bytes)
