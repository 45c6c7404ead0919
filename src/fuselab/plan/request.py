"""What a user asks a command to measure, and the workloads and variants that follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import ClassVar

from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError, unknown
from fuselab.spec.files import File
from fuselab.spec.methods import Method
from fuselab.spec.terms import Command
from fuselab.spec.workloads import Workload
from fuselab.store.records import Bench, Manifest
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts import wording
from fuselab.verdicts.endings import Ending
from fuselab.verdicts.probes import Probe


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The workloads and the variants of an experiment, and what its manifest records of the user's files."""

    workloads: tuple[Workload, ...]
    built_in: tuple[Variant, ...]
    candidates: tuple[CandidateVariant, ...] = ()
    named: frozenset[str] = frozenset()  # the variants that were asked for by name, and so get a row everywhere
    roles: Mapping[str, File] = field(default_factory=dict)  # the workloads' files, by their keys in `sources`
    files: tuple[str, ...] = ()  # these three are the manifest's fields
    models: tuple[str, ...] = ()
    bench: Bench | None = None

    @property
    def variants(self) -> tuple[Variant, ...]:
        return (*self.built_in, *self.candidates)

    def members(self) -> dict[str, list[Variant]]:
        """By workload, the variants that have a row: fuselab's own, and then its candidates."""
        found: dict[str, list[Variant]] = {}
        for workload in self.workloads:
            found[workload.name] = [one for one in self.built_in if one.computes(workload) or one.name in self.named]
        for candidate in self.candidates:
            if candidate.reference in found:
                found[candidate.reference].append(candidate)
        return found


def matching(kind: str, patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    """Lists the names that the globs match, each once. It refuses a glob that matches none."""
    chosen: dict[str, None] = {}
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise unknown(kind, pattern, names)
        chosen |= dict.fromkeys(matches)
    return list(chosen)


class Request(ABC):
    """What a user gave to a command, apart from the overrides. Its files have been read, and none has been run."""

    command: ClassVar[Command]
    method: ClassVar[Method]
    default_probes: ClassVar[tuple[Probe, ...]] = ()

    @classmethod
    @abstractmethod
    def recorded_in(cls, manifest: Manifest) -> "Request":
        """Reads the files that a folder records again, from the paths that they had."""

    @property
    @abstractmethod
    def size_names(self) -> Sequence[str] | None:
        """The top-level names that an override may set; None if there is no file of the user's."""

    @property
    @abstractmethod
    def splittable(self) -> Sequence[str]:
        """The keys in which jobs may differ."""

    def beside(self, earlier: Manifest) -> "Request":
        """The same request, for an output folder that holds an earlier one of its kind already."""
        return self

    def fitted(self, config: Config) -> Config:
        """Settles the keys whose meaning depends on the user's files. It refuses those that do not apply."""
        return config

    @abstractmethod
    def select(self, config: Config, earlier: Manifest | None) -> Selection:
        """Chooses the workloads and the variants. `earlier` is what the output folder holds already."""

    @abstractmethod
    def share(self, whole: Selection, config: Config) -> Selection:
        """Narrows a selection to the part that a job with this config measures."""

    def deal_out(self, whole: Selection, config: Config) -> dict[str, Config]:
        """Makes jobs where no override divides the work. Returns their configs by name, or none for a single job."""
        return {}

    def on_unusable(self, workload: Workload, because: Ending) -> Ending:
        """Refuses a workload that cannot be set up, or returns the ending that its rows get."""
        raise UsageError(f"the {workload.noun} {workload.file.path} cannot be set up. {wording.of_ending(because)}")


def refuse_problems(config: Config) -> None:
    """Refuses `problems=`, for a command other than a bench."""
    if config.problems:
        raise UsageError("problems is an override of `fuselab bench` only")
