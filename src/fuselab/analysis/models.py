"""A sweep of users' models: what became of each model's steps, and how the models compare."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fuselab.analysis.explain import breakdowns
from fuselab.analysis.timings import CaseTimings, Effect, digits, gain
from fuselab.spec.terms import Family
from fuselab.spec.workloads import Outline
from fuselab.store.records import Row
from fuselab.verdicts import wording
from fuselab.verdicts.findings import FusedSteps

COMPARED: dict[Family, str] = {
    "tuned": "The tuned kernel",
    "fused_epilogue": "The library GEMM with a fused epilogue",
    "manual_gemm": "The fastest manual GEMM",
}


def on_steps(outline: Outline) -> str:
    if outline.untraceable or not outline.gemms:
        return outline.untraceable or "The model has no fp32 matrix product, so only the baselines ran."
    steps = FusedSteps(inside=outline.inside, gathered=outline.gathered, left=outline.left)
    products = "one matrix product" if len(outline.gemms) == 1 else f"{len(outline.gemms)} matrix products"
    return " ".join([f"Tracing found {products}.", *wording.of_note(steps)])


def on_constant(outline: Outline) -> str:
    if outline.constant is None:
        return ""
    value = "all zeros" if outline.constant == 0 else f"{outline.constant:g} everywhere"
    return f"Its output on the timed input is {value}, which hides mistakes. Every product is still computed."


class Standing(NamedTuple):
    """A model at its largest timed shape: the gain of each family's fastest variant over the best fp32 baseline."""

    case: CaseTimings
    baseline: Row
    gains: dict[Family, Effect]


def standings(cases: Sequence[CaseTimings]) -> list[Standing]:
    """From the tuned kernel's largest gain down."""
    largest = {case.workload: case for case in sorted(cases, key=lambda case: case.shape.order)}
    found = []
    for case in largest.values():
        baseline = case.best(lambda row: row.family == "baseline")
        best = {family: case.best(lambda row, family=family: row.family == family) for family in COMPARED}  # type: ignore[misc]
        if baseline and any(best.values()):
            found.append(Standing(case, baseline, {family: gain(row, baseline) for family, row in best.items() if row}))
    return sorted(found, key=lambda one: -one.gains.get("tuned", max(one.gains.values())).value)


def across(found: Sequence[Standing], models: int) -> list[str]:
    sentences: list[str] = []
    for family, subject in COMPARED.items():
        if ratios := [one.gains[family].value for one in found if family in one.gains]:
            mean, ends = (
                digits(statistics.geometric_mean(ratios)),
                f"from {digits(min(ratios))}x to {digits(max(ratios))}x",
            )
            if sentences:
                among = f" over {len(ratios)} models" if len(ratios) < len(found) else ""
                sentences.append(f"{subject} gives {mean}x{among}.")
            else:
                sentences.append(f"{subject} runs at {mean}x the speed of PyTorch's best, fp32 against fp32.")
                sentences.append(
                    f"That is the geometric mean over {len(ratios)} of {models} models, which range {ends}."
                )
    return sentences or ["No model was timed with both a baseline and a kernel of fuselab's."]


def on_gaps(cases: Sequence[CaseTimings]) -> str:
    """Why the library's GEMM beats the naive one, or does not, over a case of each model."""
    gaps = [one for case in cases for one in breakdowns(case) if one.manual == "manual_naive"]
    if not gaps:
        return ""
    whole = digits(statistics.geometric_mean(one.gap.value for one in gaps))
    fusion = digits(statistics.geometric_mean(one.library_fusion.value for one in gaps))
    in_gemm = sum(one.gap.compared_with() != 0 and one.is_in_the_gemm for one in gaps)
    return (
        f"In {in_gemm} of {len(gaps)} models the gap lies mostly in the GEMM. By the geometric mean, the library GEMM "
        f"with a fused epilogue runs at {whole}x the speed of the naive manual GEMM, and fusing is worth {fusion}x."
    )
