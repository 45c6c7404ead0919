"""`fuselab profile`: runs a folder's rows under Nsight Compute, and adds the counters to its report."""

import pickle
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fuselab.analysis import timings
from fuselab.analysis.timings import CaseTimings
from fuselab.formats.kernelbench.workloads import BUILT_IN
from fuselab.plan import experiment as experiments
from fuselab.plan.cases import CasePlan
from fuselab.plan.experiment import Experiment
from fuselab.plan.request import matching
from fuselab.profiling import counters
from fuselab.report import views
from fuselab.report.notation import counted
from fuselab.run import provenance, texts
from fuselab.spec import config
from fuselab.spec.cases import Case
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import BASELINE
from fuselab.store.folder import SweepFolder
from fuselab.store.records import KernelCounters, Manifest, Row, Sweep
from fuselab.variants import registry
from fuselab.verdicts import HALF_TYPES


def _unchanged_experiment(manifest: Manifest, folder: SweepFolder) -> Experiment:
    """Defines the folder's experiment again. Counters of a user's file that has changed would belong to no row."""
    experiment = experiments.recorded(manifest, [], folder)
    now = provenance.manifest(experiment, manifest.machine, planned_rows=0)
    for change in provenance.changed_sources(manifest, now):
        if change.is_users:
            raise UsageError(f"cannot profile {folder.path}: {change}")
    return experiment


def _chosen_variants(settings: config.Config, experiment: Experiment) -> set[str]:
    """Applies `variants=`, which may also name a variant that this sweep left out.

    One that compiles is slow under a profiler, so it is taken only when it is named, or is `tuned`.
    """
    known = registry.swept() | {variant.name: variant for variant in experiment.selection.variants}
    names = matching("variant", settings.variants, list(known))
    return {name for name in names if not known[name].compiles or name in (*settings.variants, "tuned")}


def _chosen_cases(settings: config.Config, cases: Sequence[CaseTimings]) -> list[CaseTimings]:
    """Applies `batch=` and its like to one workload's cases. Without any, it takes the one that the report explains."""
    sizes = {size: getattr(settings, size) for size in Gemm._fields if getattr(settings, size)}
    if sizes:
        return [case for case in cases if all(getattr(case.shape, size) in given for size, given in sizes.items())]
    focus = timings.focus(cases)
    return [focus] if focus else []


def _chosen_rows(settings: config.Config, sweep: Sweep, experiment: Experiment) -> list[Row]:
    """Lists the timed rows that the overrides choose."""
    variants = _chosen_variants(settings, experiment)
    known_workloads = [workload.name for workload in experiment.selection.workloads] + list(BUILT_IN)
    cases = timings.cases(sweep)
    chosen = []
    for workload in matching("workload", settings.workloads, list(dict.fromkeys(known_workloads))):
        for case in _chosen_cases(settings, [case for case in cases if case.workload == workload]):
            chosen += [row for row in case.rows.values() if row.variant in variants]
    if not chosen:
        raise UsageError("this sweep has no timed row of those workloads, variants and sizes")
    return chosen


def _refuse_confined_candidates(settings: config.Config, rows: Sequence[Row]) -> None:
    """Refuses to run a candidate with the user's rights unasked. Nsight Compute's process is no sandbox."""
    names = list(dict.fromkeys(row.variant for row in rows if row.family == "candidate"))
    if names and settings.confine:
        others = f" and {counted(len(names) - 1, 'other candidate')}" if len(names) > 1 else ""
        raise UsageError(
            f"under Nsight Compute, {names[0]}{others} would run unconfined, with your rights and your environment. "
            "Choose the candidates that you trust with variants=, and give confine=false"
        )


def _plan_of(row: Row, sweep: Sweep, experiment: Experiment) -> CasePlan:
    """Rebuilds the case and the variant of a row."""
    selection = experiment.selection
    workload = next(one for one in selection.workloads if one.name == row.workload)
    variant = next(one for one in selection.variants if one.name == row.variant)
    # A model that is in a half type has its eager in that class.
    classes = (one.precision for one in sweep.rows if (one.workload, one.variant) == (row.workload, BASELINE))
    half_type = next((precision for precision in classes if precision in HALF_TYPES), None)
    device = sweep.manifest.machine.device
    case = Case(
        workload, row.shape, device, experiment.config.seed, experiment.method, half_type, backward=row.backward
    )
    return texts.with_texts(CasePlan(case, (replace(variant, precision=row.precision),)))


def _collect(rows: Sequence[Row], sweep: Sweep, experiment: Experiment, limit_s: float) -> list[KernelCounters]:
    """Runs the rows' variants in one process under Nsight Compute."""
    machine = sweep.manifest.machine
    plans = [_plan_of(row, sweep, experiment) for row in rows]
    calls = [(planned.case, variant) for planned in plans for variant in planned.variants]
    with tempfile.TemporaryDirectory(prefix="fuselab-") as scratch:
        job = Path(scratch, "job")
        job.write_bytes(pickle.dumps((machine, calls, Path(scratch))))
        program = [sys.executable, "-P", "-m", "fuselab.tasks.profiled", str(job)]
        return counters.collect(program, rows, machine, limit_s)


def _by_process(rows: Sequence[Row]) -> list[list[Row]]:
    """Groups the rows that may share a process. Each candidate has one of its own, here as everywhere."""
    built_in = [row for row in rows if row.family != "candidate"]
    alone = [[row] for row in rows if row.family == "candidate"]
    return [built_in, *alone] if built_in else alone


def main(arguments: Namespace) -> int:
    settings = config.load(arguments.overrides, size_names=())  # which lets in the keys for candidates
    folder = SweepFolder(arguments.folder)
    sweep = folder.read()
    experiment = _unchanged_experiment(sweep.manifest, folder)
    rows = _chosen_rows(settings, sweep, experiment)
    _refuse_confined_candidates(settings, rows)
    found: list[KernelCounters] = []
    for group in _by_process(rows):
        found += _collect(group, sweep, experiment, settings.build_timeout_s)
        folder.save(counters.merged(sweep.counters, found))
    views.write(folder, folder.read())
    print(f"Counters of {len(found)} kernels in {len(rows)} rows: {folder.counters}\nReport: {folder.report}")
    return 0
