"""What the commands print."""

import math
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from fuselab.analysis import bench, overview
from fuselab.analysis.regressions import Changes
from fuselab.analysis.timings import digits, duration
from fuselab.spec.errors import without_password
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Manifest, Row

TOP, MOST_FINDINGS, MOST_LISTED = 5, 10, 30


def _statuses(rows: pd.DataFrame) -> str:
    return ", ".join(f"{count} {status}" for status, count in rows.status.value_counts().items())


def _first(lines: Sequence[str], where: str, most: int = MOST_LISTED) -> list[str]:
    more = len(lines) - most
    return [*lines[:most], *[f"  ... and {more:,} more {where}"] * (more > 0)]


def _fastest(workload: str, rows: pd.DataFrame, briefly: bool) -> list[str]:
    ranked = overview.ranking(rows[rows.disturbed.isna()])
    best = ranked[ranked.precision == "fp32"].head(1 if briefly else TOP)
    if best.empty:
        return []
    against = "speed-up over eager" if best.speedup.notna().any() else "time as a multiple of the fastest"
    lines = [] if briefly else [f"\n{workload}: the fastest in fp32, by mean {against}"]
    for rank, entry in enumerate(best.to_dict("records"), 1):
        ratio = entry["behind"] if math.isnan(entry["speedup"]) else entry["speedup"]
        record = workload if briefly else f"fastest at {entry['wins']} of {entry['shapes']} shapes"
        lines.append(f"  {'' if briefly else f'{rank}. '}{entry['variant']:<26}{ratio:6.2f}x   {record}")
    return lines


def _sustained(rows: pd.DataFrame) -> Iterator[str]:
    held = rows[rows.sustained_ms.notna() & rows.disturbed.isna() & (rows.precision == "fp32")]
    for shape, at_shape in held.sort_values("sustained_ms").groupby("shape", sort=False):
        fastest = {row["family"]: row for row in at_shape.drop_duplicates("family").to_dict("records")}
        if (tuned := fastest.get("tuned")) and (baseline := fastest.get("baseline")):
            gain = digits(baseline["sustained_ms"] / tuned["sustained_ms"])
            yield f"  Under sustained load at {shape}, {tuned['variant']} is {gain}x as fast as {baseline['variant']}."


def of_variants(table: pd.DataFrame, findings: Sequence[str]) -> str:
    briefly, lines = table.workload.nunique() > TOP, []
    baselines_only: Counter[str] = Counter()  # workloads, by the cause
    for workload, rows in table.groupby("workload", sort=False):
        lines += [*_fastest(str(workload), rows, briefly), *(() if briefly else _sustained(rows))]
        if (ours := rows[rows.family != "baseline"]).status.eq("skipped").all() and not rows.status.eq("skipped").all():
            baselines_only.update(causes := list(ours.cause.unique()))
            lines += [f"      {cause}" for cause in causes if not briefly]
    if briefly:
        title = ["\nThe fastest fp32 variant of each workload, with its mean speed-up"] * bool(lines)
        counted = [f"  In {bench.counted(count, 'workload')}: {cause}" for cause, count in baselines_only.most_common()]
        lines = [*title, *_first(lines, "in the report", MOST_FINDINGS), *_first(counted, "such causes", TOP)]

    lines.append("")
    for kind, rows in (("Sound", table[table.family != "faulty"]), ("Faulty", table[table.family == "faulty"])):
        if len(rows):
            lines.append(f"{kind} variants' rows: {_statuses(rows)}")
    if len(disturbed := table.disturbed.dropna()):
        lines.append(f"{bench.counted(len(disturbed), 'disturbed timing')}, left out above. {disturbed.iloc[0]}")
    lines += [f"FINDING: {text}" for text in findings[:MOST_FINDINGS]]
    if len(findings) > MOST_FINDINGS:
        lines.append(f"... and {len(findings) - MOST_FINDINGS} more findings in the report")
    return "\n".join(lines)


def of_candidates(table: pd.DataFrame, records: Sequence[Row]) -> str:
    """At each size, the correct ones from the fastest down, and then the others with their causes."""
    lines, width = [], table.variant.str.len().max()
    wrapper = textwrap.TextWrapper(114, initial_indent=" " * 6, subsequent_indent=" " * 6, break_long_words=False)
    doubts = [list(row.timing.doubts) if row.timing else [] for row in records]
    for notes, record in zip(doubts, records, strict=True):
        if record.verdict.caught_build:
            notes.append(results.caught_build_note(record))
    table = table.assign(
        doubts=[" ".join(notes) for notes in doubts], speedup=table.speedup.where(table.disturbed.isna())
    )
    for shape, rows in table.groupby("shape", sort=False):
        lines += [
            f"\n{rows.workload.iloc[0]} at {shape}",
            f"  {'':<{width}}  {'verdict':<15}{'KernelBench':<11}{'latency':>10}{'speed-up':>10}",
        ]
        fastest_first = rows.sort_values("speedup", ascending=False, kind="stable")
        for row in (
            fastest_first.astype({"disturbed": object, "kernelbench": object})
            .fillna({"kernelbench": "", "disturbed": ""})
            .to_dict("records")
        ):
            line = f"  {row['variant']:<{width}}  {row['status']:<15}{row['kernelbench']:<11}"
            if not math.isnan(row["latency_ms"]):
                speedup = (
                    "disturbed" * bool(row["disturbed"]) if math.isnan(row["speedup"]) else digits(row["speedup"]) + "x"
                )
                line += f"{duration(row['latency_ms']):>10}{speedup:>10}"
            if row["family"] != "candidate":
                line += "  (for comparison)"
            elif row["own_kernel"] == "no":
                line += "  no kernel of its own"
            lines += [
                line.rstrip(),
                *wrapper.wrap(" ".join(filter(None, (row["cause"], row["disturbed"], row["doubts"])))),
            ]
    lines.append("")
    if table.speedup.notna().any():
        lines.append("Each speed-up is over an eager that was interleaved with that row.")
    if len(candidates := table[table.family == "candidate"]):
        lines.append(f"Candidates' rows: {_statuses(candidates)}")
    return "\n".join(lines)


def of_scores(scores: pd.DataFrame) -> str:
    """Of the pass@k, only the largest that all the runs have."""
    complete = scores.filter(like="pass_at_").dropna(axis=1).columns
    hidden = [name for name in scores.filter(like="pass_at_") if name not in complete[1:][-1:]]
    shown = scores.drop(columns=hidden).dropna(axis=1, how="all")
    own = shown.filter(like="own_fast_").columns  # they are last in the file, and belong beside fast_p
    others = list(shown.columns.drop(own))
    place = 1 + others.index(shown.filter(regex="^fast_").columns[-1])
    shown = shown[[*others[:place], *own, *others[place:]]]
    return shown.to_string(index=False, float_format="{:.3f}".format, na_rep="")


def of_bench(table: pd.DataFrame, manifest: Manifest) -> str:
    assert manifest.bench is not None
    found = bench.scored(table, manifest)
    lines = ["", of_scores(found.scores), "", *bench.headline(found), *bench.caveats(found.attempts)]
    if len(kinds := bench.failures_by_kind(found.attempts).sum(axis=1)):
        lines.append(f"Failures by kind: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}")
    undecidable = [f"  {line['workload']}: {line['cause']}" for line in bench.undecidable(table).to_dict("records")]
    left_out = [f"  {text}" for text in manifest.bench.without_a_row]
    for title, listed in (("Problems that could not be judged", undecidable), ("Files that were left out", left_out)):
        lines += [f"\n{title}", *_first(listed, "in the report")] if listed else []
    return "\n".join(lines)


def where_to_look(folder: SweepFolder, overrides: Sequence[str], failure: str | None, unfinished: bool) -> str:
    """`failure` is why MLflow does not have the whole sweep."""
    store = shlex.join(without_password(text) for text in overrides if text.startswith("tracking."))
    path = shlex.quote(str(folder.path))
    if failure:
        tracking = f"{failure}.\nNo finished row is lost. To log them: {f'fuselab log {path} {store}'.strip()}"
    else:
        tracking = f"make ui ARGS={shlex.quote(store)}, or fuselab ui {store}" if store else "make ui, or fuselab ui"
    rest = f"\nTo measure the missing rows, give the same command with out={path}" if unfinished else ""
    return f"\nReport: {folder.report}\nMLflow: {tracking}{rest}"


def of_comparison(found: Changes, environment: Sequence[str], threshold: float, brief: bool = False) -> str:
    """`brief` is for benches, which may have thousands of rows."""
    width = max((len(change.key) for change in (*found.rows, *found.groups)), default=0)
    lines = [f"Each time is taken as a ratio to its own run's eager. The threshold is {100 * threshold:g}%."]
    if found.noise > 1 + threshold:
        lines.append(
            f"The machine was noisy: the change in eager's own time differs by {found.noise:.2f}x from shape to shape. "
            "The intervals allow for that; more shapes narrow those of a variant's rows together."
        )
    speeds = ("slower", "faster") if brief else ("slower", "faster", "unclear", "same", "baseline")
    for title, changes, kinds in (
        ("Speed", found.rows, speeds),
        ("Each variant's rows together", found.groups, speeds),
        ("Changed verdicts", found.rows, ("verdict",)),
        ("In one folder only", found.rows, ("gone", "new")),
    ):
        chosen = [c for kind in kinds for c in changes if c.outcome == kind]
        chosen.sort(key=lambda change: brief and not change.regression)
        if listed := [f"  {c.key:<{width}}  {c.outcome:<8}  {c.detail}" for c in chosen]:
            lines += [f"\n{title}", *(_first(listed, "with --json") if brief else listed)]
    listed = [f"  {text}" for text in environment or ["none"]]
    lines += ["\nDifferences in environment", *(_first(listed, "with --json") if brief else listed)]
    regressions = sum(change.regression for change in found.rows)
    unclear = sum(change.outcome == "unclear" for change in found.rows)
    passed = f"No regression found. Unclear: {unclear}" if unclear else "No regression."
    return "\n".join([*lines, f"\nRegressions: {regressions}" if regressions else f"\n{passed}"])
