"""`fuselab profile`: runs a folder's rows under Nsight Compute, and adds the counters to its report."""

import pickle
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fuselab.analysis import timings
from fuselab.plan import experiment as experiments
from fuselab.plan.cases import CasePlan
from fuselab.plan.experiment import Experiment
from fuselab.plan.request import matching
from fuselab.profiling import counters
from fuselab.report import views
from fuselab.run import provenance, texts
from fuselab.spec import config
from fuselab.spec.cases import Case
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import BASELINE
from fuselab.store.folder import SweepFolder
from fuselab.store.records import KernelCounters, Manifest, Row, Sweep
from fuselab.variants import Variant
from fuselab.verdicts import HALF_TYPES


def _unchanged_experiment(manifest: Manifest, folder: SweepFolder) -> Experiment:
    """Defines the folder's experiment again. Counters of a user's file that has changed would belong to no row."""
    experiment = experiments.recorded(manifest, [], folder)
    for change in provenance.changed_sources(manifest, provenance.manifest(experiment, manifest.machine, 0)):
        if change.is_users:
            raise UsageError(f"cannot profile {folder.path}: {change}")
    return experiment


def _chosen_rows(settings: config.Config, sweep: Sweep, experiment: Experiment) -> list[Row]:
    """Lists the timed rows that the overrides choose. Without sizes, those at the shape that the report explains.

    A variant that compiles is slow under a profiler, so it is taken only when it is named.
    """
    variants = {variant.name: variant for variant in experiment.selection.variants}
    names = matching("variant", settings.variants, list(variants))
    names = [name for name in names if not variants[name].compiles or name in settings.variants]
    sizes = {size: getattr(settings, size) for size in Gemm._fields if getattr(settings, size)}
    chosen, cases = [], timings.cases(sweep)
    for workload in matching("workload", settings.workloads, [one.name for one in experiment.selection.workloads]):
        own = [case for case in cases if case.workload == workload]
        fitting = [case for case in own if all(getattr(case.shape, size) in given for size, given in sizes.items())]
        for case in fitting if sizes else filter(None, [timings.focus(own)]):
            chosen += [row for name, row in case.rows.items() if name in names]
    if not chosen:
        raise UsageError("this sweep has no timed row of those workloads, variants and sizes")
    return chosen


def _calls_of(row: Row, sweep: Sweep, experiment: Experiment) -> list[tuple[Case, Variant]]:
    """Rebuilds the case and the variant of a row."""
    selection = experiment.selection
    workload = next(one for one in selection.workloads if one.name == row.workload)
    variant = replace(next(one for one in selection.variants if one.name == row.variant), precision=row.precision)
    classes = (one.precision for one in sweep.rows if (one.workload, one.variant) == (row.workload, BASELINE))
    half_type = next((precision for precision in classes if precision in HALF_TYPES), None)
    case = Case(
        workload, row.shape, sweep.manifest.machine.device, experiment.config.seed, experiment.method, half_type
    )
    return [(case, with_text) for with_text in texts.with_texts(CasePlan(case, (variant,))).variants]


def _collect(rows: Sequence[Row], sweep: Sweep, experiment: Experiment, limit_s: float) -> list[KernelCounters]:
    """Runs the rows' variants in one process under Nsight Compute."""
    machine, calls = sweep.manifest.machine, [call for row in rows for call in _calls_of(row, sweep, experiment)]
    with tempfile.TemporaryDirectory(prefix="fuselab-") as scratch:
        job = Path(scratch, "job")
        job.write_bytes(pickle.dumps((machine, calls)))
        program = [sys.executable, "-P", "-m", "fuselab.tasks.profiled", str(job)]
        return counters.collect(program, rows, machine, limit_s)


def main(arguments: Namespace) -> int:
    settings, folder = config.load(arguments.overrides), SweepFolder(arguments.folder)
    sweep = folder.read()
    experiment = _unchanged_experiment(sweep.manifest, folder)
    rows = _chosen_rows(settings, sweep, experiment)
    # Each candidate has a process of its own, here as everywhere.
    groups = [[row for row in rows if row.family != "candidate"], *([row] for row in rows if row.family == "candidate")]
    found: list[KernelCounters] = []
    for group in filter(None, groups):
        found += _collect(group, sweep, experiment, settings.build_timeout_s)
        folder.save(counters.merged(sweep.counters, found))
    views.write(folder, folder.read())
    print(f"Counters of {len(found)} kernels in {len(rows)} rows: {folder.counters}\nReport: {folder.report}")
    return 0
