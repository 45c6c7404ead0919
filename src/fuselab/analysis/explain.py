"""Why one variant beats another in one case: the GEMM's part, fusion's part, the ladder and the tuned kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from fuselab.analysis.kernels import KernelFacts, main_kernel, share_of_ceiling, time_in, trace_conflict
from fuselab.analysis.timings import (
    CaseTimings,
    Effect,
    digits,
    duration,
    gain,
    is_library,
    latency,
    model_flops,
    products,
)
from fuselab.measure.readings import Ceilings
from fuselab.store.records import Row, Sweep

BROKEN_DOWN = ("manual_naive", "manual_registers")  # the rungs that also come unfused
CORNERS = ("library unfused", "library fused", "manual unfused", "manual fused")
CLOSE = 0.25  # a measurement within this share of its prediction agrees with it
TRAFFIC = {  # counters that a rung's idea may lower
    "sectors_per_request": "sectors a load request",
    "load_requests": "global load requests",
    "shared_loads": "shared-memory loads",
}


@dataclass(frozen=True)
class Breakdown:
    """{library, manual} x {unfused, fused}. The gap between the two fused variants is exactly `gemm_ms + fusion_ms`."""

    manual: str
    ms: dict[str, float]  # by CORNERS
    gap: Effect  # the library's gain, both fused
    gemm: Effect  # the library's gain, both unfused
    library_fusion: Effect
    manual_fusion: Effect

    @property
    def gemm_ms(self) -> float:
        return self.ms["manual unfused"] - self.ms["library unfused"]

    @property
    def fusion_ms(self) -> float:
        return self.ms["manual fused"] - self.ms["library fused"] - self.gemm_ms

    @property
    def is_in_the_gemm(self) -> bool:
        side = self.gap.compared_with()
        return side * self.gemm_ms >= side * self.fusion_ms

    @property
    def sentence(self) -> str:
        claim = f"fused is {self.gap.in_brief} {self.manual}"
        if not (side := self.gap.compared_with()):
            return f"{claim}, so there is no gap to explain."
        gemm, fusion = side * self.gemm_ms, side * self.fusion_ms
        reason, part = ("the GEMM", gemm) if self.is_in_the_gemm else ("how the epilogue is fused", fusion)
        share = "the whole" if part > 0.995 * (gemm + fusion) else f"{duration(part)} of the"
        return f"{claim}, and {reason} accounts for {share} gap of {duration(gemm + fusion)}."


def breakdowns(case: CaseTimings) -> list[Breakdown]:
    found = []
    for manual in BROKEN_DOWN:
        names = dict(zip(CORNERS, ("separate", "fused", f"{manual}_unfused", manual), strict=True))
        if all(name in case.rows for name in names.values()):
            separate, fused, unfused, inside = (case.rows[name] for name in names.values())
            ms = {corner: latency(case.rows[name]).median for corner, name in names.items()}
            gap, gemm = gain(fused, inside), gain(separate, unfused)
            found.append(Breakdown(manual, ms, gap, gemm, gain(fused, separate), gain(inside, unfused)))
    return found


@dataclass(frozen=True)
class Rung:
    row: Row
    ms: float
    gain: Effect | None  # over the rung below
    share_of_ceiling: float | None
    kernel: KernelFacts | None
    evidence: str


def largest_fall(before: KernelFacts | None, after: KernelFacts | None) -> str:
    if not (before and after):
        return ""
    falls = {
        what: (old, new)
        for name, what in TRAFFIC.items()
        if (old := before.counters.get(name)) and (new := after.counters.get(name)) and old > 1.5 * new
    }
    if not falls:
        return ""
    what, (old, new) = max(falls.items(), key=lambda item: item[1][0] / item[1][1])
    return f"{digits(old / new)}x fewer {what}"


def ladder(sweep: Sweep, case: CaseTimings) -> list[Rung]:
    """The manual GEMMs with the epilogue inside, each against the one that it builds on."""
    rungs = {name: row for name, row in case.rows.items() if row.family == "manual_gemm" and "_unfused" not in name}
    found = []
    for name, row in rungs.items():
        kernel, below = main_kernel(sweep, row), rungs.get(sweep.manifest.variants[name].builds_on or "")
        step = gain(row, below) if below else None
        evidence = largest_fall(main_kernel(sweep, below), kernel) if below else ""
        share = share_of_ceiling(row, sweep.evidence.ceilings)
        found.append(Rung(row, latency(row).median, step, share, kernel, evidence))
    return found


@dataclass(frozen=True)
class Prediction:
    """What fusing the library GEMM's epilogue should save, and what it did. All times in ms."""

    case: CaseTimings
    bytes_saved: int
    launches_saved: int | None
    predicted: float
    measured: float
    low: float
    high: float
    effect: Effect
    fits_cache: bool

    @property
    def unexplained(self) -> float:
        return self.measured - self.predicted

    @property
    def share(self) -> float | None:
        """Of the prediction that was measured, rounded as it is shown."""
        return round(self.measured / self.predicted, 2) if self.predicted > 0 else None

    @property
    def is_close(self) -> bool:
        return self.share is not None and abs(self.share - 1) <= CLOSE

    @property
    def is_noisy(self) -> bool:
        return self.high - self.low > self.predicted

    @property
    def outcome(self) -> str:
        side = f"within {CLOSE:.0%}" if self.is_close else "saves less" if self.unexplained < 0 else "saves more"
        return side + ", but noisy" * self.is_noisy


def prediction(case: CaseTimings, ceilings: Ceilings | None, gpu: bool) -> Prediction | None:
    separate, fused = case.rows.get("separate"), case.rows.get("fused")
    if not (separate and fused and ceilings):
        return None
    launches = None
    if gpu and separate.footprint and fused.footprint:
        launches = len(separate.footprint.kernels) - len(fused.footprint.kernels)
    saved, slow, quick = separate.work.bytes - fused.work.bytes, latency(separate), latency(fused)
    return Prediction(
        case,
        saved,
        launches,
        predicted=1e3 * saved / ceilings.bytes_per_s + (launches or 0) * ceilings.launch_ms,
        measured=slow.median - quick.median,
        low=slow.low - quick.high,
        high=slow.high - quick.low,
        effect=gain(fused, separate),
        fits_cache=4 * case.gemm.batch * case.gemm.out_features <= ceilings.cache_bytes,
    )


def on_fusion(cases: Sequence[CaseTimings]) -> str:
    pairs = [(case.shape, case.rows.get("fused"), case.rows.get("separate")) for case in cases]
    gains = [(gain(fused, separate), shape) for shape, fused, separate in pairs if fused and separate]
    if not gains:
        return ""
    low, high = (extreme(gains, key=lambda pair: pair[0].value) for extreme in (min, max))
    least, most = (
        f"{effect.times} at {shape}" + " (within the noise)" * (not effect.compared_with())
        for effect, shape in (low, high)
    )
    return f"Fusing the library's epilogue gives {f'from {least} to {most}' if gains[1:] else least}."


def on_predictions(predictions: Sequence[Prediction]) -> str:
    """Counts the outcomes that the table shows."""
    if not predictions:
        return ""
    missed = [p for p in predictions if not p.is_close]
    short = [p for p in missed if p.unexplained < 0]
    counts = f"{len(predictions) - len(missed)} of {len(predictions)} shapes"
    text = f"The time that it saves is within {CLOSE:.0%} of the prediction at {counts}."
    if short:
        text += f" It saves less at {len(short)}"
        if cached := sum(p.fits_cache for p in short):
            text += f"; at {cached} of those the output fits in the last-level cache, which the prediction ignores"
        text += "."
    if more := len(missed) - len(short):
        text += f" It saves more at {more}."
    if noisy := sum(p.is_noisy for p in predictions):
        text += f" At {noisy} of the shapes the noise is larger than the prediction, and so cannot test it."
    return text


def on_gemm_share(case: CaseTimings) -> str:
    """The bound on what any fusion can give, unless the timings contradict it."""
    row, fused = case.rows.get("separate"), case.rows.get("fused")
    if not row or not (gemm := time_in(row, "gemm")):
        return ""
    if conflict := trace_conflict(row):
        return conflict
    total = gemm + time_in(row, "epilogue")
    if fused and round((measured := gain(fused, row)).value, 2) > round(total / gemm, 2):
        return f"The trace of separate is set aside: its epilogue is too short to explain fusion's {measured.times}."
    share = f"The GEMM takes {gemm / total:.1%} of the kernels' time in separate"
    return f"{share}, so even an epilogue that cost nothing would gain only {digits(total / gemm)}x."


def beyond_fp32(sweep: Sweep, row: Row | None) -> str:
    """The reason for a win, where the row does what the fp32 units cannot."""
    ceilings = sweep.evidence.ceilings
    if not (row and ceilings and row.work.unit != "fp32" and (share := share_of_ceiling(row, ceilings))):
        return ""
    rate, limit = model_flops(row) / latency(row).median / 1e9, ceilings.flops_per_s["fp32"] / 1e12
    if rate <= limit:
        return ""
    return (
        f"It delivers {digits(rate)} TFLOP/s of fp32 results, past the {digits(limit)} that the fp32 units can do, "
        f"because it multiplies on the tensor cores instead: {products(row)} {row.work.unit} "
        f"products for each one, at {share:.0%} of their measured ceiling."
    )


def tuned(sweep: Sweep, case: CaseTimings) -> list[str]:
    """How the fastest tuned kernel stands against the library, and what the evidence gives as the reason."""
    row, rival = case.best(lambda row: row.family == "tuned"), case.best(is_library)
    if not (row and rival):
        return []
    effect = gain(row, rival)
    found = [f"{row.variant} is {effect.in_brief} {rival.variant}, the fastest fp32 variant with the library GEMM."]
    share, theirs = (share_of_ceiling(one, sweep.evidence.ceilings) for one in (row, rival))
    if effect.compared_with() > 0 and (reason := beyond_fp32(sweep, row)):
        found.append(reason)
    elif share and theirs:
        mine = f"It runs at {share:.0%} of the measured {row.work.unit} ceiling"
        found.append(f"{mine}, and {rival.variant} at {theirs:.0%} of the fp32 one.")
    kernels = main_kernel(sweep, row), main_kernel(sweep, rival)
    busy, rivals = (kernel.counters.get("tensor_pipe_percent") if kernel else None for kernel in kernels)
    if busy is not None and rivals is not None:
        found.append(f"The tensor pipe is active {busy:.0f}% of its GEMM's time, and {rivals:.0f}% of the library's.")
    return found
