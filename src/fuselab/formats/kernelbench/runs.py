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
    level: int
    number: int
    file: File

    @property
    def name(self) -> str:
        """Of its workload."""
        return f"level{self.level}_{self.file.stem}"


class Attempt(NamedTuple):
    run: str
    problem: Problem
    sample: int
    path: Path

    @property
    def name(self) -> str:
        """Of its variant."""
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
    if not folder.is_dir():
        raise UsageError(f"{printable(str(folder))} is not a folder of problems")
    names = {folder.resolve().name: folder, folder.absolute().name: folder}
    if not any(map(LEVEL.fullmatch, names)):
        names = {path.name: path for path in sorted(folder.iterdir()) if path.is_dir()}
    if not (levels := {int(found[1]): path for name, path in names.items() if (found := LEVEL.fullmatch(name))}):
        raise UsageError(f"{printable(str(folder))} is not named like level1, and holds no folder that is")
    return levels


def _problems(level: int, folder: Path) -> dict[int, Problem]:
    found: dict[int, Problem] = {}
    for path in sorted(folder.iterdir()):
        if (name := PROBLEM.fullmatch(path.name)) and not path.is_dir():
            if (number := int(name[1])) in found:
                raise UsageError(printable(f"{path} and {found[number].file.source.path} are both problem {number}"))
            found[number] = Problem(level, number, read_file(path, "Model"))
    return found


class RecordedRun(NamedTuple):
    """A run that the output folder holds already."""

    folder: str
    checksums: dict[str, str]  # of its attempts, by their files' stems

    def is_at(self, folder: Path) -> bool:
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


def _named(given: Sequence[str], recorded: Mapping[str, RecordedRun]) -> dict[str, Path]:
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
    """The files that are neither attempts, nor KernelBench's own, nor used by an attempt."""
    others = [path for path in sorted(folder.iterdir()) if path not in paths and not NO_ATTEMPT.fullmatch(path.name)]
    others = [path for path in others if path.is_file()]
    texts = ((a.path, read_file(a.path, "ModelNew").source.text) for a in attempts if others)
    used = {helper.resolve() for path, text in texts for helper in helpers_of(path, text)}
    return [path for path in others if path.resolve() not in used]


def read(problems_folder: str, run_folders: Sequence[str], recorded: Mapping[str, RecordedRun] | None = None) -> Suite:
    """Lists the problems and the attempts. `recorded` are the runs that the output folder holds already, by name."""
    levels, runs = _levels(Path(problems_folder)), _named(run_folders, recorded or {})
    problems: dict[int, dict[int, Problem]] = {}
    attempts: list[Attempt] = []
    left_out = []
    for run, folder in runs.items():
        fitting = {path: name for path in folder.iterdir() if (name := ATTEMPT.fullmatch(path.name))}
        own: dict[tuple[int, ...], Attempt] = {}
        for path in sorted(fitting, key=lambda path: (path.suffix != ".py", len(path.name), path.name)):
            level, number, sample = key = tuple(map(int, fitting[path].groups()[:3]))
            if level not in problems:
                problems[level] = _problems(level, levels[level]) if level in levels else {}
            if number not in problems[level]:
                left_out.append(f"{run}/{path.name}: {problems_folder} has no problem {number} of level {level}.")
            elif key in own:
                left_out.append(f"{run}/{path.name}: {own[key].path.name} is that sample too, and was taken.")
            else:
                own[key] = Attempt(run, problems[level][number], sample, path)
        attempts += (own[key] for key in sorted(own))
        misnamed = _misnamed(fitting, folder, list(own.values()))
        left_out += (f"{run}/{path.name}: its name is not like {NAMING}." for path in misnamed)
        inner = sorted({path.parent.name for path in folder.glob("*/level_*") if ATTEMPT.fullmatch(path.name)})
        left_out += (f"{run}/{name}: folders within a run are not searched; give it as a run." for name in inner)
        left_out += [f"{run}/: it holds no attempt, so it scores 0."] * (not fitting)
    if not attempts:
        example = f" {left_out[0]}" if left_out else ""
        raise UsageError(printable(f"no run has a file {NAMING} for a problem in {problems_folder}.{example}"))
    every = tuple(problems[level][number] for level in sorted(problems) for number in sorted(problems[level]))
    folders = {run: printable(str(folder)) for run, folder in runs.items()}
    where = printable(str(Path(problems_folder).absolute()))
    return Suite(where, every, folders, tuple(attempts), tuple(map(printable, left_out)))
