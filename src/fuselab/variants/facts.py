"""What the records keep of a variant's declaration, so that a report can be rebuilt without this version's sources."""

from collections.abc import Sequence

from fuselab.build import KERNELS
from fuselab.spec.cases import Case
from fuselab.spec.shapes import Gemm
from fuselab.spec.workloads import BuiltInWorkload, Outline
from fuselab.store.records import Declaration, Work
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts.findings import FusedSteps

# How often the output is read or written, the GEMM's own write included: without batch statistics, and with.
OUTPUT_PASSES = {"separate": (8, 6), "fused": (3, 4), "inside": (1, 3)}
ONE_PASS_BATCH = 1024  # up to here kernels/cuda/fused_batchnorm.cu needs no second read
WHOLE_BATCH = 16384  # up to here the tuned CUDA kernel can normalise inside the GEMM
LINES_BEFORE, LINES_AFTER = 2, 2


def _gemms_and_values(variant: Variant, case: Case) -> tuple[Sequence[Gemm], int]:
    """The products, and how many values are read or written beside their operands."""
    if not isinstance(case.workload, BuiltInWorkload):
        outline = case.outline or Outline()
        return outline.gemms, dict(outline.moved).get(variant.epilogue, 0)
    gemm, passes = case.shape.gemm, OUTPUT_PASSES[variant.epilogue][case.workload.batch_statistics]
    if case.device != "cpu" and variant.family == "fused_epilogue" and gemm.batch <= ONE_PASS_BATCH:
        passes = OUTPUT_PASSES["fused"][False]
    if case.device != "cpu" and variant.library == "tuned" and gemm.batch <= WHOLE_BATCH:
        passes = OUTPUT_PASSES["inside"][False]
    return [gemm], passes * gemm.batch * gemm.out_features


def work_of(variant: Variant, case: Case) -> Work:
    """Where a kernel chooses among several ways at run time, this is the one that moves the fewest bytes."""
    gemms, values = _gemms_and_values(variant, case)
    if not gemms:
        return Work()
    splits = variant.splits if case.device != "cpu" else ()
    for batch, in_features, out_features in gemms:
        operands = {"x": batch * in_features, "weight": out_features * in_features}
        if splits == ("x",) and not case.workload.batch_statistics:  # the operands can be swapped
            operands = dict(zip(operands, sorted(operands.values()), strict=True))
        values += sum(size * (3 if name in splits else 1) for name, size in operands.items())
    return Work(
        unit="fp16" if splits else variant.precision,
        flops=sum(gemm.flops for gemm in gemms) * (3 if splits else 1),
        bytes=values * (2 if variant.precision == "bf16" else 4),
    )


def fused_steps(variant: Variant, case: Case) -> list[FusedSteps]:
    """Notes which steps of a user's model run in the variant's own kernels, if its epilogue is generated."""
    outline = case.outline
    if not (variant.generates_epilogue and outline):
        return []
    return [FusedSteps(inside=outline.inside, gathered=outline.gathered, left=outline.left)]


def _fault_source(variant: Variant, back_end: str) -> str:
    """A faulty kernel marks its mistake with a comment: `// FAULT name:`."""
    mark = f"// FAULT {variant.declared_name.removeprefix('faulty_')}:"
    for file in sorted((KERNELS / back_end / "faulty").glob("*.c*")):
        lines = file.read_text().splitlines()
        for number, line in enumerate(lines):
            if mark in line:
                excerpt = "\n".join(lines[number - LINES_BEFORE : number + 1 + LINES_AFTER]).strip("\n")
                return f"kernels/{file.relative_to(KERNELS)}:{number + 2}\n{excerpt}"
    return ""


def declaration(variant: Variant, back_end: str) -> Declaration:
    source = _fault_source(variant, back_end) if variant.witness else ""
    path = variant.file.path if isinstance(variant, CandidateVariant) else ""
    return Declaration(
        idea=variant.idea, path=path, builds_on=variant.builds_on, witness=variant.witness, fault_source=source
    )
