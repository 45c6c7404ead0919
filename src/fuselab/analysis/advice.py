"""What the owner of a model should use, what is worth fusing in it, and what the sweep left untried."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fuselab.analysis import overview, sustained, timings
from fuselab.analysis.kernels import own_times, time_in, trace_conflict
from fuselab.analysis.timings import CaseTimings, gain
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Outline
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import Effect
from fuselab.variants.registry import VARIANTS

BACK_END = "compiled_fuselab"  # the way to have the kernel of `tuned` in a model
# The variants that anyone can have by one call, from the least trouble up.
USABLE = ("eager", "compiled", "compiled_autotuned", BACK_END)
WORTHWHILE = 1.05  # a smaller gain repays neither a compiler nor a kernel
OUR_PASS = re.compile(r"fuselab::|::traced_pass$")  # a generated epilogue in a trace, on a GPU and on a CPU


def _lasting_gain(row: Row, over: Row) -> float:
    """Returns how many times faster a row is in short turns, or under sustained load if that was timed and is less."""
    in_short_turns = gain(row, over).value
    under_load = sustained.gain(row, over)
    return in_short_turns if under_load is None else min(in_short_turns, under_load)


def _beats(row: Row, other: Row) -> bool:
    """True if a row is faster than another clearly, and by a worthwhile margin."""
    return gain(row, other).is_clear_gain and _lasting_gain(row, other) >= WORTHWHILE


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What to use in one case."""

    row: Row
    rival: Row | None  # the fastest of the other usable variants
    over_rival: Effect | None

    @property
    def rivals_sustained_gain(self) -> float | None:
        """How many times faster the rival is under sustained load, if both were timed so on a GPU."""
        return sustained.gain(self.rival, self.row) if self.rival else None

    @property
    def is_in_doubt(self) -> bool:
        """True if the rival reads faster by a worthwhile margin, and only the noise keeps it from being chosen."""
        return self.rival is not None and _lasting_gain(self.rival, over=self.row) >= WORTHWHILE


def choice(case: CaseTimings) -> Choice | None:
    """Chooses the least troublesome variant that no other beats clearly, and by a worthwhile margin."""
    usable = [case.rows[name] for name in USABLE if name in case.rows]
    if not usable:
        return None

    def is_beaten(row: Row) -> bool:
        return any(_beats(other, row) for other in usable)

    chosen = next((row for row in usable if not is_beaten(row)), min(usable, key=lambda row: row.latency.median))
    rival = min((row for row in usable if row is not chosen), key=lambda row: row.latency.median, default=None)
    return Choice(row=chosen, rival=rival, over_rival=gain(chosen, rival) if rival else None)


def _leads_of_tuned(choices: Sequence[tuple[CaseTimings, Choice]]) -> dict[Shape, float]:
    """Finds the shapes at which `tuned` beats the choice, each with the gain that lasts."""
    leads = {}
    for case, chosen in choices:
        tuned = case.rows.get("tuned")
        if tuned and _beats(tuned, chosen.row):
            leads[case.shape] = _lasting_gain(tuned, chosen.row)
    return leads


@dataclass(frozen=True, kw_only=True)
class Room:
    """The most that fusion could gain in one case, with the library's GEMM."""

    shape: Shape
    baseline: Row  # the fastest
    gemm_ms: float

    @property
    def largest_gain(self) -> float:
        """The gain over that baseline if every step but the products cost nothing."""
        return max(1.0, self.baseline.latency.median / self.gemm_ms)

    @property
    def is_worthwhile(self) -> bool:
        return self.largest_gain >= WORTHWHILE


def _believable(case: CaseTimings, name: str) -> Row | None:
    """Returns a variant's row if it has a trace with a product, which agrees with its timing."""
    row = case.rows.get(name)
    return row if row and time_in(row, "gemm") and not trace_conflict(row) else None


def room(case: CaseTimings) -> Room | None:
    """Sets the fastest baseline against the time of the library's products alone, if a trace gives that."""
    baseline = case.best_of("baseline")
    traced = [row for name in ("eager", "separate", "fused") if (row := _believable(case, name))]
    if not (baseline and traced):
        return None
    return Room(shape=case.shape, baseline=baseline, gemm_ms=min(time_in(row, "gemm") for row in traced))


@dataclass(frozen=True)
class Steps:
    """Some of a model's steps, and their time beside the products, where a trace gives it."""

    whole: tuple[str, ...]
    in_part: tuple[str, ...]  # the epilogue has some of each of these, and Inductor the rest
    ms: float | None

    @property
    def count(self) -> int:
        return len(self.whole) + len(self.in_part)


def _steps(case: CaseTimings, outline: Outline) -> tuple[Steps, Steps]:
    """Returns the steps that fuselab fuses, timed as a kernel each, and those that it leaves to Inductor."""
    fusable = dict.fromkeys((*outline.inside, *outline.gathered))
    shared = tuple(name for name in fusable if name in outline.left)
    ours_ms = others_ms = None
    if separate := _believable(case, "separate"):
        beside = [(kernel.name, ms) for kernel, ms in own_times(separate) if kernel.role == "epilogue"]
        ours_ms = sum(ms for name, ms in beside if OUR_PASS.search(name))
        others_ms = sum(ms for _, ms in beside) - ours_ms
    fused = Steps(tuple(name for name in fusable if name not in shared), shared, ours_ms)
    left = Steps(tuple(name for name in outline.left if name not in shared), shared, others_ms)
    return fused, left


@dataclass(frozen=True, kw_only=True)
class Advice:
    """All that a sweep has to recommend for one model. `choice`, `room` and the steps are of `case`."""

    case: CaseTimings  # the one that the report explains
    choice: Choice
    room: Room | None
    fused: Steps
    left: Steps
    fusion_gain: Effect | None  # of `fused` over the fastest baseline
    shapes_by_choice: dict[str | None, list[Shape]]  # from the smallest up. None is for a choice in doubt
    leads_of_tuned: dict[Shape, float]  # its gains over the choice; empty if the back end itself was swept
    rooms: list[Room]  # at each shape that has one
    untimed: dict[str, Row | None]  # the usable variants that `case` lacks, with their rows if they have any
    skipped: list[Row]  # one for each shape at which no variant ran
    on_gpu: bool


def advice(sweep: Sweep, of_one_workload: Sequence[CaseTimings]) -> Advice | None:
    """Works out the advice for a model, if any usable variant of it was timed."""
    by_size = sorted(of_one_workload, key=lambda case: case.shape.order)
    choices = [(case, chosen) for case in by_size if (chosen := choice(case))]
    case = timings.focus(case for case, _ in choices)
    if not case:
        return None
    shapes_by_choice: dict[str | None, list[Shape]] = {}
    for one, chosen in choices:
        shapes_by_choice.setdefault(None if chosen.is_in_doubt else chosen.row.variant, []).append(one.shape)
    fused, left = _steps(case, sweep.evidence.outlines.get(case.workload, Outline()))
    baseline = case.best_of("baseline")
    rows = {row.variant: row for row in sweep.rows if (row.workload, row.shape) == (case.workload, case.shape)}
    forms = [VARIANTS[name].for_models_in(case.precision) for name in USABLE]
    on_its_device = [form.name for form in forms if sweep.manifest.machine.back_end in form.devices]
    has_back_end = any((row.workload, row.variant) == (case.workload, BACK_END) for row in sweep.rows)
    return Advice(
        case=case,
        choice=next(chosen for one, chosen in choices if one is case),
        room=room(case),
        fused=fused,
        left=left,
        fusion_gain=gain(case.rows["fused"], baseline) if baseline and "fused" in case.rows else None,
        shapes_by_choice=shapes_by_choice,
        leads_of_tuned={} if has_back_end else _leads_of_tuned(choices),
        rooms=[found for one in by_size if (found := room(one))],
        untimed={name: rows.get(name) for name in on_its_device if name not in case.rows},
        skipped=overview.wholly_skipped(row for row in sweep.rows if row.workload == case.workload),
        on_gpu=sweep.manifest.machine.is_gpu,
    )
