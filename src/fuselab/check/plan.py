"""The rows of a check: the baselines and the candidates, at each of the reference's sizes."""

import itertools
import math
import re
from dataclasses import replace
from functools import partial

from fuselab import plan
from fuselab.check.sources import Files, printable, top_level_names
from fuselab.config import Config
from fuselab.errors import UsageError
from fuselab.records import Machine, Verdict
from fuselab.variants import BASELINE, Variant
from fuselab.variants.registry import VARIANTS
from fuselab.workers.pool import Pool
from fuselab.workers.process import Failure
from fuselab.workloads import Case, Size, Workload

MAX_SIZES = 1000  # each runs the reference file once to be planned
BYTES_PER_ELEMENT = 20  # the inputs and parameters in fp32 and in float64, and an output as large
NOTIONS = {  # the names that KernelBench's files have for them, the likelier first
    "batch": ("batch_size", "batch"),
    "in_features": ("in_features", "input_size", "input_dim", "in_dim"),
    "out_features": ("out_features", "output_size", "output_dim", "out_dim", "hidden_size"),
}
FOR_A_GPU = re.compile(
    r"cuda_sources\s*=\s*(?!None|\[\])|\.cuda\(|\.is_cuda|__global__|triton\.jit|torch\.cuda\.|['\"]cuda"
)
ASKS_FOR_THE_DEVICE = re.compile(r"\.is_cuda|is_available\(|device\.type")
ACCELERATED = Variant(
    "accelerated",
    "tuned",
    "fuselab.nn.accelerate: every Linear on the tuned GEMM",
    "fuselab.variants.baselines:accelerated",
)


def _notions(files: Files) -> dict[str, str]:
    names = top_level_names(files.reference.source)
    return {
        notion: own for notion, options in NOTIONS.items() if (own := next((o for o in options if o in names), None))
    }


def _grid(config: Config, files: Files, rows_each: int) -> list[tuple[tuple[str, Size], ...]]:
    sizes, notions = dict(config.sizes), _notions(files)
    for notion in NOTIONS:
        if given := getattr(config, notion):
            if notion not in notions:
                names = ", ".join(top_level_names(files.reference.source)) or "none"
                raise UsageError(
                    f"the reference has no size that is known as {notion}; its top-level names are {names}"
                )
            sizes[notions[notion]] = given
    axes = [[(name, size) for size in dict.fromkeys(sizes[name])] for name in sorted(sizes)]
    if (count := math.prod(map(len, axes))) > MAX_SIZES:
        raise UsageError(f"this check would have {count:,} sets of sizes, and the limit is {MAX_SIZES:,}")
    plan.require_few_enough(count * rows_each)
    return list(itertools.product(*axes))


def select(config: Config, files: Files) -> plan.Selection:
    """`variants=` chooses among the baselines, and among the candidates if it names any. Eager always runs."""
    peers = [
        replace(
            VARIANTS[BASELINE], precision=config.precision, idea=f"the reference as written, in {config.precision}"
        ),
        replace(VARIANTS["compiled"], precision=config.precision, options={"fullgraph": False}),
        ACCELERATED,
    ]
    mapping = [
        (own, theirs.removesuffix(".T"), theirs.endswith(".T"))
        for own, _, theirs in (e.partition(":") for e in config.mapping)
    ]
    taken, candidates = {variant.name for variant in peers}, []
    for file in files.candidates:
        names = (file.stem if copy == 1 else f"{file.stem}#{copy}" for copy in itertools.count(1))
        taken.add(name := next(name for name in names if name not in taken))
        options = {"source": file.source, "flaw": file.flaw, "mapping": mapping}
        make = "fuselab.check.candidate:Candidate"
        candidates.append(
            Variant(name, "candidate", printable(file.source.path), make, options, precision=config.precision)
        )
    chosen = {BASELINE, *plan.matching("variant", config.variants, [variant.name for variant in (*peers, *candidates)])}
    variants = [v for v in peers if v.name in chosen] + ([v for v in candidates if v.name in chosen] or candidates)
    reference = files.reference
    workload = Workload(
        reference.stem, printable(reference.source.path), reference.source, training=config.mode == "train"
    )
    _grid(config, files, len(variants))
    return plan.Selection((workload,), tuple(variants))


def cells(config: Config, selection: plan.Selection, machine: Machine, files: Files, pool: Pool) -> list[plan.Cell]:
    source = files.reference.source
    try:
        shapes = pool.call("truth", "describe_sizes", source, _grid(config, files, 1), _notions(files))
    except Failure as failure:
        raise UsageError(f"the reference {source.path} cannot be set up. {failure.verdict.cause}") from None

    def settle(case: Case, variant: Variant) -> Verdict | None:
        if flaw := variant.options.get("flaw"):
            return Verdict(status="invalid", cause=f"The file {flaw}.")
        too_large = plan.memory_obstacle(BYTES_PER_ELEMENT * case.shape.elements, machine)
        return plan.skipped(plan.machine_obstacle(variant, machine) or too_large)

    cases = [
        Case(selection.workloads[0], shape, machine.device, config.seed)
        for shape in sorted(shapes, key=lambda s: s.order)
    ]
    return [plan.cell_of(case, selection.variants, partial(settle, case)) for case in cases]


def excused(variant: Variant, verdict: Verdict, machine: Machine) -> Verdict:
    """A candidate that was written for a GPU is not blamed for failing without one."""
    if variant.family != "candidate" or machine.capability:
        return verdict
    text, advice = variant.options["source"].text, "It is written for a GPU, so check it with device=cuda"
    if verdict.status == "wrong" and "<<<" in text and not ASKS_FOR_THE_DEVICE.search(text):
        return Verdict(status="skipped", cause=f"{advice}; here a CUDA launch does nothing, and raises no error.")
    failed = verdict.status in ("build_failed", "crashed", "invalid")
    if failed and re.search(r"(?i)cuda|triton|driver|gpu", verdict.cause) and FOR_A_GPU.search(text):
        return verdict.model_copy(update={"status": "skipped", "cause": f"{advice}; here i{verdict.cause[1:]}"})
    return verdict
