"""What a sweep's report says and shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from fuselab.analysis import (
    advice,
    claims,
    depth,
    fusion,
    gaps,
    half_types,
    models,
    overview,
    steps,
    sustained,
    timings,
    training,
    tuned,
    winners,
)
from fuselab.analysis.timings import CaseTimings
from fuselab.report import depth as depth_figure
from fuselab.report import failures, figures, glossary, sizes, tables
from fuselab.report import steps as steps_figure
from fuselab.report.canvas import Picture
from fuselab.report.wording import (
    on_advice,
    on_claims,
    on_fusion,
    on_gaps,
    on_half_types,
    on_models,
    on_overview,
    on_tuned,
    on_winners,
)
from fuselab.report.wording.on_gaps import Opening
from fuselab.spec.shapes import Shape
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import Effect, speedup

MOST_MODELS_DRAWN = 3  # with more, one figure shows them all, and each model has its text and tables only


@dataclass(frozen=True, kw_only=True)
class _WorkloadPart:
    """What topics.html shows of one workload that has timed rows."""

    name: str
    focus: CaseTimings  # the case that is explained
    recommendation: on_advice.Recommendation | None  # for a user's model
    # At that case:
    headline: list[str]
    by_speed: list[tuple[Row, Effect | None]]  # each row with its speed-up
    passes: list[training.ByPass]  # of a training step
    breakdowns: list[gaps.Breakdown]
    gemm_share: str
    kernels: list[tables.KernelLine]
    ladder: list[steps.Rung]
    tuned: list[str]
    on_front: str
    # Across its shapes:
    varies_depth_only: bool
    sustained: dict[Shape, list[sustained.Line]]
    predictions: list[fusion.Prediction]
    on_fusion: list[str]
    across_sizes: list[str]
    ranking: list[dict[Any, Any]]
    speedups: tables.Grid | None
    errors: tables.Grid | None
    maps: list[tables.Grid]
    # Its figures, if they are drawn:
    steps: Picture | None = None
    time_by_kernel: Picture | None = None
    roofline: Picture | None = None
    accuracy: Picture | None = None
    scaling: list[Picture] = field(default_factory=list)
    by_depth: list[Picture] = field(default_factory=list)


def _by_speed(case: CaseTimings) -> list[Row]:
    """Sorts a case's rows from the fastest down, those in its own type first."""
    return sorted(case.rows.values(), key=lambda row: (row.precision != case.precision, row.latency.median))


def _with_gemm(cases: Sequence[CaseTimings]) -> list[CaseTimings]:
    return [case for case in cases if case.has_gemm]


def _is_built_in(sweep: Sweep, workload: str) -> bool:
    return workload not in sweep.manifest.workload_paths


def _timed_rows(sweep: Sweep, workload: str) -> list[Row]:
    """Lists a workload's rows that have a timing, disturbed or not."""
    return [row for row in sweep.rows if row.workload == workload and row.timing]


def _predictions(sweep: Sweep, cases: Sequence[CaseTimings]) -> list[fusion.Prediction]:
    on_gpu = sweep.manifest.machine.is_gpu
    found = (fusion.prediction(case, sweep.evidence.ceilings, on_gpu=on_gpu) for case in cases)
    return [prediction for prediction in found if prediction]


def _part_of(sweep: Sweep, cases: Sequence[CaseTimings], table: pd.DataFrame) -> _WorkloadPart:
    """Makes the text and the tables from one workload's cases. Most of them need a case to have a GEMM."""
    with_gemm = _with_gemm(cases)
    if_several = with_gemm if len(with_gemm) > 1 else []
    focus = timings.focus(with_gemm or cases)
    assert focus is not None
    timed = _timed_rows(sweep, focus.workload)
    predictions = _predictions(sweep, with_gemm)
    sustained_lines = {case.shape: sustained.lines(case) for case in with_gemm}
    found = None if _is_built_in(sweep, focus.workload) else advice.advice(sweep, cases)
    return _WorkloadPart(
        name=focus.workload,
        focus=focus,
        recommendation=on_advice.recommendation(found) if found else None,
        headline=on_winners.headline(winners.winner_of(focus), focus.precision),
        by_speed=[(row, speedup(row, focus.eager)) for row in _by_speed(focus)],
        passes=[split for split in map(training.by_pass, _by_speed(focus)) if split],
        breakdowns=gaps.breakdowns(focus),
        gemm_share=on_fusion.bound(fusion.bound(focus)),
        kernels=tables.kernel_lines(sweep, focus.rows.values()),
        ladder=steps.ladder(sweep, focus),
        tuned=on_tuned.against_library(tuned.against_library(sweep, focus)) if with_gemm else [],
        on_front=on_winners.pareto_front(winners.pareto_front(focus)),
        varies_depth_only=timings.series(with_gemm, depth.DEPTH) == [list(cases)],
        sustained={shape: lines for shape, lines in sustained_lines.items() if lines},
        predictions=predictions,
        on_fusion=[on_fusion.gains(fusion.gains(with_gemm)), on_fusion.predictions(predictions)],
        across_sizes=[
            on_overview.disturbed(timed),
            on_winners.overall(winners.overall(cases)),
            on_winners.wins_over_library(winners.wins_over_library("manual_gemm", if_several)),
            on_winners.wins_over_library(winners.wins_over_library("tuned", if_several)),
        ],
        ranking=overview.ranking(table[table.workload == focus.workload]).to_dict("records") if len(cases) > 1 else [],
        speedups=tables.speedups(cases, list(dict.fromkeys(row.shape for row in timed))),
        errors=tables.errors(timed),
        maps=tables.maps(if_several),
    )


def _with_figures(part: _WorkloadPart, sweep: Sweep, cases: Sequence[CaseTimings]) -> _WorkloadPart:
    focus = part.focus
    its_steps = steps.steps(sweep, focus) if focus.has_gemm else []
    return replace(
        part,
        steps=steps_figure.figure(its_steps, focus, sweep.manifest.machine),
        time_by_kernel=figures.time_by_kernel(focus),
        roofline=sizes.roofline(_with_gemm(cases), sweep.evidence.ceilings),
        accuracy=figures.accuracy(focus, focus.precision),
        scaling=sizes.scaling(_with_gemm(cases)),
        by_depth=depth_figure.figures(depth.curves(_with_gemm(cases)), sweep.manifest.machine),
    )


def _parts(sweep: Sweep, cases: Sequence[CaseTimings], table: pd.DataFrame, *, drawn: bool) -> list[_WorkloadPart]:
    """Makes a part for each workload that was timed. The first answers the report's question, if any can."""
    parts = []
    for name in sweep.manifest.workloads:
        own = [case for case in cases if case.workload == name]
        if own:
            part = _part_of(sweep, own, table)
            parts.append(_with_figures(part, sweep, own) if drawn else part)
    return sorted(parts, key=lambda part: not part.breakdowns)


def opening(sweep: Sweep, case: CaseTimings | None) -> Opening:
    """Asks and answers why the winner of that case wins.

    Without the four rows that split the gap it says who won, and without a case which rows are correct.
    """
    if not case:
        correct = sum(row.verdict.status == "correct" for row in sweep.rows)
        why = "Every timing was disturbed." if any(row.timing for row in sweep.rows) else "Nothing was timed."
        return Opening("Which variants are right?", [f"{correct} of {len(sweep.rows)} rows are correct.", why])
    breakdowns = gaps.breakdowns(case)
    if not breakdowns:
        return Opening("Which variant is fastest?", on_winners.headline(winners.winner_of(case), case.precision))
    question, answer = on_gaps.opening(breakdowns[0], gaps.manual_gemms(case), sweep.manifest.machine)
    lead = tuned.against_pytorch(case)
    last = on_tuned.against_pytorch(lead) if lead else f"All of these compute in {case.precision}."
    return Opening(question, [*answer, last])


def _first_screen(
    sweep: Sweep, parts: Sequence[_WorkloadPart], standings: Sequence[models.Standing]
) -> tuple[Opening, Picture | None]:
    """Gives the opening and the main figure: of all the models if they have standings, or else of the first part."""
    machine = sweep.manifest.machine.name
    if standings:
        count = len(sweep.manifest.workloads)
        held = models.sustained_gains(standings)
        of_models = Opening(f"How much faster can these {count} models run?", on_models.across(standings, count, held))
        return of_models, figures.across_models(standings, machine)
    if not parts:
        return opening(sweep, None), None
    first = parts[0]
    focus = first.focus
    is_of_depth = first.varies_depth_only and bool(first.by_depth)
    if is_of_depth:
        main = first.by_depth[0]
    elif first.breakdowns and first.steps and not first.recommendation:
        main = first.steps
    else:
        main = figures.latencies(_by_speed(focus), focus, machine, focus.precision)
    if first.recommendation:
        return Opening(f"How should {first.name} run?", first.recommendation.use), main
    if is_of_depth:
        return Opening(f"What is fusion worth at each depth, in {focus.precision}?", first.on_fusion[:1]), main
    return opening(sweep, focus), main


def _claims(sweep: Sweep, cases: Sequence[CaseTimings]) -> list[on_claims.WordedClaim]:
    """Tests the claims, which are about fusing a whole epilogue, on the built-in models' forward passes that had it."""
    manifest, outlines = sweep.manifest, sweep.evidence.outlines
    built_in = [name for name in manifest.workloads if _is_built_in(sweep, name)]
    fused_whole = [name for name in built_in if name not in outlines or not outlines[name].left]
    if not fused_whole or any(row.backward for row in sweep.rows):
        return []
    tested = claims.claims(sweep, [case for case in _with_gemm(cases) if case.workload in fused_whole])
    return [on_claims.worded(found, manifest.machine) for found in tested]


def content(sweep: Sweep, table: pd.DataFrame) -> dict[str, Any]:
    """Gives the variables of sweep.html."""
    manifest = sweep.manifest
    outlines = sweep.evidence.outlines
    cases = timings.cases(sweep)
    many = len(manifest.workloads) > MOST_MODELS_DRAWN
    parts = _parts(sweep, cases, table, drawn=not many)
    standings = models.standings(cases) if many else []
    (question, answer), main = _first_screen(sweep, parts, standings)
    constants = {name: outline.constant for name, outline in outlines.items() if outline.constant is not None}
    failed = failures.shown(sweep)
    types = timings.types_by_workload(sweep)
    skipped = overview.wholly_skipped(sweep.rows)
    in_half = half_types.of(sweep)
    return {
        "question": question,
        "answer": answer,
        "main": main,
        "unexpected": [on_overview.surprise(surprise) for surprise in overview.surprises(sweep)],
        "library": on_claims.library(manifest.machine),
        "is_training": any(row.backward for row in sweep.rows),
        "on_half_types": [on_half_types.scope(found) for found in in_half],
        "slow_types": [on_half_types.slowness(found) for found in in_half if found.slowness],
        "many": many,
        "workloads": parts,
        "only_disturbed": {
            name: tables.errors(timed)
            for name in manifest.workloads
            if (timed := _timed_rows(sweep, name)) and all(part.name != name for part in parts)
        },
        "not_run": {
            name: on_overview.skipped_cases([row for row in skipped if row.workload == name])
            for name in manifest.workloads
        },
        "standings": standings,
        "on_gaps": on_models.gaps(models.gaps_over([part.focus for part in parts])),
        "traced": {name: on_models.steps(outline, types[name]) for name, outline in outlines.items() if name in types},
        "constants": {name: on_models.constant_output(value) for name, value in constants.items()},
        "failures": failed,
        "definitions": glossary.definitions(failure.row for failure in failed),
        "verdicts": {
            name: tables.verdicts([row for row in sweep.rows if row.workload == name]) for name in manifest.workloads
        },
        "claims": _claims(sweep, cases),
    }
