"""What MLflow shows of a sweep: an entry for each row, and one that sums it up. Each becomes an MLflow run."""

import colorsys
import hashlib
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fuselab.analysis import overview, scores
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Manifest, Row, Sweep
from fuselab.variants import registry

SUMMARY = "summary"
DESCRIPTION = "mlflow.note.content"
COLOUR = "mlflow.runColor"
LONGEST_VALUE = 5000  # MLflow's limits on a parameter and a tag are a little above this
LONGEST_CAUSE = LONGEST_VALUE // 4  # in a description, where the backticks around it may be as long again, twice
LONGEST_RUN_NAME = 200  # within the name of a metric
MOST_LISTED = 5
TAGS = (
    "status",
    "cause",
    "cause_kind",
    "meets",
    "kernelbench",
    "own_kernel",
    "throttled",
    "disturbed",
    "notes",
    "run",
    "fails_on",
    "their_status",
)
PARAMETERS = ("workload", "variant", "family", "precision", "device", "shape", "backward")
ROUNDED = ("rel_error", "max_abs_error")  # or the table would cut off their exponents
GOLDEN_ANGLE = 0.382  # of a turn; hues this far apart come close again as late as is possible
LIGHTNESSES = (0.5, 0.32, 0.68)
SATURATION = 0.8


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What one MLflow run is to hold."""

    key: str  # a row's, or SUMMARY
    digest: str  # it changes when the entry must be logged again
    name: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]
    failed: bool = False


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value)[:LONGEST_VALUE] for key, value in values.items()}


def _numbers(values: Mapping[str, float]) -> dict[str, float]:
    """Keeps the finite values. MLflow would store infinity as 1.8e308, and NaN matches no filter."""
    finite = {key: value for key, value in values.items() if math.isfinite(value)}
    rounded = {key: float(f"{finite[key]:.3g}") for key in ROUNDED if key in finite}
    return finite | rounded


def _as_name(text: str) -> str:
    """Replaces what MLflow does not allow in the name of a parameter or a metric, so that c++ is cxx."""
    return re.sub(r"[^\w. -]", "x", text)


def _as_text(text: str) -> str:
    """Puts users' text into a code span, so that nothing in it is markup or a link in a description's Markdown."""
    most_backticks = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (most_backticks + 1)
    one_line = " ".join(text.split())
    return f"{fence} {one_line} {fence}"


def _colour(name: str) -> str:
    """Chooses a colour. A sweep's variants are spread over the hues, and any other name gets one by its checksum."""
    known = list(registry.swept())
    place = known.index(name) if name in known else zlib.crc32(name.encode())
    hue = place * GOLDEN_ANGLE % 1
    channels = colorsys.hls_to_rgb(hue, LIGHTNESSES[place % len(LIGHTNESSES)], SATURATION)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _digest(rows: Sequence[Row]) -> str:
    """Checksums what was measured, and not the whole records, which a later release may write with more fields.

    Stores hold these checksums, so the same rows must always give the same one.
    """
    measured = [(row.key, row.verdict.status, row.verdict.cause, row.timing and row.timing.samples_ms) for row in rows]
    return hashlib.sha256(repr(measured).encode()).hexdigest()[:16]


def _of_row(row: Row, line: Mapping[Any, Any]) -> Entry:
    tags = {key: line[key] for key in TAGS if pd.notna(line[key]) and line[key] != ""}
    tags["kind"] = "measurement"
    tags[COLOUR] = _colour(tags.get("run", row.variant))  # in a bench, all of a run's attempts have one colour
    if row.verdict.cause:
        tags[DESCRIPTION] = f"{row.verdict.status}: {_as_text(row.verdict.cause[:LONGEST_CAUSE])}"
    # Sizes are metrics, because parameters sort as text.
    metrics = {key: line[key] for key in results.NUMERIC}
    metrics |= {f"sizes.{name}": size for name, size in row.shape.chosen or () if isinstance(size, int)}
    return Entry(
        key=row.key,
        digest=_digest([row]),
        name=f"{row.variant} {row.workload} {row.shape}",
        tags=_texts(tags),
        params=_texts({key: line[key] for key in PARAMETERS}),
        metrics=_numbers(metrics),
        failed=overview.has_failed(row),
    )


def of_rows(manifest: Manifest, rows: Sequence[Row]) -> Iterator[Entry]:
    """Makes an entry for each of those rows."""
    lines = results.table(Sweep(manifest=manifest, rows=list(rows))).to_dict("records")
    return (_of_row(row, line) for row, line in zip(rows, lines, strict=True))


def _metric_prefixes(runs: Iterable[str]) -> dict[str, str]:
    """Names a bench's runs for MLflow.

    Two that differ only in what it forbids are told apart by a number, or one's scores would hide the other's.
    """
    prefixes: dict[str, str] = {}
    for place, run in enumerate(runs, 1):
        name = _as_name(run)[:LONGEST_RUN_NAME]
        prefixes[run] = f"{name}-{place}" if name in prefixes.values() else name
    return prefixes


def _scores(sweep: Sweep) -> dict[str, float]:
    """Gives a bench's scores as metrics, such as `first.level1.fast_0`."""
    prefixes = _metric_prefixes(sweep.manifest.its_bench.runs)
    metrics: dict[str, float] = {}
    for line in scores.scored(results.table(sweep), sweep.manifest).scores.to_dict("records"):
        run = line.pop("run")
        level = line.pop("level")
        metrics |= {f"{prefixes[run]}.level{level}.{name}": value for name, value in line.items()}
    return metrics


def _listed(names: Collection[str]) -> str:
    text = ", ".join(map(_as_text, list(names)[:MOST_LISTED]))
    return f"{text} and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else text


def _what_was_measured(manifest: Manifest) -> str:
    if manifest.command != "bench":
        return _listed(manifest.workloads)
    bench = manifest.its_bench
    attempts = "1 attempt" if len(bench.attempts) == 1 else f"{len(bench.attempts):,} attempts"
    return f"{attempts} of {_listed(bench.runs)}"


def of_sweep(sweep: Sweep, label: str) -> Entry:
    """Makes the summary, with the configuration and the machine as its parameters."""
    manifest = sweep.manifest
    nested = {**manifest.config, "machine": manifest.machine.model_dump(), "git": manifest.git}
    params = {_as_name(str(key)): value for key, value in pd.json_normalize(nested).iloc[0].items()}
    statuses = Counter(row.verdict.status for row in sweep.rows).most_common()
    metrics: dict[str, float] = {f"rows_{status}": count for status, count in statuses}
    if manifest.command == "bench":
        metrics |= _scores(sweep)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses) or "none"
    description = (
        f"A {manifest.command} of {_what_was_measured(manifest)}, on {_as_text(manifest.machine.name)} at "
        f"{manifest.started:%Y-%m-%d %H:%M %Z}. Its rows: {counts}. Open report.html under Artifacts."
    )
    return Entry(
        key=SUMMARY,
        digest=_digest(sweep.rows),
        name=f"summary of {manifest.command} {label}, {manifest.started:%Y-%m-%d %H:%M:%S}, {manifest.machine.name}",
        tags=_texts({"kind": SUMMARY, "command": manifest.command, DESCRIPTION: description}),
        params=_texts(params),
        metrics=_numbers(metrics),
    )


def files_of(folder: SweepFolder) -> list[Path]:
    """Lists the summary's artifacts."""
    records = folder.manifest, folder.evidence, folder.counters, folder.traces
    views = folder.csv, folder.report, folder.scores, folder.eval_results
    return [path for path in (*records, *views) if path.exists()]
