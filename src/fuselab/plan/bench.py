"""The request of `fuselab bench`: a check of each problem, with all the runs' attempts at it as candidates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuselab.formats.kernelbench import files, runs, workloads
from fuselab.plan import check
from fuselab.plan.request import Request, Selection
from fuselab.plan.sizes import MAX_JOBS, require_few_rows
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.methods import FOR_CANDIDATES
from fuselab.spec.workloads import Workload
from fuselab.store import records
from fuselab.verdicts.endings import Ending, UnusableProblem


def _is_chosen(config: Config, number: int) -> bool:
    """True if `problems=` takes in the problem with that number."""
    ranges = (text.split("-") for text in config.problems or ["all"])
    return any(ends == ["all"] or int(ends[0]) <= number <= int(ends[-1]) for ends in ranges)


def _recorded_runs(earlier: records.Manifest) -> dict[str, runs.RecordedRun]:
    bench = earlier.its_bench
    recorded = {name: runs.RecordedRun(folder, {}) for name, folder in bench.runs.items()}
    for name, attempt in bench.attempts.items():
        _, stem = records.run_and_stem(name)
        recorded[attempt.run].checksums[stem] = earlier.sources.get(f"candidate {name}", "")
    return recorded


def _chosen_attempts(config: Config, suite: runs.Suite) -> list[runs.Attempt]:
    attempts = [attempt for attempt in suite.attempts if _is_chosen(config, attempt.problem.number)]
    if not attempts:
        numbers = sorted({attempt.problem.number for attempt in suite.attempts})
        chosen = ",".join(config.problems or ())
        raise UsageError(f"no run attempts problems={chosen}; their numbers go from {numbers[0]} to {numbers[-1]}")
    require_few_rows(len(attempts))
    return attempts


def _record(config: Config, suite: runs.Suite, selection: Selection) -> records.Bench:
    problems = {workload.name for workload in selection.workloads}
    chosen = {candidate.name for candidate in selection.candidates}
    over_whole_levels = "all" in (config.problems or ())
    return records.Bench(
        folder=suite.folder,
        runs=suite.runs,
        problems={
            problem.name: records.ProblemNumber(problem.level, problem.number)
            for problem in suite.problems
            if problem.name in problems
        },
        attempts={
            attempt.name: records.Attempt(run=attempt.run, workload=attempt.problem.name, sample=attempt.sample)
            for attempt in suite.attempts
            if attempt.name in chosen
        },
        whole_levels=Counter(problem.level for problem in suite.problems) if over_whole_levels else {},
        left_out=suite.left_out,
    )


@dataclass(frozen=True)
class Bench(Request):
    """A bench of runs of attempts."""

    command = "bench"
    method = FOR_CANDIDATES
    suite: runs.Suite

    @classmethod
    def recorded_in(cls, manifest: records.Manifest) -> "Bench":
        bench = manifest.its_bench
        return cls(runs.read(bench.folder, list(bench.runs.values())))

    @property
    def size_names(self) -> Sequence[str]:
        attempted = {attempt.problem.name: attempt.problem.file.source for attempt in self.suite.attempts}
        return workloads.top_level_names(*attempted.values())

    @property
    def splittable(self) -> Sequence[str]:
        return ["problems"]

    def select(self, config: Config, earlier: records.Manifest | None) -> Selection:
        suite = self.suite
        if earlier and earlier.command == "bench":  # its runs must not take the names of others that the folder holds
            suite = runs.read(suite.folder, list(suite.runs.values()), _recorded_runs(earlier))
        attempts = _chosen_attempts(config, suite)
        attempted = {attempt.problem.name for attempt in attempts}
        references = [check.reference_of(config, one.name, one.file) for one in suite.problems if one.name in attempted]
        candidates = []
        for attempt in attempts:
            file = files.read_file(attempt.path, "ModelNew").without_text()
            candidates.append(workloads.candidate_of(config, attempt.name, file, attempt.problem.name))
        selection = check.choose(config, references, candidates)
        roles = {f"problem {reference.name}": reference.file for reference in references}
        return replace(selection, roles=roles, bench=_record(config, suite, selection))

    def share(self, whole: Selection, config: Config) -> Selection:
        numbers = {problem.name: problem.number for problem in self.suite.problems}
        return replace(whole, workloads=tuple(one for one in whole.workloads if _is_chosen(config, numbers[one.name])))

    def deal_out(self, whole: Selection, config: Config) -> dict[str, Config]:
        """Makes a job of each problem number, or of several where there are too many."""
        chosen = {workload.name for workload in whole.workloads}
        numbers = sorted({problem.number for problem in self.suite.problems if problem.name in chosen})
        jobs = {}
        for start in range(min(len(numbers), MAX_JOBS)):
            own = [str(number) for number in numbers[start::MAX_JOBS]]
            jobs[f"problems={','.join(own)}"] = config.model_copy(update={"problems": own})
        return jobs

    def on_unusable(self, workload: Workload, because: Ending) -> Ending:
        """A problem that cannot be set up costs only its own rows."""
        return UnusableProblem(because)
