"""Lists a bench's problems and its runs of attempts, in KernelBench's layout of folders and file names."""

import itertools
import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fuselab.formats.kernelbench.files import MAX_NAME_BYTES, read_file
from fuselab.formats.kernelbench.helpers import helpers_of
from fuselab.spec.errors import UsageError
from fuselab.spec.files import File
from fuselab.text import printable

LEVEL = re.compile(r"level_?(\d{1,9})", re.ASCII)
PROBLEM = re.compile(r"(\d{1,9})(_.*)?\.py", re.ASCII)
ATTEMPT = re.compile(r"level_(\d{1,9})_problem_(\d{1,9})_sample_(\d{1,9})_kernel\.(py|md)", re.ASCII)
NAMING = "level_L_problem_P_sample_S_kernel.py"
NO_ATTEMPT = re.compile(r"\..*|__\w+__(\.py)?|.*_prompt\.txt|generation_config\.yaml|(eval|pass_at_k)_results\.json")


class Problem(NamedTuple):
    """One of a bench's reference files."""

    level: int
    number: int
    file: File

    @property
    def name(self) -> str:
        """The name of its workload."""
        return f"level{self.level}_{self.file.stem}"


class Attempt(NamedTuple):
    """One file of a run: a candidate for one problem."""

    run: str
    problem: Problem
    sample: int
    path: Path

    @property
    def name(self) -> str:
        """The name of its variant."""
        return f"{self.run}.{self.path.stem}"


@dataclass(frozen=True)
class Suite:
    """What `fuselab bench` was given. No attempt has been read yet."""

    folder: str
    problems: tuple[Problem, ...]  # all that the folder has, of the levels that are attempted
    runs: dict[str, str]  # name: folder
    attempts: tuple[Attempt, ...]
    left_out: tuple[str, ...]  # a sentence for each file that is no attempt at one of the problems


def _levels(folder: Path) -> dict[int, Path]:
    """Finds each level's folder: the given one itself, or else those in it."""
    if not folder.is_dir():
        raise UsageError(f"{printable(str(folder))} is not a folder of problems")
    names = {folder.resolve().name: folder, folder.absolute().name: folder}
    if not any(map(LEVEL.fullmatch, names)):
        names = {path.name: path for path in sorted(folder.iterdir()) if path.is_dir()}
    levels = {}
    for name, path in names.items():
        if found := LEVEL.fullmatch(name):
            levels[int(found[1])] = path
    if not levels:
        others = "nor has it a definition.json or a folder of definitions"
        raise UsageError(f"{printable(str(folder))} is not named like level1, and holds no folder that is; {others}")
    return levels


def _problems(level: int, folder: Path) -> dict[int, Problem]:
    """Reads the problems in one level's folder, by their numbers."""
    found: dict[int, Problem] = {}
    for path in sorted(folder.iterdir()):
        name = PROBLEM.fullmatch(path.name)
        if not name or path.is_dir():
            continue
        number = int(name[1])
        if number in found:
            raise UsageError(printable(f"{path} and {found[number].file.source.path} are both problem {number}"))
        found[number] = Problem(level, number, read_file(path, "Model"))
    return found


class _Catalogue:
    """A folder of problems. A level is read when an attempt first needs it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._folders = _levels(Path(folder))
        self._read: dict[int, dict[int, Problem]] = {}

    def find(self, level: int, number: int) -> Problem | None:
        if level not in self._read:
            self._read[level] = _problems(level, self._folders[level]) if level in self._folders else {}
        return self._read[level].get(number)

    def of_attempted_levels(self) -> tuple[Problem, ...]:
        problems = (problem for level in self._read.values() for problem in level.values())
        return tuple(sorted(problems, key=lambda problem: (problem.level, problem.number)))


class RecordedRun(NamedTuple):
    """A run that the output folder holds already."""

    folder: str
    checksums: dict[str, str]  # of its attempts, by their files' stems

    def is_at(self, folder: Path) -> bool:
        """True if that is its folder."""
        return os.path.realpath(self.folder) == printable(os.path.realpath(folder))

    def was_moved_to(self, folder: Path) -> bool:
        """True if that folder has every one of its attempts, unchanged."""
        for stem, checksum in self.checksums.items():
            files = (folder / f"{stem}{suffix}" for suffix in (".py", ".md"))
            if not any(read_file(file, "ModelNew").checksum == checksum for file in files):
                return False
        return bool(self.checksums)


def _own_name(folder: Path) -> str:
    if not folder.is_dir():
        raise UsageError(f"{printable(str(folder))} is not a folder; a run is a folder of {NAMING}")
    name = printable(folder.resolve().name if folder.name in ("", "..") else folder.name).strip(".") or "unnamed"
    if len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"the name of {printable(str(folder))} is longer than the limit of {MAX_NAME_BYTES} bytes")
    return name


def named(given: Sequence[str], recorded: Mapping[str, RecordedRun]) -> dict[str, Path]:
    """Names the runs. One that is recorded keeps its name, and two folders with one name become `name` and `name#2`."""
    folders = list({Path(folder).resolve(): Path(folder) for folder in given}.values())
    names = {folder: name for name, run in recorded.items() for folder in folders if run.is_at(folder)}
    for folder in folders:
        own = _own_name(folder)
        numbered = (own if copy == 1 else f"{own}#{copy}" for copy in itertools.count(1))
        unused = (name for name in numbered if name not in names.values())
        if folder not in names:
            names[folder] = next(name for name in unused if name not in recorded or recorded[name].was_moved_to(folder))
    return {names[folder]: folder.absolute() for folder in folders}


def _misnamed(paths: Container[Path], folder: Path, attempts: Sequence[Attempt]) -> list[Path]:
    """Lists the files that are neither attempts, nor KernelBench's own, nor used by an attempt."""
    others = [path for path in sorted(folder.iterdir()) if path not in paths and not NO_ATTEMPT.fullmatch(path.name)]
    others = [path for path in others if path.is_file()]
    if not others:
        return []
    texts = ((attempt.path, read_file(attempt.path, "ModelNew").source.text) for attempt in attempts)
    used = {helper.resolve() for path, text in texts for helper in helpers_of(path, text)}
    return [path for path in others if path.resolve() not in used]


def _numbers_of_files(folder: Path) -> dict[Path, tuple[int, ...]]:
    """Finds the files that are named like attempts, each with its level, its problem and its sample.

    Of two with the same numbers, a .py file comes before a reply, and the shorter name before the longer.
    """
    found = {}
    for path in sorted(folder.iterdir(), key=lambda path: (path.suffix != ".py", len(path.name), path.name)):
        if name := ATTEMPT.fullmatch(path.name):
            found[path] = tuple(map(int, name.groups()[:3]))
    return found


def _read_run(run: str, folder: Path, catalogue: _Catalogue) -> tuple[list[Attempt], list[str]]:
    """Lists one run's attempts in order, and a sentence for whatever else its folder holds."""
    fitting = _numbers_of_files(folder)
    taken: dict[tuple[int, ...], Attempt] = {}
    left_out = []
    for path, numbers in fitting.items():
        level, number, sample = numbers
        problem = catalogue.find(level, number)
        if problem is None:
            left_out.append(f"{run}/{path.name}: {catalogue.folder} has no problem {number} of level {level}.")
        elif numbers in taken:
            left_out.append(f"{run}/{path.name}: {taken[numbers].path.name} is that sample too, and was taken.")
        else:
            taken[numbers] = Attempt(run, problem, sample, path)
    attempts = [taken[numbers] for numbers in sorted(taken)]

    for path in _misnamed(fitting, folder, attempts):
        left_out.append(f"{run}/{path.name}: its name is not like {NAMING}.")
    inner_folders = {path.parent.name for path in folder.glob("*/level_*") if ATTEMPT.fullmatch(path.name)}
    for name in sorted(inner_folders):
        left_out.append(f"{run}/{name}: folders within a run are not searched; give it as a run.")
    if not fitting:
        left_out.append(f"{run}/: it holds no attempt, so it scores 0.")
    return attempts, left_out


def read(problems_folder: str, run_folders: Sequence[str], recorded: Mapping[str, RecordedRun] | None = None) -> Suite:
    """Lists the problems and the attempts. `recorded` are the runs that the output folder holds already, by name."""
    catalogue = _Catalogue(problems_folder)
    runs = named(run_folders, recorded or {})
    attempts: list[Attempt] = []
    left_out: list[str] = []
    for run, folder in runs.items():
        own_attempts, own_left_out = _read_run(run, folder, catalogue)
        attempts += own_attempts
        left_out += own_left_out
    if not attempts:
        example = f" {left_out[0]}" if left_out else ""
        raise UsageError(printable(f"no run has a file {NAMING} for a problem in {problems_folder}.{example}"))
    return Suite(
        folder=printable(str(Path(problems_folder).absolute())),
        problems=catalogue.of_attempted_levels(),
        runs={run: printable(str(folder)) for run, folder in runs.items()},
        attempts=tuple(attempts),
        left_out=tuple(map(printable, left_out)),
    )
