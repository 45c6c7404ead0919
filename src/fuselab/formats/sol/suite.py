"""Lists a bench's problems and its runs of solutions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fuselab.formats.kernelbench import runs
from fuselab.formats.sol import problems, solutions
from fuselab.formats.sol.problems import Problem
from fuselab.formats.sol.reading import Broken, as_name, files_under
from fuselab.spec.errors import UsageError
from fuselab.spec.terms import Benchmark
from fuselab.store.records import ProblemNumber
from fuselab.text import digest, printable

# What their tools keep beside solutions.
OTHER_FILES = (problems.DEFINITION, "config.json", "metadata.json", "summary.json", "traces.json")
OTHER_FOLDERS = ("definitions", "workloads", "traces", "blob")


class Attempt(NamedTuple):
    """One solution of a run."""

    run: str
    problem: Problem
    sample: int
    path: Path
    file: str  # its path within the run
    stem: str

    @property
    def name(self) -> str:
        """The name of its variant."""
        return f"{self.run}.{self.stem}"


@dataclass(frozen=True)
class Suite:
    """What `fuselab bench` was given. Of each solution, only the name of its definition has been read."""

    benchmark: Benchmark
    folder: str
    problems: tuple[Problem, ...]
    runs: dict[str, str]  # name: folder
    attempts: tuple[Attempt, ...]
    left_out: tuple[str, ...]  # a sentence for each file or line that cannot be used


class RecordedRun(runs.RecordedRun):
    """A run that the output folder holds already. Its checksums go by the solutions' paths within it."""

    def was_moved_to(self, folder: Path) -> bool:
        found = {file: solutions.read(folder / file).file.checksum for file in self.checksums}
        return bool(found) and found == self.checksums


class _Catalogue:
    """The problems, by the names of their definitions."""

    def __init__(self, by_path: Mapping[Path, Problem]) -> None:
        self._by_name: dict[str, dict[Path, Problem]] = {}
        for path, problem in by_path.items():
            self._by_name.setdefault(problem.definition.name, {})[path.parent.resolve()] = problem

    def find(self, name: str, solution: Path) -> Problem | None:
        """Of several definitions with one name, a solution attempts the one beside it, or else the first."""
        by_folder = self._by_name.get(name, {})
        return by_folder.get(solution.parent.resolve()) or next(iter(by_folder.values()), None)


def _solution_files(folder: Path) -> Iterator[Path]:
    for path in files_under(folder, ".json"):
        if path.name not in OTHER_FILES and path.relative_to(folder).parts[0] not in OTHER_FOLDERS:
            yield path


def _read_run(run: str, folder: Path, catalogue: _Catalogue) -> tuple[list[Attempt], list[str]]:
    """Lists one run's attempts, and a sentence for each JSON file that is none. Samples go by their paths' order."""
    attempts: dict[str, Attempt] = {}
    left_out = []
    samples: Counter[str] = Counter()
    for path in _solution_files(folder):
        file = str(path.relative_to(folder))
        try:
            name = solutions.definition_named_in(path)
        except Broken as flaw:
            left_out.append(f"{run}/{file}: it {flaw}.")
            continue
        problem = catalogue.find(name, path)
        if not problem:
            left_out.append(f"{run}/{file}: its definition {name} is none of the usable problems.")
            continue
        stem = as_name(file.removesuffix(".json").replace(".", "_"))  # a dot parts the run's name from the stem
        if stem in attempts:
            stem = as_name(f"{stem}-{digest(file)}")
        attempts[stem] = Attempt(run, problem, samples[problem.name], path, file, stem)
        samples[problem.name] += 1
    if not (attempts or left_out):
        left_out.append(f"{run}/: it holds no solution, so it scores 0.")
    return list(attempts.values()), left_out


def read(
    problems_folder: str,
    run_folders: Sequence[str],
    recorded_runs: Mapping[str, RecordedRun] | None = None,
    recorded_numbers: Mapping[str, ProblemNumber] | None = None,
) -> Suite:
    """Lists the problems and the attempts. What the output folder has recorded keeps its name and its number."""
    folder = Path(problems_folder).absolute()
    benchmark = problems.benchmark_of(folder)
    reader = problems.Reader(folder)
    by_path = problems.numbered(reader.read(benchmark), recorded_numbers or {})
    left_out = reader.left_out
    if not by_path:
        raise UsageError(printable(" ".join([f"{problems_folder} has no usable problem.", *left_out[:1]])))

    for given in run_folders:
        if not Path(given).is_dir():
            raise UsageError(f"{printable(given)} is not a folder; a run is a folder of solutions' JSON files")
    named = runs.named(run_folders, recorded_runs or {})
    catalogue = _Catalogue(by_path)
    attempts: list[Attempt] = []
    for run, run_folder in named.items():
        own_attempts, own_left_out = _read_run(run, run_folder, catalogue)
        attempts += own_attempts
        left_out += own_left_out
    if not attempts:
        reasons = " ".join(dict.fromkeys([left_out[0], left_out[-1]]))
        raise UsageError(printable(f"no run has a solution for a problem in {problems_folder}. {reasons}"))
    distinct = {problem.name: problem for problem in by_path.values()}
    return Suite(
        benchmark=benchmark,
        folder=printable(str(folder)),
        problems=tuple(sorted(distinct.values(), key=lambda problem: (problem.level, problem.number))),
        runs={run: printable(str(run_folder)) for run, run_folder in named.items()},
        attempts=tuple(attempts),
        left_out=tuple(map(printable, left_out)),
    )
