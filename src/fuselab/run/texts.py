"""Reads a bench's attempts when their turn comes. They are planned without their texts, which may be thousands."""

from dataclasses import replace
from pathlib import Path

from fuselab.formats.kernelbench.files import read_file
from fuselab.formats.sol import solutions
from fuselab.plan.cases import CasePlan
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts.endings import ChangedFile


def with_texts(planned: CasePlan) -> CasePlan:
    """Gives each candidate its text. One whose file is no longer as it was planned is ended."""
    variants: list[Variant] = []
    ended = list(planned.ended)
    for variant in planned.variants:
        if not isinstance(variant, CandidateVariant) or variant.file.source.text:
            variants.append(variant)
            continue
        path = Path(variant.file.source.path)
        is_solution = isinstance(variant, solutions.SolutionVariant)
        file = solutions.read(path).file if is_solution else read_file(path, "ModelNew")
        if file.without_text() == variant.file:
            variants.append(replace(variant, file=file))
        else:
            ended.append((variant, ChangedFile()))
    return replace(planned, variants=tuple(variants), ended=tuple(ended))
