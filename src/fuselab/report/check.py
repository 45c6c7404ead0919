"""What a check's report says and shows."""

from typing import Any

import pandas as pd

from fuselab.analysis import candidates, kernels, timings
from fuselab.report import figures, grids
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Sweep

MOST_DRAWN = 40  # candidates in one figure; the tables have them all


def content(sweep: Sweep, table: pd.DataFrame) -> dict[str, Any]:
    outcomes = candidates.outcomes(sweep.rows)
    # A reference that is in a half type by itself is judged in that class, whatever was asked for.
    of_eager = (row.precision for row in sweep.rows if row.variant == BASELINE)
    precision = next(of_eager, sweep.manifest.config["precision"])
    cases = candidates.sound_cases(timings.cases(sweep), outcomes)
    focus = timings.focus(cases)
    ranked = candidates.ranked(focus) if focus else []
    places = {row.variant: place for place, row in enumerate(ranked)}
    lines = {row.key: line for row, line in zip(sweep.rows, table.to_dict("records"), strict=True)}
    outcomes.sort(key=lambda one: (one.status != "correct", places.get(one.row.variant, len(places))))
    # A correct candidate's line is that of the size which the headline speaks of.
    shown = [focus.rows.get(one.row.variant, one.row) if focus else one.row for one in outcomes]
    found: dict[str, Any] = {
        "question": "Which of these kernels are right, and which are fast?",
        "answer": candidates.tally(outcomes),
        "outcomes": [(one, row, lines[row.key]) for one, row in zip(outcomes, shown, strict=True)],
        "focus": focus,
        "precision": precision,
        "main": None,
        "findings": [],
    }
    if not focus:
        return found
    drawn = [row for rank, row in enumerate(ranked) if rank < MOST_DRAWN or row.family != "candidate"]
    eager = focus.rows.get(BASELINE)
    return found | {
        "answer": found["answer"] + candidates.headline(focus),
        "main": figures.latencies(drawn, focus, sweep.manifest.machine.name, precision),
        "reasons": [(row, reason) for row in ranked if (reason := candidates.reason(row, eager))],
        "kernels": kernels.of_rows(sweep, ranked),
        "accuracy": figures.accuracy(focus._replace(rows={row.variant: row for row in drawn}), precision),
        "speedups": grids.speedups(cases),
    }
