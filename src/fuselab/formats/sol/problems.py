"""Finds and reads the definitions and workloads in a folder of problems, in either benchmark's layout."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from fuselab.formats.sol import schema
from fuselab.formats.sol.reading import Broken, as_name, checksum_of, files_under, json_of, text_of, validated
from fuselab.spec.terms import Benchmark
from fuselab.store.records import ProblemNumber

DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"  # in each problem's folder, in SOL-ExecBench's layout
DEEPEST = 4  # folders above a problem's files
MOST_WORKLOADS = 1000  # of a problem
LEVEL = re.compile(r"(?:L|level_?)(\d{1,9})", re.ASCII)
SUBSETS = {"Quant": 3, "FlashInfer-Bench": 4}  # the levels of those that SOL-ExecBench gives no number
LEADING_NUMBER = re.compile(r"(\d{1,9})(_|$)", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A definition with its workloads, which are numbered from 1 in the order of their lines."""

    name: str  # of its workload in fuselab
    path: Path  # of its definition
    definition: schema.Definition
    workloads: dict[int, schema.Workload] = field(default_factory=dict)
    written: dict[int, str] = field(default_factory=dict)  # each workload's JSON, with the keys that the schema drops
    level: int = 1
    number: int = 0

    @property
    def checksum(self) -> str:
        """Of its content, however that is laid out in the files."""
        workloads = {number: workload.model_dump() for number, workload in self.workloads.items()}
        return checksum_of(self.definition.model_dump_json(), json.dumps(workloads, sort_keys=True))


def _definition_files(folder: Path) -> list[Path]:
    """Finds the definitions in SOL-ExecBench's layout."""
    found = (path for depth in range(DEEPEST + 1) for path in folder.glob("[!.]*/" * depth + DEFINITION))
    return sorted(found)


def benchmark_of(folder: Path) -> Benchmark:
    """Tells by its layout whose problems a folder holds."""
    if _definition_files(folder):
        return "SOL-ExecBench"
    return "flashinfer-bench" if (folder / "definitions").is_dir() else "KernelBench"


class _Lines:
    """Collects one problem's workloads from the lines of files."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._numbers = itertools.count(1)

    def add(self, line: str) -> None:
        """Adds a workload, which flashinfer-bench wraps in a trace. A broken one uses up its number too."""
        number = next(self._numbers)
        if number > MOST_WORKLOADS:
            raise Broken(f"is past the limit of {MOST_WORKLOADS:,} workloads a problem")
        value = json_of(line)
        written = value.get("workload", value) if isinstance(value, dict) else value
        workload = validated(schema.Workload, written)
        try:
            workload.require_fitting(self.problem.definition)
        except ValueError as error:
            raise Broken(f"breaks the schema at {error}") from None
        self.problem.workloads[number] = workload
        self.problem.written[number] = json.dumps(written)


class Reader:
    """Reads a folder of problems. Whatever cannot be used gets a sentence in `left_out`, and the rest goes on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.left_out: list[str] = []

    def _problem(self, path: Path) -> Problem | None:
        try:
            definition = validated(schema.Definition, json_of(text_of(path)))
        except Broken as flaw:
            self.left_out.append(f"{path}: it {flaw}.")
            return None
        return Problem(name=as_name(definition.name), path=path, definition=definition)

    def _lines(self, path: Path) -> Iterator[tuple[str, str]]:
        """Yields each line that is not blank, after the start of a sentence about it."""
        try:
            lines = text_of(path).split("\n")
        except Broken as flaw:
            self.left_out.append(f"{path}: it {flaw}.")
            return
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{path}: line {number}", line

    def _add(self, lines: _Lines, place: str, line: str) -> None:
        try:
            lines.add(line)
        except Broken as flaw:
            self.left_out.append(f"{place} {flaw}.")

    def _in_folders_of_their_own(self) -> list[Problem]:
        """Reads SOL-ExecBench's layout."""
        problems = list(filter(None, map(self._problem, _definition_files(self._folder))))
        for problem in problems:
            lines = _Lines(problem)
            for place, line in self._lines(problem.path.with_name(WORKLOADS)):
                self._add(lines, place, line)
        return problems

    def _in_a_trace_set(self) -> list[Problem]:
        """Reads flashinfer-bench's layout, in which each workload names its definition."""
        by_name: dict[str, _Lines] = {}
        for problem in filter(None, map(self._problem, files_under(self._folder / "definitions", ".json"))):
            first = by_name.setdefault(problem.definition.name, _Lines(problem)).problem
            if first is not problem:
                self.left_out.append(f"{problem.path}: {first.path} has that name too, and was taken.")
        for path in files_under(self._folder / "workloads", ".jsonl"):
            unknown = set()
            for place, line in self._lines(path):
                try:
                    name = validated(schema.Addressed, json_of(line)).definition
                except Broken as flaw:
                    self.left_out.append(f"{place} {flaw}.")
                    continue
                if name in by_name:
                    self._add(by_name[name], place, line)
                else:
                    unknown.add(name)
            self.left_out += [f"{path}: there is no usable definition {name}." for name in sorted(unknown)]
        return [lines.problem for lines in by_name.values()]

    def read(self, benchmark: Benchmark) -> list[Problem]:
        """Reads the problems that have a workload. They have no number yet, and several may have one name."""
        problems = self._in_folders_of_their_own() if benchmark == "SOL-ExecBench" else self._in_a_trace_set()
        self.left_out += [f"{one.path}: it has no usable workload." for one in problems if not one.workloads]
        return [problem for problem in problems if problem.workloads]


def _own_number(problem: Problem) -> ProblemNumber:
    """Reads the level from the name of its subset, and the number from its own. The number is 0 if it has none."""
    home = problem.path.parent if problem.path.name == DEFINITION else problem.path
    subset = home.parent.name
    level = LEVEL.fullmatch(subset)
    number = LEADING_NUMBER.match(home.name) or LEADING_NUMBER.match(problem.definition.name)
    return ProblemNumber(int(level[1]) if level else SUBSETS.get(subset, 1), int(number[1]) if number else 0)


def numbered(problems: list[Problem], recorded: Mapping[str, ProblemNumber]) -> dict[Path, Problem]:
    """Gives each problem a name and a number of its own, by its path. Exact copies are one problem.

    One that the output folder has `recorded` keeps its number. One that has none gets the lowest that is free.
    """
    originals: dict[str, Problem] = {}
    by_name: dict[str, Problem] = {}
    names = {}
    for problem in problems:
        original = originals.setdefault(problem.checksum, problem)
        if original is problem:
            copies = (problem.name if copy == 1 else f"{problem.name}#{copy}" for copy in itertools.count(1))
            name = next(name for name in copies if name not in by_name)
            by_name[name] = problem
            names[problem.path] = name
        names[problem.path] = names[original.path]

    numbers = dict(recorded)
    taken = set(numbers.values())
    for name in sorted(by_name.keys() - numbers.keys(), key=lambda name: (not _own_number(by_name[name]).number, name)):
        own = _own_number(by_name[name])
        options = (ProblemNumber(own.level, number) for number in itertools.count(own.number or 1))
        numbers[name] = next(option for option in options if option not in taken)
        taken.add(numbers[name])
    finished = {
        name: replace(problem, name=name, level=numbers[name].level, number=numbers[name].number)
        for name, problem in by_name.items()
    }
    return {path: finished[name] for path, name in names.items()}
