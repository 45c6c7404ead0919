"""Sentences on the gap between the library's GEMM and a manual one."""

from typing import NamedTuple

from fuselab.analysis.gaps import NAIVE, TENSOR_CORES, Breakdown, ManualGemms
from fuselab.report.notation import comparison, duration, listed, times
from fuselab.store.records import Machine

NEARLY_ALL = 0.995  # of a gap
MANUAL_GEMM_KINDS = {NAIVE: "naive", "manual_registers": "register-tiled", TENSOR_CORES: "tensor-core"}


class Opening(NamedTuple):
    """The question that a report opens with, and its answer."""

    question: str
    answer: list[str]  # the first sentence is the answer in short


def library_gemm(machine: Machine) -> str:
    """Names the GEMM that PyTorch calls on that machine."""
    return "cuBLAS" if machine.is_gpu else "the library GEMM"


def split(breakdown: Breakdown) -> str:
    """Says which part accounts for the most of the gap, and for how much."""
    lead = f"fused is {comparison(breakdown.gap)} {breakdown.manual.fused.variant}"
    if not breakdown.gap.is_clear:
        return f"{lead}, so there is no gap to explain."
    side = breakdown.gap.compared_with()  # so that each part is what it does for the winner
    gemm_ms = side * breakdown.gemm_ms
    fusion_ms = side * breakdown.fusion_ms
    gap_ms = gemm_ms + fusion_ms
    reason = "the GEMM" if breakdown.is_in_the_gemm else "how the epilogue is fused"
    part_ms = max(gemm_ms, fusion_ms)
    share = "the whole" if part_ms > NEARLY_ALL * gap_ms else f"{duration(part_ms)} of the"
    return f"{lead}, and {reason} accounts for {share} gap of {duration(gap_ms)}."


def opening(breakdown: Breakdown, manuals: ManualGemms, machine: Machine) -> Opening:
    """Asks why the winner wins, and answers that."""
    manual = f"a {MANUAL_GEMM_KINDS[breakdown.manual.fused.variant]} manual GEMM"
    gap = (
        f"With a fused epilogue, {library_gemm(machine)} is {comparison(breakdown.gap)} {manual} "
        "with the epilogue inside."
    )
    fusion = breakdown.library.fusion
    doubt = "" if fusion.is_clear else ", within the noise"
    worth = f"Fusing the library's epilogue is worth {times(fusion)}{doubt}."
    if manuals.faster and manuals.others:
        name, lead = max(manuals.faster.items(), key=lambda pair: pair[1].value)
        beaten = f"{listed(list(manuals.faster))} beat{'s' if len(manuals.faster) == 1 else ''} it"
        most = f"{name} by {times(lead)}" if len(manuals.faster) > 1 else f"by {times(lead)}"
        answer = ["That depends on the GEMM.", gap, f"But {beaten}, {most}.", worth]
        return Opening("Does a fused epilogue beat a manual GEMM?", answer)
    if not breakdown.gap.is_clear:
        return Opening("Does a fused epilogue beat a manual GEMM?", ["Not measurably.", gap])
    if breakdown.gap.is_clear_gain:
        question = "Why does a fused epilogue beat a manual GEMM?"
    else:
        question = "Why does a manual GEMM beat a fused epilogue?"
    reason = "the GEMM, not the fusion" if breakdown.is_in_the_gemm else "the fusion, not the GEMM"
    return Opening(question, [f"Because of {reason}.", gap, worth])
