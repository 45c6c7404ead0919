"""Works out what the records keep of a variant, so that a report can be rebuilt without this version's sources."""

from collections.abc import Sequence

from fuselab.build import KERNELS
from fuselab.spec.cases import Case
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import bytes_a_value
from fuselab.spec.workloads import BuiltInWorkload, Outline
from fuselab.store.records import Declaration, Work
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts.findings import FusedSteps

# How often the output is read or written, the GEMM's own write included: without batch statistics, and with.
OUTPUT_PASSES = {"separate": 8, "fused": 3, "inside": 1}
OUTPUT_PASSES_WITH_STATISTICS = {"separate": 6, "fused": 4, "inside": 3}
ONE_PASS_BATCH = 1024  # up to here kernels/cuda/fused_batchnorm.cu needs no second read
WHOLE_BATCH = 16384  # up to here the tuned CUDA kernel can normalise inside the GEMM
SPLIT_PASSES = 3  # an operand that is split is read, written as halves, and read again
SPLIT_PRODUCTS = 3  # in fp16, for one in fp32
CONTEXT_LINES = 2  # that are quoted on each side of a fault's mark


def _output_passes(variant: Variant, case: Case) -> int:
    """Counts how often a variant reads or writes the output of a built-in workload."""
    batch = case.shape.gemm.batch
    if case.on_gpu and variant.library == "tuned" and batch <= WHOLE_BATCH:
        return OUTPUT_PASSES["inside"]
    if case.on_gpu and variant.family == "fused_epilogue" and batch <= ONE_PASS_BATCH:
        return OUTPUT_PASSES["fused"]
    passes = OUTPUT_PASSES_WITH_STATISTICS if case.workload.batch_statistics else OUTPUT_PASSES
    return passes[variant.epilogue]


def _gemms_and_values(variant: Variant, case: Case) -> tuple[Sequence[Gemm], int]:
    """Returns the products, and how many values are read or written beside their operands."""
    if case.outline or case.backward or not isinstance(case.workload, BuiltInWorkload):
        outline = case.outline or Outline()
        moved = dict(outline.moved)
        has_own_count = variant.family == "tuned" and variant.epilogue == "inside" and "tuned" in moved
        return outline.gemms, moved.get("tuned" if has_own_count else variant.epilogue, 0)
    gemm = case.shape.gemm
    return [gemm], _output_passes(variant, case) * gemm.batch * gemm.out_features


def _operand_values(gemm: Gemm, splits: tuple[str, ...], case: Case) -> int:
    """Counts the values that are moved for one product's operands."""
    x = gemm.batch * gemm.in_features
    weight = gemm.out_features * gemm.in_features
    if splits == ("x",) and not case.workload.batch_statistics:  # the operands can be swapped, to split the smaller
        x, weight = sorted((x, weight))
    if "x" in splits:
        x *= SPLIT_PASSES
    if "weight" in splits:
        weight *= SPLIT_PASSES
    return x + weight


def work_of(variant: Variant, case: Case) -> Work:
    """Counts a variant's arithmetic and bytes. Where a kernel chooses its way at run time, the leanest counts."""
    gemms, values = _gemms_and_values(variant, case)
    if not gemms:
        return Work()
    splits = variant.splits if case.on_gpu else ()
    values += sum(_operand_values(gemm, splits, case) for gemm in gemms)
    return Work(
        unit="fp16" if splits else variant.precision,
        flops=sum(gemm.flops for gemm in gemms) * (SPLIT_PRODUCTS if splits else 1),
        bytes=values * bytes_a_value(variant.precision),
    )


def fused_steps(variant: Variant, case: Case) -> list[FusedSteps]:
    """Notes which steps of a user's model run in the variant's own kernels, if its epilogue is generated."""
    outline = case.outline
    if not (variant.generates_epilogue and outline):
        return []
    return [FusedSteps(inside=outline.inside, gathered=outline.gathered, left=outline.left)]


def _fault_source(variant: Variant, back_end: str) -> str:
    """Quotes the lines around a faulty kernel's mistake, which it marks with a comment: `// FAULT name:`."""
    mark = f"// FAULT {variant.declared_name.removeprefix('faulty_')}:"
    for file in sorted((KERNELS / back_end / "faulty").glob("*.c*")):
        lines = file.read_text().splitlines()
        for number, line in enumerate(lines):
            if mark in line:
                excerpt = "\n".join(lines[number - CONTEXT_LINES : number + 1 + CONTEXT_LINES]).strip("\n")
                return f"kernels/{file.relative_to(KERNELS)}:{number + 2}\n{excerpt}"
    return ""


def declaration(variant: Variant, back_end: str) -> Declaration:
    """Collects what a report shows of how a variant was declared."""
    source = _fault_source(variant, back_end) if variant.witness else ""
    path = variant.file.path if isinstance(variant, CandidateVariant) else ""
    return Declaration(
        idea=variant.idea, path=path, builds_on=variant.builds_on, witness=variant.witness, fault_source=source
    )
