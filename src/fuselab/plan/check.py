"""The request of `fuselab check` and of `Judge`: candidates for one reference, beside its baselines."""

import glob
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from fuselab.formats.kernelbench import files, workloads
from fuselab.plan.request import Request, Selection, matching, refuse_problems
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.files import File
from fuselab.spec.methods import FOR_CANDIDATES
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import BASELINE
from fuselab.spec.workloads import Reference, Workload
from fuselab.store.records import Manifest
from fuselab.variants import CandidateVariant, registry
from fuselab.verdicts.endings import Ending, UnusableProblem
from fuselab.verdicts.probes import DEFAULT_PROBES

CANDIDATES_A_JOB = 8  # each job computes the truth again


def reference_of(config: Config, name: str, file: File) -> Reference:
    """Declares a file as a reference, in the mode and the precision that the config asks for."""
    return workloads.workload_of(Reference, name, file, training=config.mode == "train", precision=config.precision)


def _require_known_sizes(config: Config, references: Sequence[Workload]) -> None:
    """Refuses `batch=` and its like where no reference has such a size."""
    for size in Gemm._fields:
        if not getattr(config, size) or any(size in reference.size_names for reference in references):
            continue
        if len(references) > 1:
            raise UsageError(f"no problem has a size that is known as {size}")
        names = ", ".join(references[0].top_level_names) or "none"
        raise UsageError(f"the reference has no size that is known as {size}; its top-level names are {names}")


def choose(config: Config, references: Sequence[Workload], candidates: Sequence[CandidateVariant]) -> Selection:
    """Applies `variants=` to the baselines, and to the candidates if it names any. Eager always runs.

    A sweep's variants take part only where it names them.
    """
    _require_known_sizes(config, references)
    offered = registry.baselines_of_a_check(config.precision)
    taken = {variant.name for variant in (*offered, *candidates)}
    patterns = [pattern for pattern in config.variants if pattern != "*"]
    for variant in map(registry.for_users_models, registry.swept().values()):
        is_asked_for = any(fnmatchcase(variant.name, pattern) for pattern in patterns)
        if variant.general and is_asked_for and variant.name not in taken:
            offered.append(variant)
    names = [variant.name for variant in (*offered, *candidates)]
    chosen = {BASELINE, *matching("variant", config.variants, names)}
    built_in = tuple(variant for variant in offered if variant.name in chosen)
    return Selection(
        workloads=tuple(references),
        built_in=built_in,
        candidates=tuple(candidate for candidate in candidates if candidate.name in chosen) or tuple(candidates),
        named=frozenset(variant.name for variant in built_in),
    )


def _names(candidates: Sequence[File], earlier: Manifest | None) -> Iterator[str]:
    """Names the files. One keeps the name that it has in the folder already, and none takes another file's."""
    taken = set(registry.CHECK_BASELINES)
    checksums = earlier.sources if earlier else {}
    by_path = {declared.path: name for name, declared in earlier.variants.items()} if earlier else {}
    for file in candidates:
        recorded = [by_path[file.path]] if file.path in by_path else []
        numbered = (file.stem if copy == 1 else f"{file.stem}#{copy}" for copy in itertools.count(1))
        free = (name for name in numbered if checksums.get(f"candidate {name}", file.checksum) == file.checksum)
        name = next(name for name in itertools.chain(recorded, free) if name not in taken)
        taken.add(name)
        yield name


@dataclass(frozen=True)
class Check(Request):
    """A check of candidates against one reference."""

    command = "check"
    method = FOR_CANDIDATES
    default_probes = DEFAULT_PROBES
    reference: File
    candidates: tuple[File, ...]

    @classmethod
    def of_paths(cls, reference: str, candidates: Sequence[str]) -> "Check":
        """Reads a reference, and the candidates in those files and folders."""
        files.refuse_swapped(reference, candidates)
        model = files.read_reference(reference)
        return cls(model, files.read_candidates(candidates, model))

    @classmethod
    def recorded_in(cls, manifest: Manifest) -> "Check":
        return cls.of_paths(manifest.files[0], manifest.files[1:])

    @property
    def size_names(self) -> Sequence[str]:
        return workloads.top_level_names(self.reference.source)

    @property
    def splittable(self) -> Sequence[str]:
        return list(dict.fromkeys(["variants", *Gemm._fields, *self.size_names]))

    def select(self, config: Config, earlier: Manifest | None) -> Selection:
        refuse_problems(config)
        reference = reference_of(config, self.reference.stem, self.reference)
        named = zip(_names(self.candidates, earlier), self.candidates, strict=True)
        candidates = [workloads.candidate_of(config, name, file, reference.name) for name, file in named]
        return replace(
            choose(config, [reference], candidates),
            roles={"the reference": self.reference},
            files=tuple(file.path for file in (self.reference, *self.candidates)),
        )

    def share(self, whole: Selection, config: Config) -> Selection:
        return choose(config, whole.workloads, whole.candidates)

    def deal_out(self, whole: Selection, config: Config) -> dict[str, Config]:
        """Makes a job of every few candidates. The first also measures the baselines."""
        names = [glob.escape(candidate.name) for candidate in whole.candidates]
        jobs = {}
        for start in range(0, len(names), CANDIDATES_A_JOB):
            variants = names[start : start + CANDIDATES_A_JOB]
            if start == 0:
                variants += [variant.name for variant in whole.built_in]
            jobs[f"candidates from {names[start]}"] = config.model_copy(update={"variants": variants})
        return jobs


@dataclass(frozen=True)
class Batch(Request):
    """The request of a `Judge` for one of any number of references. Without one it selects only the baselines."""

    command = "check"
    method = FOR_CANDIDATES
    reference: File | None = None
    name: str = ""

    @classmethod
    def recorded_in(cls, manifest: Manifest) -> "Batch":
        raise NotImplementedError("no folder records one")

    @property
    def size_names(self) -> Sequence[str]:
        return workloads.top_level_names(self.reference.source) if self.reference else ()

    @property
    def splittable(self) -> Sequence[str]:
        return ()

    def select(self, config: Config, earlier: Manifest | None) -> Selection:
        refuse_problems(config)
        without_sizes = config.model_copy(update=dict.fromkeys(Gemm._fields))
        return choose(without_sizes, [reference_of(config, self.name, self.reference)] if self.reference else [], [])

    def share(self, whole: Selection, config: Config) -> Selection:
        return whole

    def on_unusable(self, workload: Workload, because: Ending) -> Ending:
        """A reference that cannot be set up costs only its own results."""
        return UnusableProblem(because)
