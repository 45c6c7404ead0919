"""The rows of a check or a bench: the baselines and the candidates, at each of their reference's sizes."""

import itertools
import math
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Assignments, Shape
from fuselab.spec.sources import File, Files, printable, read_file, top_level_names
from fuselab.spec.terms import BASELINE
from fuselab.spec.workloads import SIZE_NAMES, Case, Workload
from fuselab.store.records import Machine, Manifest, Verdict
from fuselab.sweep import plan
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant, StatedPair, Variant
from fuselab.variants.registry import GENERAL, baselines_of_a_check

MAX_SIZES = 1000  # each runs the reference file once to be planned
MOST_PLANNERS = 8
BYTES_PER_ELEMENT = 20  # the inputs and parameters in fp32 and in float64, and an output as large
FOR_A_GPU = re.compile(
    r"cuda_sources\s*=\s*(?!None|\[\])|\.cuda\(|\.is_cuda|__global__|triton\.jit|torch\.cuda\.|['\"]cuda"
    r"|\.cu['\"]|with_cuda\s*=\s*True"
)
ASKS_FOR_THE_DEVICE = re.compile(r"\.is_cuda|is_available\(|device\.type")


def grid(config: Config, workload: Workload) -> list[Assignments]:
    """Of the sizes that are overridden, those that this reference has."""
    own = top_level_names(workload.source) if config.sizes else []
    sizes = {name: values for name, values in config.sizes.items() if name in own}
    for size in SIZE_NAMES:
        if (given := getattr(config, size)) and size in workload.size_names:
            sizes[workload.size_names[size]] = given
    axes = [[(name, size) for size in dict.fromkeys(sizes[name])] for name in sorted(sizes)]
    if (count := math.prod(map(len, axes))) > MAX_SIZES:
        raise UsageError(f"this check would have {count:,} sets of sizes, and the limit is {MAX_SIZES:,}")
    return list(itertools.product(*axes))


def workload_of(config: Config, name: str, reference: File) -> Workload:
    path, training = printable(reference.source.path), config.mode == "train"
    return Workload(name, path, reference.source, training=training, precision=config.precision)


def candidate_of(config: Config, name: str, file: File, workload: Workload) -> CandidateVariant:
    mapping = tuple(
        StatedPair(own, theirs.removesuffix(".T"), theirs.endswith(".T"))
        for own, _, theirs in (entry.partition(":") for entry in config.mapping)
    )
    path, serves = printable(file.source.path), (workload.name,)
    return CandidateVariant(
        name, "candidate", path, workloads=serves, precision=config.precision, file=file, mapping=mapping
    )


def members(selection: plan.Selection) -> dict[str, list[Variant]]:
    """By workload: the baselines, and then its own candidates."""
    peers = [variant for variant in selection.variants if variant.family != "candidate"]
    found = {workload.name: list(peers) for workload in selection.workloads}
    for variant in selection.variants:
        if variant.family == "candidate" and variant.workloads[0] in found:
            found[variant.workloads[0]].append(variant)
    return found


def row_count(config: Config, selection: plan.Selection) -> int:
    variants = members(selection)
    return sum(len(grid(config, workload)) * len(variants[workload.name]) for workload in selection.workloads)


def choose(config: Config, workloads: Sequence[Workload], candidates: Sequence[Variant]) -> plan.Selection:
    """`variants=` chooses among the baselines, and among the candidates if it names any. Eager always runs.

    A sweep's variants take part only where it names them.
    """
    for size in SIZE_NAMES:
        if getattr(config, size) and not any(size in workload.size_names for workload in workloads):
            names = f"its top-level names are {', '.join(top_level_names(workloads[0].source)) or 'none'}"
            whose = "no problem has a" if workloads[1:] else "the reference has no"
            raise UsageError(f"{whose} size that is known as {size}" + ("" if workloads[1:] else f"; {names}"))
    peers = baselines_of_a_check(config.precision)
    taken = {variant.name for variant in (*peers, *candidates)}
    named = [pattern for pattern in config.variants if pattern != "*"]
    peers += [v for v in GENERAL.values() if v.name not in taken and any(fnmatchcase(v.name, p) for p in named)]
    chosen = {BASELINE, *plan.matching("variant", config.variants, [variant.name for variant in (*peers, *candidates)])}
    variants = (*(v for v in peers if v.name in chosen), *([v for v in candidates if v.name in chosen] or candidates))
    selection = plan.Selection(tuple(workloads), variants)
    plan.require_few_enough(row_count(config, selection))
    return selection


def _names(files: Iterable[File], taken: set[str], earlier: Manifest | None) -> Iterable[str]:
    """A file keeps the name that it has in the folder already, and does not take another file's."""
    checksums = earlier.sources if earlier else {}
    by_path = {declared.idea: name for name, declared in earlier.variants.items()} if earlier else {}
    for file in files:
        numbered = (file.stem if copy == 1 else f"{file.stem}#{copy}" for copy in itertools.count(1))
        free = (name for name in numbered if checksums.get(f"candidate {name}", file.checksum) == file.checksum)
        own = filter(None, [by_path.get(printable(file.source.path))])
        taken.add(name := next(name for name in itertools.chain(own, free) if name not in taken))
        yield name


def select(config: Config, files: Files, earlier: Manifest | None = None) -> plan.Selection:
    """`earlier` is the check that the folder holds already."""
    workload = workload_of(config, files.reference.stem, files.reference)
    names = _names(files.candidates, {variant.name for variant in baselines_of_a_check(config.precision)}, earlier)
    named = zip(names, files.candidates, strict=True)
    return choose(config, [workload], [candidate_of(config, name, file, workload) for name, file in named])


def _cases_of(config: Config, workload: Workload, machine: Machine, pool: Pool) -> list[Case]:
    """A reference at each of its sizes, from small to large."""
    worker, sizes = f"build plan {threading.get_ident()}", grid(config, workload)
    if config.shrink:
        sizes = [pool.call(worker, remote.shrinking.shrunk, workload.source, fixed) for fixed in sizes]
    shapes = sorted(pool.call(worker, remote.loading.shapes_of, workload, sizes), key=lambda shape: shape.order)
    half_type = pool.call(worker, remote.loading.half_type_of, workload, shapes[0])
    return [Case(workload, shape, machine.device, config.seed, True, half_type=half_type) for shape in shapes]


def plan_case(case: Case, variants: Iterable[Variant], machine: Machine) -> plan.CasePlan:
    too_large = plan.memory_skip_reason(BYTES_PER_ELEMENT * case.shape.elements, machine)

    def decide(case: Case, variant: Variant) -> Verdict | None:
        file = variant.file if isinstance(variant, CandidateVariant) else None
        if file and file.read_error:
            cause = f"The file cannot be read, so a resumed run tries again: {file.read_error}."
            return Verdict(status="skipped", cause=cause, cause_kind="machine", machine_fault=True)
        if file and file.flaw:
            return Verdict(status="invalid", cause=f"The file {file.flaw}.", detail=file.detail)
        return plan.skipped(plan.machine_skip_reason(variant, machine) or too_large)

    return plan.plan_case(case, variants, decide)


def cases(
    config: Config, selection: plan.Selection, machine: Machine, pool: Pool, flaws: Mapping[str, str] | None = None
) -> list[plan.CasePlan]:
    """A reference that cannot be set up is bad usage in a check. In a bench it costs only its own rows.

    Only a bench has `flaws`: by workload, what is wrong with a problem's file.
    """

    def cases_or_trouble(workload: Workload) -> list[Case] | str:
        try:
            flaw = (flaws or {}).get(workload.name)
            return f"The file {flaw}." if flaw else _cases_of(config, workload, machine, pool)
        except Failure as failure:
            return failure.verdict.cause
        except UsageError as error:
            if flaws is None:
                raise
            return f"{str(error)[:1].upper()}{str(error)[1:]}."

    found = pool.each(cases_or_trouble, selection.workloads, min(MOST_PLANNERS, machine.cores))
    by_workload, variants, plans = {workload.name: result for workload, result in found}, members(selection), []
    pool.retire("build plan")
    for workload in selection.workloads:
        own, result = variants[workload.name], by_workload[workload.name]
        if not isinstance(result, str):
            plans += [plan_case(case, own, machine) for case in result]
        elif flaws is None:
            raise UsageError(f"the reference {workload.source.path} cannot be set up. {result}")
        else:  # it is tried again on resume, when a missing package may be there
            verdict = Verdict(status="unjudged", cause=f"The problem cannot be set up. {result}", machine_fault=True)
            unrun = (
                Case(workload, Shape(chosen=sizes), machine.device, config.seed, True)
                for sizes in grid(config, workload)
            )
            plans += [plan.CasePlan(case, (), tuple((variant, verdict) for variant in own)) for case in unrun]
    return plans


def with_texts(planned: plan.CasePlan) -> plan.CasePlan:
    """Reads a bench's attempts again, which were planned without their texts."""
    variants: list[Variant] = []
    decided = list(planned.decided)
    for variant in planned.variants:
        if not isinstance(variant, CandidateVariant) or variant.file.source.text:
            variants.append(variant)
        elif (file := read_file(Path(variant.file.source.path), "ModelNew")).without_text() == variant.file:
            variants.append(replace(variant, file=file))
        else:
            cause = "Its file changed while the bench was running; give the same command again."
            decided.append((variant, Verdict(status="skipped", cause=cause, machine_fault=True)))
    return replace(planned, variants=tuple(variants), decided=tuple(decided))


def skipped_if_it_needs_a_gpu(variant: Variant, verdict: Verdict, machine: Machine) -> Verdict:
    """A candidate that was written for a GPU is not blamed for failing without one."""
    if not isinstance(variant, CandidateVariant) or machine.capability:
        return verdict
    text, advice = variant.file.source.text, "It is written for a GPU, so check it with device=cuda"
    if verdict.status == "wrong" and "<<<" in text and not ASKS_FOR_THE_DEVICE.search(text):
        return Verdict(status="skipped", cause=f"{advice}; here a CUDA launch does nothing, and raises no error.")
    failed = verdict.status in ("build_failed", "crashed", "invalid") and verdict.cause_kind != "tampering"
    if failed and re.search(r"(?i)cuda|triton|driver|gpu", verdict.cause) and FOR_A_GPU.search(text):
        return Verdict(status="skipped", cause=f"{advice}; here i{verdict.cause[1:]}", detail=verdict.detail)
    return verdict
