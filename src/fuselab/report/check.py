"""What a check's report says and shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from fuselab.analysis import candidates, timings
from fuselab.analysis.candidates import Outcome
from fuselab.analysis.timings import CaseTimings
from fuselab.report import failures, figures, glossary, tables
from fuselab.report.wording import on_candidates, on_probes
from fuselab.spec.terms import BASELINE
from fuselab.store import results
from fuselab.store.records import Row, Sweep
from fuselab.verdicts import Precision

MOST_DRAWN = 40  # candidates in one figure; the tables have them all


class _Entry(NamedTuple):
    """A candidate in the table of verdicts."""

    outcome: Outcome
    row: Row  # at the size that is shown
    line: dict[Any, Any]  # that row's, in the flat table


def _precision(sweep: Sweep) -> Precision:
    """The class that was judged in. A reference written in a half type is judged in that, whatever was set."""
    of_eager = (row.precision for row in sweep.rows if row.variant == BASELINE)
    return next(of_eager, sweep.manifest.config["precision"])


def _entries(sweep: Sweep, table: pd.DataFrame, outcomes: Sequence[Outcome], focus: CaseTimings | None) -> list[_Entry]:
    """Lists the correct candidates from the fastest down, at the size that the headline speaks of. The rest follow."""
    at_focus = {row.variant: row for row in candidates.ranked(focus)} if focus else {}
    places = {variant: place for place, variant in enumerate(at_focus)}
    lines = {row.key: line for row, line in zip(sweep.rows, table.to_dict("records"), strict=True)}
    entries = []
    for outcome in sorted(
        outcomes, key=lambda one: (one.status != "correct", places.get(one.row.variant, len(places)))
    ):
        row = at_focus.get(outcome.row.variant, outcome.row)
        entries.append(_Entry(outcome, row, lines[row.key]))
    return entries


def _failed_probes(sweep: Sweep) -> dict[str, list[str]]:
    """Gives, by variant, the probes that it fails at any size."""
    by_variant: dict[str, list[Row]] = {}
    for row in sweep.rows:
        by_variant.setdefault(row.variant, []).append(row)
    return {variant: results.failed_probes(rows) for variant, rows in by_variant.items()}


def _on_speed(sweep: Sweep, cases: Sequence[CaseTimings], focus: CaseTimings) -> dict[str, Any]:
    """Gives the variables that need a timing."""
    precision = _precision(sweep)
    ranked = candidates.ranked(focus)
    drawn = [row for place, row in enumerate(ranked) if place < MOST_DRAWN or row.family != "candidate"]
    return {
        "main": figures.latencies(drawn, focus, sweep.manifest.machine.name, precision),
        "reasons": [(one.row, on_candidates.against_eager(one)) for one in candidates.against_eager(focus)],
        "kernels": tables.kernel_lines(sweep, ranked),
        "accuracy": figures.accuracy(focus.only(drawn), precision),
        "speedups": tables.speedups(cases),
    }


def content(sweep: Sweep, table: pd.DataFrame) -> dict[str, Any]:
    """Gives the variables of check.html."""
    outcomes = candidates.outcomes(sweep.rows)
    cases = candidates.without_failures(timings.cases(sweep), outcomes)
    focus = timings.focus(cases)
    entries = _entries(sweep, table, outcomes, focus)
    answer = on_candidates.tally(outcomes)
    if focus:
        answer += on_candidates.headline(candidates.fastest(focus), focus.eager)
    return {
        "question": "Which of these kernels are right, and which are fast?",
        "answer": answer,
        "outcomes": entries,
        "definitions": glossary.definitions(entry.row for entry in entries),
        "focus": focus,
        "precision": _precision(sweep),
        "failures": failures.shown(sweep),
        "probed": [(row, on_probes.summary(row.verdict.probes)) for row in sweep.rows if row.verdict.probes],
        "fails_on": _failed_probes(sweep),
        **(_on_speed(sweep, cases, focus) if focus else {"main": None}),
    }
