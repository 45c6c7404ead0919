"""What a sweep, a check, a bench and a cluster's job all do: plan, and measure the rows that are missing."""

import itertools
import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime

from fuselab.backends import cache
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Limits
from fuselab.spec import runs, sources
from fuselab.spec.config import Config, load
from fuselab.spec.errors import UsageError
from fuselab.spec.runs import Suite
from fuselab.spec.sources import File, Files
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Bench, Evidence, Machine, Manifest, Row
from fuselab.sweep import bench_plan, check_plan, devices, model_plan, plan, progress, provenance, resume
from fuselab.sweep.plan import CasePlan
from fuselab.sweep.prepare import prepare
from fuselab.sweep.runner import Runner
from fuselab.tasks import remote

BUILDS_A_CORE = 4  # a bench builds about this many attempts for each core, judges them, and goes on to the next
TRIM_EVERY = 10  # batches; trimming the cache reads all its folders


@dataclass(frozen=True)
class Experiment:
    config: Config
    overrides: Sequence[str]
    selection: plan.Selection
    folder: SweepFolder
    files: Files | None
    bench: Bench | None = None
    problems: dict[str, File] = field(default_factory=dict)  # of a bench, by workload

    @property
    def has_candidates(self) -> bool:
        return bool(self.files or self.bench)

    def manifest(self, machine: Machine, planned_rows: int) -> Manifest:
        references = {f"problem {name}": file for name, file in self.problems.items()}
        references |= {"the reference": self.files.reference} if self.files else {}
        return provenance.manifest(
            self.config, self.overrides, self.selection, machine, planned_rows, self.files, references, self.bench
        )


def define(
    config: Config,
    overrides: Sequence[str],
    files: Files | None = None,
    models: Sequence[File] = (),
    suite: Suite | None = None,
) -> Experiment:
    """Refuses all that can be refused without starting a worker. A check has `files`, and a bench a `suite`."""
    if config.problems and not suite:
        raise UsageError("problems is an override of `fuselab bench` only")
    if config.shrink and not (files or suite):
        raise UsageError("shrink is an override of `fuselab check` and `fuselab bench` only")
    folder = SweepFolder(config.out or f"sweeps/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")
    folder.require_usable()
    earlier = folder.read_manifest() if folder.manifest.exists() else None
    if suite:
        suite = bench_plan.named_as_recorded(suite, earlier) if earlier else suite
        selection, bench = bench_plan.select(config, suite)
        problems = {problem.name: problem.file for problem in suite.problems if problem.name in bench.problems}
        return Experiment(config, overrides, selection, folder, None, bench, problems)
    if files:
        selection = check_plan.select(config, files, earlier)
    else:
        selection = plan.select(config, model_plan.workloads(config, models))
    return Experiment(config, overrides, selection, folder, files)


def recorded(old: Manifest, overrides: Sequence[str], folder: SweepFolder | None = None) -> Experiment:
    """As a folder records it. Users' files are read again, from the paths that they had."""
    files = sources.read(old.files[0], old.files[1:]) if old.files else None
    suite = runs.read(old.bench.folder, list(old.bench.runs.values())) if old.bench else None
    models = sources.read_models(old.models)
    size_names = suite.size_names if suite else sources.size_names([files.reference] if files else models)
    config = load(overrides, size_names, old.config)
    config = config.model_copy(update={"out": str(folder.path)}) if folder else config
    return define(config, [*old.overrides, *overrides], files, models, suite)


def _trouble_with(problem: File) -> str:
    return f"cannot be read: {problem.read_error}" if problem.read_error else problem.flaw


def _cases(experiment: Experiment, machine: Machine, pool: Pool) -> list[CasePlan]:
    config, selection = experiment.config, experiment.selection
    if experiment.has_candidates:
        flaws = {name: _trouble_with(file) for name, file in experiment.problems.items()} if experiment.bench else None
        return check_plan.cases(config, selection, machine, pool, flaws)
    if selection.models:
        return model_plan.cases(config, selection, machine, pool)
    return plan.cases(config, selection, machine)


def share_of(experiment: Experiment, share: Config) -> Experiment:
    """The part of it that one job measures."""
    selection = experiment.selection
    if bench := experiment.bench:
        own = (w for w in selection.workloads if bench_plan.is_chosen(share, bench.problems[w.name].number))
        selection = replace(selection, workloads=tuple(own))
    elif experiment.files:
        candidates = [variant for variant in selection.variants if variant.family == "candidate"]
        selection = check_plan.choose(share, selection.workloads, candidates)
    else:
        selection = plan.select(share, selection.models)
    return replace(experiment, config=share, selection=selection)


def _batches(experiment: Experiment, cases: Sequence[CasePlan], machine: Machine) -> Iterator[list[CasePlan]]:
    """The cases that are built together. Only a bench has several batches, each of whole problems."""
    batch: list[CasePlan] = []
    for _, own in itertools.groupby(cases, lambda planned: experiment.bench and planned.case.workload.name):
        batch += map(check_plan.with_texts, own)
        if sum(v.family == "candidate" for planned in batch for v in planned.variants) >= BUILDS_A_CORE * machine.cores:
            yield batch
            batch = []
    if batch:
        yield batch


@contextmanager
def started(experiment: Experiment, *, job: bool = False) -> Iterator[tuple[Pool, devices.Reservation]]:
    config = experiment.config
    with (
        remote.new_pool(Limits(config.timeout_s, config.build_timeout_s)) as pool,
        devices.reserve(pool, config.device, whole_cpu=job, in_turns=experiment.has_candidates) as reservation,
    ):
        yield pool, reservation


def run_batch(
    runner: Runner,
    reservation: devices.Reservation,
    cases: Sequence[CasePlan],
    take: Callable[[Generator[Row]], object],
) -> None:
    """Builds for all the cases, and then gives `take` the rows of each, which it must use up."""
    pool, machine = runner.pool, runner.machine
    traces = any(variant.traces for planned in cases for variant in planned.variants)
    with reservation.turn() if traces else nullcontext():
        cases, outlines = model_plan.traced(pool, cases, machine, runner.say)
    troubles, evidence = prepare(pool, cases, machine, runner.config.trace, runner.say)
    if (evidence := evidence.model_copy(update={"outlines": outlines})) != Evidence():
        resume.add_evidence(runner.folder, evidence)
    runner = replace(runner, failed_builds=troubles)
    with reservation.turn() if any(planned.variants for planned in cases) else nullcontext():
        for planned, following in itertools.zip_longest(cases, cases[1:]):
            # Nothing that one problem's code did to a process may reach another problem.
            new_problem = following and planned.case.has_candidates and following.case.workload != planned.case.workload
            with closing(runner.run(planned, bool(new_problem or not following))) as rows:
                take(rows)
            if new_problem:
                pool.retire("")


def measure(
    experiment: Experiment,
    owner: ExitStack | None,
    after_each: Callable[[Sequence[Row]], object] = lambda _: None,
    share: Config | None = None,
) -> None:
    """`owner` is given the folder's lock, and `after_each` the rows of each case.

    A job has no owner, since the command that launched it holds the lock, and measures only its `share`.
    """
    config, folder = experiment.config, experiment.folder
    own = share_of(experiment, share) if share else experiment
    with started(experiment, job=share is not None) as (pool, reservation):
        machine = reservation.machine
        cases = _cases(own if experiment.bench else experiment, machine, pool)
        keys = {key for planned in cases for key in planned.keys}
        if owner:
            owner.enter_context(folder.owned())
        planned_rows = check_plan.row_count(config, experiment.selection) if experiment.bench else len(keys)
        finished = resume.open_for_writing(folder, experiment.manifest(machine, planned_rows), keys)
        if share and not experiment.bench:
            keys &= {key for planned in _cases(own, machine, pool) for key in planned.keys}
        missing = keys - finished
        extent = f"{len(keys)} rows" if missing == keys else f"the missing {len(missing)} of {len(keys)} rows"
        print(f"Measuring {extent} on {machine.name} ({machine.device}) into {folder.path}", flush=True)

        with progress.ProgressBar(len(missing)) as bar:

            def save(rows: Generator[Row]) -> None:
                made = []
                for row in rows:
                    folder.add(row)
                    made.append(row.brief())
                    bar.update()
                if made:
                    after_each(made)

            runner = Runner(pool, config, machine, folder, bar.say, alone=reservation.alone)
            for number, batch in enumerate(_batches(experiment, [p.only(missing) for p in cases], machine), 1):
                run_batch(runner, reservation, batch, save)
                pool.retire("")
                if number % TRIM_EVERY == 0:
                    cache.trim(config.cache_gib)
