"""The rows of a bench: a check for each problem that is chosen, with all the runs' attempts at it as candidates."""

from collections import Counter

from fuselab.spec import runs
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.runs import RecordedRun, Suite
from fuselab.spec.sources import read_file
from fuselab.store.records import Attempt, Bench, Manifest, ProblemNumber
from fuselab.sweep import check_plan, plan


def is_chosen(config: Config, number: int) -> bool:
    ranges = (text.split("-") for text in config.problems or ["all"])
    return any(ends == ["all"] or int(ends[0]) <= number <= int(ends[-1]) for ends in ranges)


def named_as_recorded(suite: Suite, earlier: Manifest) -> Suite:
    """Reads the suite again, so that its runs do not take the names of others that the folder holds."""
    if not earlier.bench:
        return suite
    recorded = {name: RecordedRun(folder, {}) for name, folder in earlier.bench.runs.items()}
    for name, attempt in earlier.bench.attempts.items():
        recorded[attempt.run].checksums[name.rpartition(".")[2]] = earlier.sources[f"candidate {name}"]
    return runs.read(suite.folder, list(suite.runs.values()), recorded)


def select(config: Config, suite: Suite) -> tuple[plan.Selection, Bench]:
    attempts = [attempt for attempt in suite.attempts if is_chosen(config, attempt.problem.number)]
    if not attempts:
        numbers = sorted({attempt.problem.number for attempt in suite.attempts})
        chosen = ",".join(config.problems or ())
        raise UsageError(f"no run attempts problems={chosen}; their numbers go from {numbers[0]} to {numbers[-1]}")
    plan.require_few_enough(len(attempts))
    attempted = {attempt.problem.name for attempt in attempts}
    problems = {problem.name: problem for problem in suite.problems if problem.name in attempted}
    workloads = {name: check_plan.workload_of(config, name, problem.file) for name, problem in problems.items()}
    candidates = [
        check_plan.candidate_of(config, a.name, read_file(a.path, "ModelNew").without_text(), workloads[a.problem.name])
        for a in attempts
    ]
    selection = check_plan.choose(config, list(workloads.values()), candidates)
    chosen_names = {variant.name for variant in selection.variants}
    bench = Bench(
        folder=suite.folder,
        runs=suite.runs,
        problems={name: ProblemNumber(problem.level, problem.number) for name, problem in problems.items()},
        attempts={
            a.name: Attempt(run=a.run, workload=a.problem.name, sample=a.sample)
            for a in attempts
            if a.name in chosen_names
        },
        whole_levels=Counter(problem.level for problem in suite.problems) if "all" in (config.problems or ()) else {},
        left_out=suite.left_out,
    )
    return selection, bench
