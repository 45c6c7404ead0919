"""Decides, before anything is built, which rows a sweep has and which of them cannot run."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from fuselab.backends import builds_tuned
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError, unknown
from fuselab.spec.shapes import Shape
from fuselab.spec.terms import BASELINE, HALF_TYPES
from fuselab.spec.workloads import WORKLOADS, Case, Workload
from fuselab.store.records import Machine, Verdict
from fuselab.variants import Variant
from fuselab.variants.registry import GENERAL, VARIANTS

MAX_ROWS = 100_000
FAULTY_MAX_FLOPS = 20e6  # a fault shows as well at a small shape, and may be slow or destructive at a large one
TRUTH_BYTES_PER_ELEMENT = 40  # float64 copies of the operands, of the output and of the steps between


@dataclass(frozen=True)
class CasePlan:
    """A case, with the variants to run on it and the verdicts of those that cannot run."""

    case: Case
    variants: tuple[Variant, ...]
    decided: tuple[tuple[Variant, Verdict], ...]
    baseline: Variant | None = None  # it is timed beside the others, even where it has its row already

    @property
    def keys(self) -> list[str]:
        return [self.case.key_of(variant.name) for variant in (*self.variants, *(v for v, _ in self.decided))]

    def only(self, keys: Container[str]) -> "CasePlan":
        variants = tuple(v for v in self.variants if self.case.key_of(v.name) in keys)
        decided = tuple((v, verdict) for v, verdict in self.decided if self.case.key_of(v.name) in keys)
        return replace(self, variants=variants, decided=decided)


def _in_class_of(case: Case, variant: Variant) -> Variant:
    """On a problem in a half type, a variant that has no half type of its own runs and is judged in that one."""
    if case.half_type and variant.precision not in HALF_TYPES:
        return replace(variant, precision=case.half_type)
    return variant


def plan_case(case: Case, variants: Iterable[Variant], decide: Callable[[Case, Variant], Verdict | None]) -> CasePlan:
    verdicts = [(_in_class_of(case, variant), decide(case, variant)) for variant in variants]
    running = tuple(variant for variant, verdict in verdicts if not verdict)
    baseline = next((variant for variant in running if variant.name == BASELINE), None)
    return CasePlan(case, running, tuple((variant, verdict) for variant, verdict in verdicts if verdict), baseline)


def skipped(reason: str | None) -> Verdict | None:
    return Verdict(status="skipped", cause=reason) if reason else None


@dataclass(frozen=True)
class Selection:
    workloads: tuple[Workload, ...]
    variants: tuple[Variant, ...]

    @property
    def models(self) -> tuple[Workload, ...]:
        """The users' models of a sweep. A check's reference is none."""
        return tuple(workload for workload in self.workloads if workload.swept)


def matching(kind: str, patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    chosen: dict[str, None] = {}
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise unknown(kind, pattern, names)
        chosen |= dict.fromkeys(matches)
    return list(chosen)


def _serves(variant: Variant, workload: Workload) -> bool:
    return workload.name in variant.workloads if workload.built_in else variant.general


def _is_named(variant: Variant, config: Config) -> bool:
    """By its whole name, and not by a glob."""
    return variant.name.partition("#")[0] in config.variants


def has_rows(variant: Variant, workload: Workload, config: Config) -> bool:
    return _serves(variant, workload) or _is_named(variant, config)


def select(config: Config, models: Sequence[Workload] = ()) -> Selection:
    """Globs may overlap, but a name listed again is a variant of its own, `name#2`: a measure of the noise."""
    offered, declared = ({m.name: m for m in models}, VARIANTS | GENERAL) if models else (WORKLOADS, VARIANTS)
    workloads = [offered[name] for name in matching("workload", config.workloads, list(offered))]
    listed = Counter(config.variants)
    variants = [
        replace(declared[name], name=name if copy == 1 else f"{name}#{copy}")
        for name in matching("variant", config.variants, list(declared))
        for copy in range(1, max(1, listed[name]) + 1)
        if any(has_rows(declared[name], workload, config) for workload in workloads)
    ]
    if not variants or not (models or any(_serves(v, workload) for v in variants for workload in workloads)):
        names = " or ".join(workload.name for workload in workloads)
        raise UsageError(f"none of the variants {', '.join(config.variants)} computes {names}")
    return Selection(tuple(workloads), tuple(variants))


def require_few_enough(rows: int) -> None:
    if rows > MAX_ROWS:
        raise UsageError(f"this sweep would have {rows:,} rows, and the limit is {MAX_ROWS:,}")


def shapes_of(config: Config, back_end: str, rows_each: int) -> list[Shape]:
    given = [sizes and tuple(dict.fromkeys(sizes)) for sizes in (config.batch, config.in_features, config.out_features)]
    shapes = getattr(config.shapes, back_end)
    grids = {tuple(sizes or (own,) for sizes, own in zip(given, shape, strict=True)) for shape in shapes}
    require_few_enough(rows_each * sum(math.prod(map(len, grid)) for grid in grids))
    return [Shape.of_gemm(*sizes) for grid in grids for sizes in itertools.product(*grid)]


def machine_skip_reason(variant: Variant, machine: Machine) -> str | None:
    low, high = variant.capabilities
    if machine.back_end not in variant.devices:
        back_end = variant.devices[0]
        return f"It exists only for {'an NVIDIA GPU' if back_end == 'cuda' else 'the CPU'}; run with device={back_end}."
    if machine.capability is not None and not low <= machine.capability <= high:
        needed = f"sm_{low}" if low == high else f"sm_{low} or later"
        return f"This GPU is sm_{machine.capability}; run it on one that is {needed}."
    if (variant.library or variant.compiles) and "c++" not in machine.versions:
        return "No C++ compiler was found; install g++, set CXX, or use environment.yml."
    if variant.library not in (None, "triton") and machine.back_end == "cuda" and "nvcc" not in machine.versions:
        return "nvcc was not found; install the CUDA toolkit, set CUDA_HOME, or use environment.yml."
    if variant.library == "tuned" and machine.back_end == "cuda" and not builds_tuned(machine.versions["nvcc"]):
        return "It needs nvcc 12.5 or later; set CUDA_HOME to a newer toolkit, or use environment.yml."
    if variant.compiles and machine.back_end == "cuda" and "triton" not in machine.versions:
        return "Triton is not installed; install the version that this torch asks for."
    return None


def memory_skip_reason(needed: int, machine: Machine) -> str | None:
    if needed <= machine.free_bytes:
        return None
    sizes = f"about {needed / 2**30:,.1f} GiB and {machine.free_bytes / 2**30:,.1f} GiB are free"
    return f"Judging this shape needs {sizes}; use a smaller shape or a larger device."


def _case_skip_reason(variant: Variant, case: Case, config: Config, machine: Machine) -> str | None:
    shape = (case.shape.batch, case.shape.in_features, case.shape.out_features)
    if not _serves(variant, case.workload):
        return f"Its epilogue is written by hand, for the built-in {' and '.join(variant.workloads)} only."
    if case.workload.built_in and case.workload.batch_statistics and case.shape.batch == 1:
        return "BatchNorm has no batch variance at batch 1, so PyTorch refuses to train it; use a batch of 2 or more."
    if too_large := memory_skip_reason(TRUTH_BYTES_PER_ELEMENT * case.shape.elements, machine):
        return too_large
    if variant.family == "faulty" and case.shape.flops > FAULTY_MAX_FLOPS and shape != variant.witness:
        return f"Faulty variants run only up to {FAULTY_MAX_FLOPS / 1e6:.0f} MFLOP; see its row at {variant.witness}."
    if variant.autotunes and shape not in config.autotune_shapes and not _is_named(variant, config):
        return "Autotuning is slow, so it runs only at autotune_shapes; name it in variants= to run it at every shape."
    return None


def in_order(config: Config, members: Mapping[Case, Iterable[Variant]], machine: Machine) -> list[CasePlan]:
    """From small to large, so that an interrupted sweep has as many rows as it can."""

    def decide(case: Case, variant: Variant) -> Verdict | None:
        return skipped(machine_skip_reason(variant, machine) or _case_skip_reason(variant, case, config, machine))

    return [plan_case(case, members[case], decide) for case in sorted(members, key=lambda case: case.shape.order)]


def cases(config: Config, selection: Selection, machine: Machine) -> list[CasePlan]:
    """Of the built-in workloads."""
    pairs = [
        (w, variant) for w in selection.workloads for variant in selection.variants if has_rows(variant, w, config)
    ]
    shapes = shapes_of(config, machine.back_end, len(pairs))
    members: dict[Case, list[Variant]] = {}
    for workload, variant in pairs:
        witness = [Shape.of_gemm(*variant.witness)] if variant.witness and _serves(variant, workload) else []
        for shape in dict.fromkeys([*shapes, *witness]):
            members.setdefault(Case(workload, shape, machine.device, config.seed), []).append(variant)
    return in_order(config, members, machine)


def probe_of(case: Case, variant: Variant) -> tuple[Case, Variant]:
    """What to run for a manual GEMM's projected time. A built-in workload stands in for a traced one."""
    if not (case.outline and case.outline.gemms):
        return case, variant
    shape = Shape.of_gemm(*max(case.outline.gemms, key=lambda gemm: gemm.flops))
    stand_in = replace(VARIANTS[variant.name.partition("#")[0]], name=variant.name)
    return Case(WORKLOADS["sigmoid_residual"], shape, case.device, case.seed), stand_in
