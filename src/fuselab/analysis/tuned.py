"""How the tuned kernel stands against the library and against PyTorch, and what the evidence gives as the reason."""

from dataclasses import dataclass
from typing import NamedTuple

from fuselab.analysis import sustained
from fuselab.analysis.kernels import main_kernel, share_of_ceiling
from fuselab.analysis.timings import CaseTimings, gain, is_library, is_tuned, model_flops
from fuselab.measure.readings import Ceilings
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import Effect
from fuselab.verdicts import Precision


@dataclass(frozen=True, kw_only=True)
class BeyondFp32:
    """The tuned kernel gives fp32 results faster than the fp32 units can, since it uses the tensor cores."""

    tflops: float
    fp32_tflops: float  # the ceiling of the fp32 units
    share_of_ceiling: float  # of the tensor cores


class BothSides(NamedTuple):
    """One measure, of the tuned kernel and of its rival."""

    tuned: float
    rival: float


@dataclass(frozen=True, kw_only=True)
class AgainstLibrary:
    """The fastest tuned kernel against the fastest variant with the library's GEMM."""

    row: Row
    rival: Row
    effect: Effect
    beyond_fp32: BeyondFp32 | None  # the reason for a clear win, if it is that
    shares_of_ceiling: BothSides | None
    tensor_pipe_percent: BothSides | None


def _beyond_fp32(row: Row, ceilings: Ceilings | None) -> BeyondFp32 | None:
    share = share_of_ceiling(row, ceilings)
    if not (ceilings and share) or row.work.unit == row.precision:
        return None
    tflops = model_flops(row) / row.latency.median / 1e9
    fp32_tflops = ceilings.flops_per_s["fp32"] / 1e12
    if tflops <= fp32_tflops:
        return None
    return BeyondFp32(tflops=tflops, fp32_tflops=fp32_tflops, share_of_ceiling=share)


def _tensor_pipe_percent(sweep: Sweep, row: Row) -> float | None:
    kernel = main_kernel(sweep, row)
    return kernel.counters.get("tensor_pipe_percent") if kernel else None


def against_library(sweep: Sweep, case: CaseTimings) -> AgainstLibrary | None:
    """Compares the two, if the case has both."""
    row = case.best(is_tuned)
    rival = case.best(is_library)
    if not (row and rival):
        return None
    ceilings = sweep.evidence.ceilings
    effect = gain(row, rival)
    share = share_of_ceiling(row, ceilings)
    rivals_share = share_of_ceiling(rival, ceilings)
    busy = _tensor_pipe_percent(sweep, row)
    rival_busy = _tensor_pipe_percent(sweep, rival)
    return AgainstLibrary(
        row=row,
        rival=rival,
        effect=effect,
        beyond_fp32=_beyond_fp32(row, ceilings) if effect.is_clear_gain else None,
        shares_of_ceiling=BothSides(share, rivals_share) if share and rivals_share else None,
        tensor_pipe_percent=None if busy is None or rival_busy is None else BothSides(busy, rival_busy),
    )


class AgainstPyTorch(NamedTuple):
    """The gain of `tuned` over the best baseline."""

    in_turns: Effect
    sustained: float | None
    precision: Precision  # of both


def against_pytorch(case: CaseTimings) -> AgainstPyTorch | None:
    """Compares the two, if the case has both. Only on a GPU does it give the gain under sustained load."""
    row = case.rows.get("tuned")
    baseline = case.best_of("baseline")
    if not (row and baseline):
        return None
    return AgainstPyTorch(gain(row, baseline), sustained.speedup(case, row), case.precision)
