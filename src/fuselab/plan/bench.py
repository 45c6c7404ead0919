"""The request of `fuselab bench`: a check of each problem, with all the runs' attempts at it as candidates."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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

RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def in_range(text: str, number: int) -> bool:
    """True if the text is `all`, that number, or a range such as 1-20 that takes it in."""
    ends = RANGE.fullmatch(text)
    return int(ends[1]) <= number <= int(ends[2] or ends[1]) if ends else text == "all"


class Bench(Request):
    """A bench of runs of attempts, in any benchmark's format."""

    command = "bench"
    method = FOR_CANDIDATES

    @classmethod
    @abstractmethod
    def of_folders(cls, problems: str, folders: Sequence[str]) -> "Bench":
        """Lists the problems in one folder, and the attempts in the others."""

    @classmethod
    def recorded_in(cls, manifest: records.Manifest) -> "Bench":
        bench = manifest.its_bench
        return cls.of_folders(bench.folder, list(bench.runs.values()))

    @property
    @abstractmethod
    def numbers(self) -> dict[str, int]:
        """The number of each problem within its level, by its name."""

    @property
    def splittable(self) -> Sequence[str]:
        return ["problems"]

    def is_named(self, problem: str, text: str) -> bool:
        """True if an entry of `problems=` that is no range takes in the problem of that name."""
        return False

    def is_chosen(self, config: Config, problem: str) -> bool:
        """True if `problems=` takes in the problem of that name."""
        number = self.numbers[problem]
        return any(
            in_range(text, number) or (not RANGE.fullmatch(text) and self.is_named(problem, text))
            for text in config.problems or ["all"]
        )

    def share(self, whole: Selection, config: Config) -> Selection:
        return replace(whole, workloads=tuple(one for one in whole.workloads if self.is_chosen(config, one.name)))

    def deal_out(self, whole: Selection, config: Config) -> dict[str, Config]:
        """Makes a job of each problem number, or of several where there are too many."""
        numbers = sorted({self.numbers[workload.name] for workload in whole.workloads})
        jobs = {}
        for start in range(min(len(numbers), MAX_JOBS)):
            own = [str(number) for number in numbers[start::MAX_JOBS]]
            jobs[f"problems={','.join(own)}"] = config.model_copy(update={"problems": own})
        return jobs

    def on_unusable(self, workload: Workload, because: Ending) -> Ending:
        """A problem that cannot be set up costs only its own rows."""
        return UnusableProblem(because)


def _recorded_runs(earlier: records.Manifest) -> dict[str, runs.RecordedRun]:
    bench = earlier.its_bench
    recorded = {name: runs.RecordedRun(folder, {}) for name, folder in bench.runs.items()}
    for name, attempt in bench.attempts.items():
        _, stem = records.run_and_stem(name)
        recorded[attempt.run].checksums[stem] = earlier.sources.get(f"candidate {name}", "")
    return recorded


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
class KernelBench(Bench):
    """A bench of files in KernelBench's format."""

    suite: runs.Suite

    @classmethod
    def of_folders(cls, problems: str, folders: Sequence[str]) -> "KernelBench":
        return cls(runs.read(problems, folders))

    @property
    def size_names(self) -> Sequence[str]:
        attempted = {attempt.problem.name: attempt.problem.file.source for attempt in self.suite.attempts}
        return workloads.top_level_names(*attempted.values())

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {problem.name: problem.number for problem in self.suite.problems}

    def beside(self, earlier: records.Manifest) -> "KernelBench":
        """Its runs must not take the names of others that the folder holds."""
        return KernelBench(runs.read(self.suite.folder, list(self.suite.runs.values()), _recorded_runs(earlier)))

    def _chosen_attempts(self, config: Config) -> list[runs.Attempt]:
        for text in config.problems or ():
            if text != "all" and not RANGE.fullmatch(text):
                raise UsageError(f"problems={text}: give numbers and ranges, such as 70, 1-20 or [1-20,33], or all")
        attempts = [attempt for attempt in self.suite.attempts if self.is_chosen(config, attempt.problem.name)]
        if not attempts:
            numbers = sorted({attempt.problem.number for attempt in self.suite.attempts})
            chosen = ",".join(config.problems or ())
            raise UsageError(f"no run attempts problems={chosen}; their numbers go from {numbers[0]} to {numbers[-1]}")
        require_few_rows(len(attempts))
        return attempts

    def select(self, config: Config, earlier: records.Manifest | None) -> Selection:
        suite = self.suite
        attempts = self._chosen_attempts(config)
        attempted = {attempt.problem.name for attempt in attempts}
        references = [check.reference_of(config, one.name, one.file) for one in suite.problems if one.name in attempted]
        candidates = []
        for attempt in attempts:
            file = files.read_file(attempt.path, "ModelNew").without_text()
            candidates.append(workloads.candidate_of(config, attempt.name, file, attempt.problem.name))
        selection = check.choose(config, references, candidates)
        roles = {f"problem {reference.name}": reference.file for reference in references}
        return replace(selection, roles=roles, bench=_record(config, suite, selection))
