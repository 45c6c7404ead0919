"""records -> Nsight Compute -> records -> report."""

import pickle
import sys
import tempfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fuselab import outputs
from fuselab.analysis import timings
from fuselab.measure import counters
from fuselab.spec import config
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import HALF_TYPES
from fuselab.spec.workloads import WORKLOADS, Case, Workload
from fuselab.store.folder import SweepFolder
from fuselab.store.records import KernelCounters, Manifest, Row, Sweep
from fuselab.sweep import check_plan, experiment, plan, provenance
from fuselab.variants import Variant
from fuselab.variants.registry import VARIANTS


def _subjects(old: Manifest, folder: SweepFolder) -> tuple[Mapping[str, Workload], Mapping[str, Variant]]:
    """The folder's workloads and variants. Counters of a file that has changed since would belong to no row."""
    if not (old.files or old.models or old.bench):
        return WORKLOADS, VARIANTS
    again = experiment.recorded(old, [], folder)
    changed = provenance.differences(old, again.manifest(old.machine, 0))
    if edited := [text for name, text in changed.items() if name.startswith("source ") and "kernels/" not in name]:
        raise UsageError(f"cannot profile {folder.path}: {edited[0]}")
    return {w.name: w for w in again.selection.workloads}, {v.name: v for v in again.selection.variants}


def _chosen(
    settings: config.Config, sweep: Sweep, workloads: Mapping[str, Workload], variants: Mapping[str, Variant]
) -> list[Row]:
    """The timed rows that the overrides choose. Without sizes, those at the shape that the report explains.

    A variant that compiles is slow under a profiler, so it is taken only when it is named.
    """
    sizes = {size: given for size in Gemm._fields if (given := getattr(settings, size))}
    matching = plan.matching("variant", settings.variants, list(variants))
    names = {name for name in matching if not variants[name].compiles or name in settings.variants}
    chosen, cases = [], timings.cases(sweep)
    for workload in plan.matching("workload", settings.workloads, list(workloads)):
        own = [case for case in cases if case.workload == workload]
        for case in own:
            fits = all(getattr(case.shape, size) in given for size, given in sizes.items())
            if fits if sizes else case is timings.focus(own):
                chosen += [row for name, row in case.rows.items() if name in names]
    if not chosen:
        raise UsageError("this sweep has no timed row of those workloads, variants and sizes")
    return chosen


def main(arguments: Namespace) -> int:
    settings, folder = config.load(arguments.overrides), SweepFolder(arguments.folder)
    sweep = folder.read()
    manifest, machine = sweep.manifest, sweep.manifest.machine
    workloads, variants = _subjects(manifest, folder)
    rows = _chosen(settings, sweep, workloads, variants)

    def call_of(row: Row) -> plan.CasePlan:
        checked = bool(manifest.files or manifest.bench)
        case = Case(workloads[row.workload], row.shape, machine.device, manifest.config["seed"], checked)
        if checked and row.precision in HALF_TYPES:
            case = replace(case, half_type=row.precision)
        variant = replace(variants[row.variant], precision=row.precision)
        return check_plan.with_texts(plan.CasePlan(case, (variant,), ()))

    def collect(together: Sequence[Row]) -> list[KernelCounters]:
        calls = [(planned.case, variant) for planned in map(call_of, together) for variant in planned.variants]
        with tempfile.TemporaryDirectory(prefix="fuselab-") as scratch:
            (job := Path(scratch, "job")).write_bytes(pickle.dumps((machine, calls)))
            program = [sys.executable, "-P", "-m", "fuselab.tasks.profiled", str(job)]
            return counters.collect(program, together, machine, settings.build_timeout_s)

    # Each candidate has a process of its own, here as everywhere.
    groups = [[row for row in rows if row.family != "candidate"], *([row] for row in rows if row.family == "candidate")]
    found: list[KernelCounters] = []
    for group in filter(None, groups):
        found += collect(group)
        folder.save(counters.merged(sweep.counters, found))
    outputs.write_views(folder, folder.read())
    print(f"Counters of {len(found)} kernels in {len(rows)} rows: {folder.counters}\nReport: {folder.report}")
    return 0
