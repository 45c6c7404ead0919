"""Two sweeps' records -> what changed."""

import json
from argparse import Namespace
from typing import Any

from fuselab.analysis import bench, regressions
from fuselab.report import terminal
from fuselab.run import provenance
from fuselab.spec import config
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Sweep


def _rows(old: Sweep, new: Sweep, found: regressions.Changes) -> list[dict[str, Any]]:
    """NEW's rows and those that only OLD has, each with what changed."""
    lines = {
        row.key: line
        for sweep in (old, new)
        for row, line in zip(sweep.rows, results.for_json(results.table(sweep)), strict=True)
    }
    changes = {change.key: change for change in found.rows}
    unchanged = regressions.Change("", "same", "it has the same verdict, and was not timed in both")
    return [
        line | {"outcome": change.outcome, "change": change.detail, "regression": change.regression}
        for key, line in lines.items()
        for change in [changes.get(key, unchanged)]
    ]


def main(arguments: Namespace) -> int:
    threshold = config.load(arguments.overrides).threshold
    old, new = SweepFolder(arguments.old).read(), SweepFolder(arguments.new).read()
    both = {"old": old, "new": new} if old.manifest.bench and new.manifest.bench else {}
    scores = {side: bench.scored(results.table(sweep), sweep.manifest).scores for side, sweep in both.items()}
    old = regressions.paired_with(old, new)
    found = regressions.compare(old, new, threshold)
    differences = provenance.differences(old.manifest, new.manifest)
    for side, lines in scores.items():
        print(f"{side.upper()}\n{terminal.of_scores(lines)}\n")
    print(terminal.of_comparison(found, differences, threshold, brief=bool(scores)))
    if arguments.json:
        answer = {"rows": _rows(old, new, found), "differences": differences}
        answer |= {f"{side}_scores": results.for_json(lines) for side, lines in scores.items()}
        print(json.dumps(answer), file=arguments.json)
    return 1 if any(change.regression for change in found.rows) else 0
