"""Writes a folder's views: results.csv, report.html and figure.svg, and a bench's scores."""

import pandas as pd

from fuselab.analysis import scores
from fuselab.report import eval_results, sol_traces
from fuselab.store import results
from fuselab.store.folder import SweepFolder, write_atomically
from fuselab.store.records import Sweep


def write(folder: SweepFolder, sweep: Sweep) -> pd.DataFrame:
    """Writes the views of those records, and returns the table of results.csv."""
    from fuselab.report import page  # seconds of imports, which a refusal should not wait for

    table = results.table(sweep)
    results.write_csv(folder.csv, table)
    if sweep.manifest.command == "bench":
        results.write_csv(folder.scores, scores.scored(table, sweep.manifest).scores)
        their_files = eval_results if sweep.manifest.its_bench.benchmark == "KernelBench" else sol_traces
        their_files.write(folder, sweep)
    rendered = page.render(sweep, table)
    write_atomically(folder.report, rendered.html)
    if rendered.figure:
        write_atomically(folder.figure, rendered.figure.svg)
    else:
        folder.figure.unlink(missing_ok=True)  # it would show rows that have since changed
    return table
