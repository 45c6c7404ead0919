"""What fusing the library GEMM's epilogue gains, what it should gain, and what it could gain at most."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuselab.analysis.gaps import library_twins
from fuselab.analysis.kernels import TraceConflict, time_in, trace_conflict
from fuselab.analysis.timings import CaseTimings
from fuselab.measure.readings import Ceilings
from fuselab.spec.shapes import Shape
from fuselab.spec.terms import bytes_a_value
from fuselab.store.speedups import Effect

CLOSE = 0.25  # a measurement within this share of its prediction agrees with it


class FusionGain(NamedTuple):
    """The gain from fusing at one shape."""

    shape: Shape
    effect: Effect
    saves_a_pass: bool  # otherwise the two variants are alike, and the effect is noise


def gains(cases: Sequence[CaseTimings]) -> list[FusionGain]:
    """Lists the gain in each case that has both rows."""
    found = []
    for case in cases:
        if twins := library_twins(case):
            found.append(FusionGain(case.shape, twins.fusion, saves_a_pass=not twins.are_alike))
    return found


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The time that fusing should save at one shape, and the time that it did save."""

    shape: Shape
    bytes_saved: int
    launches_saved: int | None  # on a GPU, where both rows were traced
    predicted_ms: float
    measured_ms: float
    low_ms: float  # these two are the ends of the measurement's interval
    high_ms: float
    effect: Effect
    fits_cache: bool  # the output fits in the last-level cache, which the prediction ignores

    @property
    def share(self) -> float | None:
        """The measurement over the prediction, rounded to whole percent as it is shown."""
        return round(self.measured_ms / self.predicted_ms, 2) if self.predicted_ms > 0 else None

    @property
    def is_close(self) -> bool:
        return self.share is not None and abs(self.share - 1) <= CLOSE

    @property
    def falls_short(self) -> bool:
        """True if fusing saves clearly less than was predicted."""
        return not self.is_close and self.measured_ms < self.predicted_ms

    @property
    def is_noisy(self) -> bool:
        """True if the measurement is too uncertain to test the prediction."""
        return self.high_ms - self.low_ms > self.predicted_ms


def prediction(case: CaseTimings, ceilings: Ceilings | None, *, on_gpu: bool) -> Prediction | None:
    """Predicts the saving from the bytes and the launches that fusing saves, and sets the measurement beside it."""
    twins = library_twins(case)
    if not (twins and ceilings) or twins.are_alike:
        return None
    unfused, fused = twins
    bytes_saved = unfused.work.bytes - fused.work.bytes
    predicted_ms = 1e3 * bytes_saved / ceilings.bytes_per_s
    launches_saved = None
    if on_gpu and unfused.footprint and fused.footprint:
        launches_saved = len(unfused.footprint.kernels) - len(fused.footprint.kernels)
        predicted_ms += launches_saved * ceilings.launch_ms
    return Prediction(
        shape=case.shape,
        bytes_saved=bytes_saved,
        launches_saved=launches_saved,
        predicted_ms=predicted_ms,
        measured_ms=unfused.latency.median - fused.latency.median,
        low_ms=unfused.latency.low - fused.latency.high,
        high_ms=unfused.latency.high - fused.latency.low,
        effect=twins.fusion,
        fits_cache=bytes_a_value(case.precision) * case.gemm.batch * case.gemm.out_features <= ceilings.cache_bytes,
    )


@dataclass(frozen=True)
class GemmShare:
    """The GEMM's part of the unfused kernels' time, which bounds what any fusion can gain."""

    gemm_ms: float
    total_ms: float

    @property
    def largest_gain(self) -> float:
        """The gain from an epilogue that cost nothing."""
        return self.total_ms / self.gemm_ms


@dataclass(frozen=True)
class GainPastTheBound:
    """Fusing gained more than the trace allows, so the trace is not to be believed."""

    measured: Effect


def bound(case: CaseTimings) -> GemmShare | GainPastTheBound | TraceConflict | None:
    """Bounds the gain of any fusion by the trace of `separate`, unless the timings contradict that trace."""
    unfused = case.rows.get("separate")
    if not (unfused and time_in(unfused, "gemm")):
        return None
    if conflict := trace_conflict(unfused):
        return conflict
    gemm_ms = time_in(unfused, "gemm")
    share = GemmShare(gemm_ms, total_ms=gemm_ms + time_in(unfused, "epilogue"))
    twins = library_twins(case)
    if twins and round(twins.fusion.low, 2) > round(share.largest_gain, 2):
        return GainPastTheBound(twins.fusion)
    return share
