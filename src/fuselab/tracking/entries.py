"""What MLflow shows of a sweep: an entry for each row, and one that sums it up. Each becomes an MLflow run."""

import colorsys
import hashlib
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from fuselab.analysis import overview, scores
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Manifest, Row, Sweep
from fuselab.variants import registry

SUMMARY = "summary"
COLOUR = "mlflow.runColor"
LONGEST_VALUE = 5000  # MLflow's limits on a parameter and a tag are a little above this
LONGEST_CAUSE = LONGEST_VALUE // 4  # in a description, where the backticks around it may be as long again, twice
LONGEST_NAME = 250  # of an MLflow run. SQLite takes a longer one, and other databases refuse it
LONGEST_RUN_NAME = 200  # of a bench's run, within the name of a metric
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
# The significant digits of these metrics. MLflow's table shows all that it is given, and cuts off the exponent.
DIGITS = {
    **dict.fromkeys(("rel_error", "max_abs_error", "speedup", "own_kernel_share"), 3),
    **dict.fromkeys(("latency_ms", "latency_low_ms", "latency_high_ms", "launch_ms", *results.SUSTAINED), 4),
}
GOLDEN_ANGLE = 0.382  # of a turn; hues this far apart come close again as late as is possible
LIGHTNESSES = (0.5, 0.32, 0.68)
SATURATION = 0.8

# Only FINISHED gets MLflow's green tick. KILLED is for what has not failed, and has no result to rely on either.
RunStatus = Literal["FINISHED", "FAILED", "KILLED"]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What one MLflow run is to hold."""

    key: str  # a row's, or SUMMARY
    digest: str  # it changes when the entry must be logged again
    name: str
    description: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]
    status: RunStatus


def fitted(name: str) -> str:
    """Cuts the middle out of a name that is too long for an MLflow run."""
    if len(name) <= LONGEST_NAME:
        return name
    kept = (LONGEST_NAME - len("...")) // 2
    return f"{name[:kept]}...{name[-kept:]}"


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value)[:LONGEST_VALUE] for key, value in values.items()}


def _numbers(values: Mapping[str, float]) -> dict[str, float]:
    """Keeps the finite values. MLflow would store infinity as 1.8e308, and NaN matches no filter."""
    finite = {key: value for key, value in values.items() if math.isfinite(value)}
    rounded = {key: float(f"{finite[key]:.{digits}g}") for key, digits in DIGITS.items() if key in finite}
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


def _disturbance(row: Row) -> str:
    return row.timing.disturbed if row.timing else ""


def _status_of(row: Row) -> RunStatus:
    if overview.has_failed(row):
        return "FAILED"
    return "FINISHED" if row.verdict.status == "correct" and not _disturbance(row) else "KILLED"


def _name_of(row: Row, manifest: Manifest) -> str:
    """Names a row. What tells it from its neighbours comes first, since the table shows some twenty characters."""
    who = row.variant
    if bench := manifest.bench:
        level, problem = bench.problems[row.workload]
        if attempt := bench.attempts.get(row.variant):
            who = f"S{attempt.sample} {attempt.run} {attempt.file}".rstrip()
        who = f"L{level} P{problem} {who}"
    mark = "disturbed: " if _disturbance(row) else ""
    return fitted(f"{mark}{who} {row.workload} {row.shape}")


def _description_of(row: Row) -> str:
    reasons = {row.verdict.status: row.verdict.cause, "disturbed": _disturbance(row)}
    return "\n\n".join(f"{word}: {_as_text(why[:LONGEST_CAUSE])}" for word, why in reasons.items() if why)


def _of_row(row: Row, line: Mapping[Any, Any], manifest: Manifest) -> Entry:
    tags = {key: line[key] for key in TAGS if pd.notna(line[key]) and line[key] != ""}
    tags["kind"] = "measurement"
    tags[COLOUR] = _colour(tags.get("run", row.variant))  # in a bench, all of a run's attempts have one colour
    # Sizes are metrics, because parameters sort as text.
    metrics = {key: line[key] for key in results.NUMERIC}
    metrics |= {f"sizes.{name}": size for name, size in row.shape.chosen or () if isinstance(size, int)}
    if _disturbance(row):
        del metrics["speedup"]
    status = _status_of(row)
    digest = _digest([row])
    if status == "KILLED":  # earlier releases logged such a row as FINISHED, so it has to be logged again
        digest += " killed"
    return Entry(
        key=row.key,
        digest=digest,
        name=_name_of(row, manifest),
        description=_description_of(row),
        tags=_texts(tags),
        params=_texts({key: line[key] for key in PARAMETERS}),
        metrics=_numbers(metrics),
        status=status,
    )


def of_rows(manifest: Manifest, rows: Sequence[Row]) -> Iterator[Entry]:
    """Makes an entry for each of those rows."""
    lines = results.table(Sweep(manifest=manifest, rows=list(rows))).to_dict("records")
    return (_of_row(row, line, manifest) for row, line in zip(rows, lines, strict=True))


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
    if disturbed := sum(bool(_disturbance(row)) for row in sweep.rows):
        counts += f"; {disturbed:,} with a disturbed timing"
    description = (
        f"A {manifest.command} of {_what_was_measured(manifest)}, on {_as_text(manifest.machine.name)} at "
        f"{manifest.started:%Y-%m-%d %H:%M %Z}. Its rows: {counts}. Open report.html under Artifacts."
    )
    name = f"summary of {manifest.command} {label}, {manifest.started:%Y-%m-%d %H:%M:%S}, {manifest.machine.name}"
    whole = Entry(
        key=SUMMARY,
        digest=_digest(sweep.rows),
        name=fitted(name),
        description=description,
        tags={"kind": SUMMARY, "command": manifest.command},
        params=_texts(params),
        metrics=_numbers(metrics),
        status="FINISHED",
    )
    if len(sweep.rows) >= manifest.planned_rows:
        return whole
    extent = f"{len(sweep.rows):,} of {manifest.planned_rows:,} rows"
    return replace(
        whole,
        digest=f"{whole.digest} {extent}",
        name=fitted(f"{extent}: {name}"),
        description=f"Unfinished, with {extent}. {description}",
        status="KILLED",
    )


def files_of(folder: SweepFolder) -> list[Path]:
    """Lists the summary's artifacts."""
    records = folder.manifest, folder.evidence, folder.counters, folder.traces
    views = folder.csv, folder.report, folder.scores, folder.eval_results
    return [path for path in (*records, *views) if path.exists()]
