"""Writes a folder's views: the CSV, the report, and whatever else its command has."""

import pandas as pd

from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Sweep


def write(folder: SweepFolder, sweep: Sweep) -> pd.DataFrame:
    """Writes the views of those records, and returns the table of results.csv."""
    from fuselab.report import bench, page  # seconds of imports, which a refusal should not wait for

    writers = {"sweep": page.write, "check": page.write, "bench": bench.write}
    table = results.table(sweep)
    writers[sweep.manifest.command](folder, sweep, table)
    return table
