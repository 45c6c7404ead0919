"""What the commands print."""

import math
import shlex
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fuselab.analysis import bench, overview, scores, sustained
from fuselab.analysis.regressions import Change, Changes
from fuselab.report.notation import counted, digits, duration
from fuselab.report.wording import on_bench, on_probes, on_regressions
from fuselab.spec.errors import without_password
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Manifest, Row

MOST_RANKED = 5  # variants of one workload
MOST_IN_FULL = 5  # workloads. With more, each gets one line
MOST_IN_BRIEF = 10
MOST_CAUSES = 5
MOST_FINDINGS = 10
MOST_LISTED = 30
INDENT = " " * 6  # of a cause
WRAPPER = textwrap.TextWrapper(114, initial_indent=INDENT, subsequent_indent=INDENT, break_long_words=False)

Line = dict[Any, Any]  # of a table, by column


def _statuses(table: pd.DataFrame) -> str:
    return ", ".join(f"{count} {status}" for status, count in table.status.value_counts().items())


def _cut_short(lines: Sequence[str], rest: str, most: int = MOST_LISTED) -> list[str]:
    """Keeps the first lines, and counts the others in one that ends in `rest`."""
    shown = list(lines[:most])
    if len(lines) > most:
        shown.append(f"  ... and {len(lines) - most:,} more {rest}")
    return shown


def _fastest(table: pd.DataFrame, most: int) -> list[Line]:
    """Takes the first variants from one workload's ranking, of those in its own type."""
    ranked = overview.ranking(table)
    return ranked[~ranked.lower].head(most).to_dict("records")


def _name_and_ratio(entry: Line) -> str:
    ratio = entry["behind"] if math.isnan(entry["speedup"]) else entry["speedup"]
    return f"{entry['variant']:<26}{ratio:6.2f}x"


def _why_only_baselines(table: pd.DataFrame) -> list[str]:
    """Lists the causes for which all of one workload's variants were skipped but the baselines, if they were."""
    is_skipped = table.status == "skipped"
    is_ours = table.family != "baseline"
    if is_skipped[is_ours].all() and not is_skipped.all():
        return list(table.cause[is_ours].unique())
    return []


def _workload_in_full(workload: str, table: pd.DataFrame) -> list[str]:
    lines = []
    if fastest := _fastest(table, MOST_RANKED):
        has_speedups = not all(math.isnan(entry["speedup"]) for entry in fastest)
        measure = "speed-up over eager" if has_speedups else "time as a multiple of the fastest"
        lines.append(f"\n{workload}: the fastest in {fastest[0]['precision']}, by mean {measure}")
    for rank, entry in enumerate(fastest, 1):
        wins = f"clearly fastest at {entry['wins']} of {counted(entry['shapes'], 'shape')}"
        lines.append(f"  {rank}. {_name_and_ratio(entry)}   {wins}")
    for lead in sustained.tuned_leads(table):
        speed = f"{lead.tuned} is {digits(lead.speedup)}x as fast as {lead.baseline}"
        lines.append(f"  Under sustained load at {lead.shape}, {speed}.")
    return lines + [INDENT + cause for cause in _why_only_baselines(table)]


def _workloads_in_brief(tables: dict[str, pd.DataFrame]) -> list[str]:
    winners = []
    causes: Counter[str] = Counter()
    for workload, table in tables.items():
        winners += [f"  {_name_and_ratio(entry)}   {workload}" for entry in _fastest(table, most=1)]
        causes.update(_why_only_baselines(table))
    lines = []
    if winners:
        lines.append("\nThe fastest variant of each workload in its own type, with its mean speed-up")
        lines += _cut_short(winners, "in the report", MOST_IN_BRIEF)
    by_cause = [f"  In {counted(count, 'workload')}: {cause}" for cause, count in causes.most_common()]
    return lines + _cut_short(by_cause, "such causes", MOST_CAUSES)


def _not_run(tables: dict[str, pd.DataFrame]) -> list[str]:
    """Says why for each workload whose rows were all skipped, unless every workload's were: that is a finding."""
    causes = {workload: own.cause.iloc[0] for workload, own in tables.items() if (own.status == "skipped").all()}
    if len(causes) == len(tables):
        return []
    lines = [f"  Nothing ran for {workload}. {cause}" for workload, cause in causes.items()]
    return _cut_short(lines, "such workloads", MOST_CAUSES)


def of_variants(table: pd.DataFrame, findings: Sequence[str]) -> str:
    """Sums up a sweep: each workload's fastest variants, the rows' statuses, and what went wrong."""
    by_workload = {str(workload): own for workload, own in table.groupby("workload", sort=False)}
    if len(by_workload) > MOST_IN_FULL:
        lines = _workloads_in_brief(by_workload)
    else:
        lines = [line for workload, own in by_workload.items() for line in _workload_in_full(workload, own)]
    lines += _not_run(by_workload)

    lines.append("")
    is_faulty = table.family == "faulty"
    for kind, own in (("Rows", table[~is_faulty]), ("Rows of the faulty variants", table[is_faulty])):
        if len(own):
            lines.append(f"{kind}: {_statuses(own)}")
    disturbed = table.disturbed.dropna()
    if len(disturbed):
        lines.append(f"{counted(len(disturbed), 'disturbed timing')}, left out above. {disturbed.iloc[0]}")
    lines += [f"FINDING: {text}" for text in findings[:MOST_FINDINGS]]
    if len(findings) > MOST_FINDINGS:
        lines.append(f"... and {len(findings) - MOST_FINDINGS} more findings in the report")
    return "\n".join(lines)


def _warnings(row: Row) -> str:
    """Joins a row's cause, what its probes showed, and whatever casts doubt on its speed-up."""
    sentences = [row.verdict.cause, *results.notes_on_failed_probes(row), on_probes.summary(row.verdict.probes)]
    if row.timing:
        sentences += [row.timing.disturbed, *row.timing.doubts]
    if row.verdict.caught_build:
        sentences.append(results.caught_build_note(row))
    return " ".join(filter(None, sentences))


def _speed_columns(line: Line) -> str:
    if math.isnan(line["latency_ms"]):
        return ""
    if pd.notna(line["disturbed"]):
        speedup = "disturbed"
    else:
        speedup = "" if math.isnan(line["speedup"]) else f"{digits(line['speedup'])}x"
    return f"{duration(line['latency_ms']):>10}{speedup:>10}"


def _verdict_line(line: Line, name_width: int) -> str:
    kernelbench: str = line["kernelbench"] if pd.notna(line["kernelbench"]) else ""
    text = f"  {line['variant']:<{name_width}}  {line['status']:<15}{kernelbench:<11}{_speed_columns(line)}"
    if line["family"] != "candidate":
        text += "  (for comparison)"
    elif line["own_kernel"] == "no":
        text += "  no kernel of its own"
    if line["fails_on"]:
        text += f"  FAILS ON {line['fails_on']}"
    return text.rstrip()


def of_candidates(table: pd.DataFrame, rows: Sequence[Row]) -> str:
    """Lists a check's rows: at each size, the correct ones from the fastest down, and then the others."""
    name_width = table.variant.str.len().max()
    table = table.assign(warnings=[_warnings(row) for row in rows], speedup=table.speedup.where(table.disturbed.isna()))
    lines = []
    for shape, own in table.groupby("shape", sort=False):
        step = ", forward and backward" if (own.backward == "yes").any() else ""
        lines.append(f"\n{own.workload.iloc[0]} at {shape}{step}")
        lines.append(f"  {'':<{name_width}}  {'verdict':<15}{'KernelBench':<11}{'latency':>10}{'speed-up':>10}")
        for line in own.sort_values("speedup", ascending=False, kind="stable").to_dict("records"):
            lines.append(_verdict_line(line, name_width))
            lines += WRAPPER.wrap(line["warnings"])
    lines.append("")
    if table.speedup.notna().any():
        lines.append("Each speed-up is over an eager that was interleaved with that row.")
    candidates = table[table.family == "candidate"]
    if len(candidates):
        lines.append(f"Candidates' rows: {_statuses(candidates)}")
    if lenient := int(((table.fails_on != "") & (table.status == "correct")).sum()):
        lines.append(f"A probe fails in {counted(lenient, 'correct row')}; strict=true makes such a row wrong.")
    return "\n".join(lines)


def of_scores(table: pd.DataFrame) -> str:
    """Lays out a bench's scores. Of the pass@k it shows the largest that all the runs have, unless that is pass@1."""
    every_pass_at = list(table.filter(like="pass_at_"))
    complete = [name for name in every_pass_at if table[name].notna().all()]
    kept = complete[-1] if len(complete) > 1 else None
    shown = table.drop(columns=[name for name in every_pass_at if name != kept]).dropna(axis=1, how="all")
    # own_fast_p are last in the file, and belong after fast_p.
    own_fast = list(shown.filter(like="own_fast_"))
    others = [name for name in shown if name not in own_fast]
    last_fast = shown.filter(regex="^fast_").columns[-1]
    place = others.index(last_fast) + 1
    shown = shown[[*others[:place], *own_fast, *others[place:]]]
    return shown.to_string(index=False, float_format="{:.3f}".format, na_rep="")


def _section(title: str, lines: Sequence[str]) -> list[str]:
    """Puts a title over some lines, if there are any."""
    return [f"\n{title}", *lines] if lines else []


def of_bench(table: pd.DataFrame, manifest: Manifest) -> str:
    """Sums up a bench: its scores, the kinds of its failures, and what could not be judged."""
    found = scores.scored(table, manifest)
    benchmark = manifest.its_bench.benchmark
    lines = ["", of_scores(found.scores), "", *on_bench.headline(found, benchmark), *on_bench.caveats(found.attempts)]
    if failures := bench.total_failures_by_kind(found.attempts):
        counts = ", ".join(f"{count} {kind}" for kind, count in failures.items())
        lines.append(f"Failures by kind: {counts}")
    undecidable = [f"  {line['workload']}: {line['cause']}" for line in bench.undecidable(table).to_dict("records")]
    lines += _section("Problems that could not be judged", _cut_short(undecidable, "in the report"))
    if benchmark != "KernelBench":
        not_run = [f"  {name}: {cause}" for name, cause in bench.not_run(found.attempts, table).cause.items()]
        lines += _section("Solutions that were not run", _cut_short(not_run, "in the report"))
    left_out = [f"  {text}" for text in on_bench.left_out(manifest.its_bench)]
    lines += _section("Files that were left out", _cut_short(left_out, "in the report"))
    return "\n".join(lines)


def where_to_look(folder: SweepFolder, overrides: Sequence[str], failure: str | None, *, unfinished: bool) -> str:
    """Says where the report and the MLflow runs are. `failure` is why MLflow does not have the whole sweep."""
    store = shlex.join(without_password(text) for text in overrides if text.startswith("tracking."))
    path = shlex.quote(str(folder.path))
    lines = [f"\nReport: {folder.report}"]
    if failure:
        lines.append(f"MLflow: {failure}.")
        lines.append(f"No finished row is lost. To log them: fuselab log {path} {store}".rstrip())
    elif store:
        lines.append(f"MLflow: make ui ARGS={shlex.quote(store)}, or fuselab ui {store}")
    else:
        lines.append("MLflow: make ui, or fuselab ui")
    if unfinished:
        lines.append(f"To measure the missing rows, give the same command with out={path}")
    return "\n".join(lines)


def of_comparison(found: Changes, environment: Sequence[str], threshold: float, *, brief: bool = False) -> str:
    """Lists what changed between two sweeps. `brief` is for benches, which may have thousands of rows."""
    key_width = max((len(change.key) for change in (*found.rows, *found.groups)), default=0)

    def shortened(lines: list[str]) -> list[str]:
        return _cut_short(lines, "with --json") if brief else lines

    def listing(changes: Sequence[Change], outcomes: Sequence[str]) -> list[str]:
        chosen = [change for outcome in outcomes for change in changes if change.outcome == outcome]
        if brief:  # so that no regression is cut off for the sake of another change
            chosen.sort(key=lambda change: (not change.regression, not change.undecided))
        lines = [f"  {one.key:<{key_width}}  {one.outcome:<8}  {on_regressions.detail(one.basis)}" for one in chosen]
        return shortened(lines)

    lines = [f"Each time is taken as a ratio to its own run's eager. The threshold is {100 * threshold:g}%."]
    if found.noise > 1 + threshold:
        lines.append(
            f"The machine was noisy: the change in eager's own time differs by {found.noise:.2f}x from shape to shape. "
            "The intervals allow for that; more shapes narrow those of a variant's rows together."
        )
    speeds = ("slower", "faster") if brief else ("slower", "faster", "unclear", "same", "baseline")
    lines += _section("Speed", listing(found.rows, speeds))
    if brief:
        lines += _section("Rows that may be slower", listing(found.undecided, ["unclear"]))
    lines += _section("Each variant's rows together", listing(found.groups, speeds))
    lines += _section("Changed verdicts", listing(found.rows, ["verdict"]))
    lines += _section("In one folder only", listing(found.rows, ["gone", "new"]))
    lines += _section("Differences in environment", shortened([f"  {text}" for text in environment or ["none"]]))
    return "\n".join([*lines, "", on_regressions.conclusion(found)])
