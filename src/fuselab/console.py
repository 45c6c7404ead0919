"""What a sweep prints: a progress bar while it runs, and a short summary at the end."""

import math
import shlex
import sys
from collections.abc import Sequence

import pandas as pd
from tqdm import tqdm

from fuselab.analysis import overview
from fuselab.records import SweepFolder
from fuselab.tracking.store import without_password

TOP, MOST_SURPRISES = 5, 10


def progress_bar(rows: int) -> tqdm:
    """No estimate of the time left: shapes grow as the sweep goes on, so it would always be too low."""
    layout = "{percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} rows, {elapsed}  {desc}"
    return tqdm(total=rows, bar_format=layout, mininterval=0.1 if sys.stderr.isatty() else math.inf)


def summary(table: pd.DataFrame, surprises: Sequence[str]) -> str:
    lines = []
    for workload, rows in table.groupby("workload", sort=False):
        ranked = overview.ranking(rows)
        best = ranked[ranked.precision == "fp32"].head(TOP)
        if best.empty:
            continue
        against = "speed-up over eager" if best.speedup.notna().any() else "time as a multiple of the fastest"
        lines.append(f"\n{workload}: the fastest in fp32, by mean {against}")
        for place, entry in enumerate(best.to_dict("records"), 1):
            ratio = entry["behind"] if math.isnan(entry["speedup"]) else entry["speedup"]
            record = f"fastest at {entry['wins']} of {entry['shapes']} shapes"
            lines.append(f"  {place}. {entry['variant']:<26}{ratio:6.2f}x   {record}")

    lines.append("")
    for title, rows in (("Sound", table[table.family != "faulty"]), ("Faulty", table[table.family == "faulty"])):
        if len(rows):
            counts = ", ".join(f"{count} {status}" for status, count in rows.status.value_counts().items())
            lines.append(f"{title} variants' rows: {counts}")
    if len(table) and (table.status == "skipped").all():
        lines.append(f"Nothing ran. {table.cause.iloc[0]}")
    lines += [f"FINDING: {text}" for text in surprises[:MOST_SURPRISES]]
    if len(surprises) > MOST_SURPRISES:
        lines.append(f"... and {len(surprises) - MOST_SURPRISES} more findings in the report")
    return "\n".join(lines)


def where_to_look(folder: SweepFolder, overrides: Sequence[str], trouble: str | None) -> str:
    """`trouble` is why MLflow does not have the whole sweep."""
    store = shlex.join(without_password(text) for text in overrides if text.startswith("tracking."))
    if trouble:
        catch_up = f"fuselab log {shlex.quote(str(folder.path))} {store}".strip()
        tracking = f"{trouble}.\nNo finished row is lost. To log them: {catch_up}"
    else:
        tracking = f"make ui ARGS={shlex.quote(store)}, or fuselab ui {store}" if store else "make ui, or fuselab ui"
    return f"\nReport: {folder.report}\nMLflow: {tracking}"
