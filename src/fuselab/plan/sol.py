"""The request of `fuselab bench` for SOL-ExecBench's or flashinfer-bench's files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from fuselab.formats.sol import blobs, solutions, suite, workloads
from fuselab.formats.sol.problems import Problem
from fuselab.plan import check
from fuselab.plan.bench import Bench, in_range
from fuselab.plan.request import Selection
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.files import File, Source
from fuselab.spec.shapes import Gemm
from fuselab.spec.workloads import Definition
from fuselab.store import records
from fuselab.text import printable

NEEDS_LAYERS = "accelerated"  # the baseline that replaces a model's layers, of which a function has none
CHANGES_SHAPES = ("sizes", "offsets")  # probes


def _refuse_what_a_definition_fixes(config: Config) -> None:
    reasons = {
        "its workloads give the sizes; choose among them, as with workloads=smallest": {
            "shrink": config.shrink,
            **{size: getattr(config, size) for size in Gemm._fields},
            **{f"the probe {probe}": probe in (config.probes or ()) for probe in CHANGES_SHAPES},
        },
        "its definition gives the types": {f"precision={config.precision}": config.precision not in ("fp32", "tf32")},
        "it is a function without weights": {"mapping": config.mapping, "backward=true": config.backward is True},
    }
    for reason, settings in reasons.items():
        for setting, is_set in settings.items():
            if is_set:
                raise UsageError(f"{setting} does not apply to a problem in this format: {reason}")


def _chosen_workloads(config: Config, problem: Problem) -> list[int]:
    """Applies `workloads=` to one problem."""
    sizes = {number: workloads.shape_of(problem, number).elements for number in problem.workloads}
    ends = {"smallest": min(sizes, key=sizes.__getitem__), "largest": max(sizes, key=sizes.__getitem__)}

    def is_chosen(number: int, text: str) -> bool:
        return ends.get(text) == number or in_range(text, number) or fnmatchcase(problem.workloads[number].uuid, text)

    return [number for number in sizes if any(is_chosen(number, text) for text in config.workloads)]


def _recorded_runs(earlier: records.Manifest) -> dict[str, suite.RecordedRun]:
    bench = earlier.its_bench
    recorded = {name: suite.RecordedRun(folder, {}) for name, folder in bench.runs.items()}
    for name, attempt in bench.attempts.items():
        recorded[attempt.run].checksums[attempt.file] = earlier.sources.get(f"candidate {name}", "")
    return recorded


def _roles(definitions: Sequence[Definition]) -> dict[str, File]:
    """Gives the problems' files by their keys in the manifest. A data file goes by its name, so that it can move."""
    roles = {}
    for definition in definitions:
        roles[f"problem {definition.name}"] = definition.file
        names = Counter(Path(path).name for path in definition.file.data)
        for path in map(Path, definition.file.data):
            name = printable(path.name if names[path.name] == 1 else str(path))
            roles[f"{name} of {definition.name}"] = File(Source(str(path), ""), checksum=blobs.checksum_of(path))
    return roles


@dataclass(frozen=True)
class SolBench(Bench):
    """A bench of runs of solutions."""

    suite: suite.Suite

    @classmethod
    def of_folders(cls, problems: str, folders: Sequence[str]) -> "SolBench":
        return cls(suite.read(problems, folders))

    @property
    def size_names(self) -> Sequence[str]:
        return ()

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {problem.name: problem.number for problem in self.suite.problems}

    def is_named(self, problem: str, text: str) -> bool:
        """True if the glob matches the name of the problem, or the path of its folder among the problems."""
        path = next(one.path for one in self.suite.problems if one.name == problem)
        folder = path.parent.relative_to(self.suite.folder) if path.is_relative_to(self.suite.folder) else path.parent
        return fnmatchcase(problem, text) or fnmatchcase(str(folder), text)

    def beside(self, earlier: records.Manifest) -> "SolBench":
        recorded = _recorded_runs(earlier), earlier.its_bench.problems
        return SolBench(suite.read(self.suite.folder, list(self.suite.runs.values()), *recorded))

    def fitted(self, config: Config) -> Config:
        """A solution's gradients are no part of its problem. Where they are, they are among its outputs."""
        _refuse_what_a_definition_fixes(config)
        return config.model_copy(update={"backward": False})

    def _definitions(self, config: Config) -> list[Definition]:
        attempted = {attempt.problem.name for attempt in self.suite.attempts}
        problems = [one for one in self.suite.problems if one.name in attempted and self.is_chosen(config, one.name)]
        if not problems:
            example = self.suite.attempts[0].problem
            hint = f"give numbers, ranges or names, such as {example.number} or {example.name}"
            raise UsageError(f"no run attempts problems={','.join(config.problems or ())}; {hint}")
        definitions = []
        for problem in problems:
            if numbers := _chosen_workloads(config, problem):
                folder = Path(self.suite.folder)
                definitions.append(workloads.declare(problem, numbers, self.suite.benchmark, folder, config.precision))
        if not definitions:
            hint = "give smallest, largest, numbers and ranges from 1, or uuids"
            raise UsageError(f"no problem has workloads={','.join(config.workloads)}; {hint}")
        return definitions

    def select(self, config: Config, earlier: records.Manifest | None) -> Selection:
        definitions = self._definitions(config)
        names = {definition.name for definition in definitions}
        candidates = []
        attempts = {}
        for attempt in self.suite.attempts:
            if attempt.problem.name not in names:
                continue
            solution = solutions.read(attempt.path)
            candidates.append(
                solutions.SolutionVariant(
                    attempt.name,
                    "candidate",
                    precision=config.precision,
                    file=solution.file.without_text(),
                    reference=attempt.problem.name,
                    needs=solution.needs,
                )
            )
            attempts[attempt.name] = records.Attempt(
                run=attempt.run,
                workload=attempt.problem.name,
                sample=attempt.sample,
                file=printable(attempt.file),
                solution=solution.name,
            )
        selection = check.choose(config, definitions, candidates)
        chosen = {candidate.name: attempts[candidate.name] for candidate in selection.candidates}
        return replace(
            selection,
            built_in=tuple(variant for variant in selection.built_in if variant.name != NEEDS_LAYERS),
            roles=_roles(definitions),
            bench=self._record(config, definitions, chosen),
        )

    def _record(
        self, config: Config, definitions: Sequence[Definition], attempts: dict[str, records.Attempt]
    ) -> records.Bench:
        problems = {problem.name: problem for problem in self.suite.problems}
        written = {}
        for definition in definitions:
            problem = problems[definition.name]
            lines = {listed.number: problem.written[listed.number] for listed in definition.listed}
            written[problem.name] = records.WrittenProblem(definition=problem.definition.name, workloads=lines)
        over_whole_levels = "all" in (config.problems or ())
        return records.Bench(
            benchmark=self.suite.benchmark,
            folder=self.suite.folder,
            runs=self.suite.runs,
            problems={name: records.ProblemNumber(problems[name].level, problems[name].number) for name in written},
            attempts=attempts,
            whole_levels=Counter(problem.level for problem in problems.values()) if over_whole_levels else {},
            left_out=self.suite.left_out,
            written=written,
        )
