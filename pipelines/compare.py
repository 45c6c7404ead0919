"""`fuselab compare`: says what changed between two folders, and passes only if nothing can have regressed."""

import json
from argparse import Namespace
from typing import Any

import pandas as pd

from fuselab.analysis import regressions
from fuselab.analysis.scores import scored
from fuselab.report import terminal
from fuselab.report.wording import on_regressions
from fuselab.run import provenance
from fuselab.spec import config
from fuselab.spec.errors import UsageError
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Sweep

COULD_NOT_TELL = 3  # the exit status


def _scores_by_side(old: Sweep, new: Sweep) -> dict[str, pd.DataFrame]:
    """Scores both, if both are benches."""
    if not old.manifest.command == new.manifest.command == "bench":
        return {}
    sides = {"old": old, "new": new}
    return {side: scored(results.table(sweep), sweep.manifest).scores for side, sweep in sides.items()}


def _json_keys(change: regressions.Change | None) -> dict[str, Any]:
    if not change:
        return {"outcome": "same", "change": on_regressions.UNCHANGED, "regression": False, "undecided": False}
    return {
        "outcome": change.outcome,
        "change": on_regressions.detail(change.basis),
        "regression": change.regression,
        "undecided": change.undecided,
    }


def _json_rows(old: Sweep, new: Sweep, found: regressions.Changes) -> list[dict[str, Any]]:
    """Lists the new sweep's rows and those that only the old one has, each with what changed."""
    lines: dict[str, dict[str, Any]] = {}
    for sweep in (old, new):
        keys = [row.key for row in sweep.rows]
        lines |= dict(zip(keys, results.rows_for_json(sweep), strict=True))
    changes = {change.key: change for change in found.rows}
    return [line | _json_keys(changes.get(key)) for key, line in lines.items()]


def main(arguments: Namespace) -> int:
    threshold = config.load(arguments.overrides).threshold
    old = SweepFolder(arguments.old).read()
    new = SweepFolder(arguments.new).read()
    scores = _scores_by_side(old, new)
    old = regressions.paired_with(old, new)
    if {row.key for row in old.rows}.isdisjoint(row.key for row in new.rows):
        raise UsageError("the two folders have no row in common: no variant has the same workload and sizes in both")
    found = regressions.compare(old, new, threshold)
    differences = provenance.differences(old.manifest, new.manifest)

    for side, lines in scores.items():
        print(f"{side.upper()}\n{terminal.of_scores(lines)}\n")
    print(terminal.of_comparison(found, differences, threshold, brief=bool(scores)))
    if arguments.json_to:
        answer = {"rows": _json_rows(old, new, found), "differences": differences}
        answer |= {f"{side}_scores": results.for_json(lines) for side, lines in scores.items()}
        print(json.dumps(answer), file=arguments.json_to)
    if found.regressions:
        return 1
    return COULD_NOT_TELL if found.undecided else 0
