"""What a bench's report says and shows."""

from typing import Any

import pandas as pd

from fuselab.analysis import bench, candidates, scores
from fuselab.report import curves, glossary
from fuselab.report.wording import on_bench
from fuselab.store import results
from fuselab.store.records import Bench, ProblemNumber, Sweep

MARKS = {"faster": "▲", "correct": "✓", "wrong": "✗", "failed": "!", "open": "?"}  # readable without the colours

Line = dict[Any, Any]  # of the table of attempts, by column


def _look(attempt: Line) -> str:
    """Chooses an attempt's key in MARKS."""
    if attempt["correct"]:
        return "faster" if attempt["speedup"] > 1 else "correct"
    if attempt["status"] in scores.NOT_JUDGED:
        return "open"
    return "wrong" if attempt["status"] == "wrong" else "failed"


def _lines(attempts: pd.DataFrame) -> list[Line]:
    return attempts.reset_index(names="variant").to_dict("records")


def _grid(attempts: pd.DataFrame, record: Bench) -> dict[str, dict[str, list[Line]]]:
    """Sorts the attempts by problem, then by run, and then by sample."""
    names = {number: name for name, number in record.problems.items()}
    grid: dict[str, dict[str, list[Line]]] = {}
    for number in sorted(names):
        grid[names[number]] = {run: [] for run in record.runs}
    for attempt in _lines(attempts.sort_values("sample")):
        problem = names[ProblemNumber(attempt["level"], attempt["problem"])]
        grid[problem][attempt["run"]].append(attempt | {"look": _look(attempt)})
    return grid


def content(sweep: Sweep, table: pd.DataFrame) -> dict[str, Any]:
    """Gives the variables of bench.html."""
    record = sweep.manifest.its_bench
    found = scores.scored(table, sweep.manifest)
    attempts = found.attempts
    examples = bench.examples_by_kind(attempts)
    # At several sizes, an attempt's link leads to its first failure. Without a row it leads to the table of all rows.
    deciding = {outcome.row.variant: outcome.row for outcome in candidates.outcomes(sweep.rows)}
    anchors = {name: f"attempt-{place}" if name in deciding else "all" for place, name in enumerate(record.attempts)}
    caught = [row for row in sweep.rows if row.verdict.caught_build]
    return {
        "question": "How many of these kernels are right, and fast?",
        "answer": on_bench.headline(found, record.benchmark),
        "main": curves.figure(found, record),
        "caveats": on_bench.caveats(attempts),
        "left_out": on_bench.left_out(record),
        "scores": found.scores.to_dict("records"),
        "largest_k": len(found.scores.dropna(axis=1).filter(like="pass_at_").columns),  # that all the runs have
        "precisions": list(table.precision.unique()) or [sweep.manifest.config["precision"]],
        "kinds": bench.failures_by_kind(attempts).to_dict("index"),
        "examples": examples.to_dict("index"),
        "definitions": glossary.definitions(deciding[variant] for variant in examples.variant),
        "grid": _grid(attempts, record),
        "marks": MARKS,
        "there_only": _lines(bench.passed_there_only(attempts)),
        "here_only": _lines(bench.passed_here_only(attempts)),
        "without_a_kernel": _lines(bench.without_a_kernel(attempts)),
        "unknown_kernel": _lines(bench.with_an_unknown_kernel(attempts)),
        "caught_builds": {row.variant: results.caught_build_note(row) for row in caught},
        "undecidable": bench.undecidable(table).to_dict("records"),
        "anchors": anchors,
        "targets": {row.key: anchors[name] for name, row in deciding.items()},
    }
