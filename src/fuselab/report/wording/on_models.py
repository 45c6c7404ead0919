"""Sentences on users' models: what became of each one's steps, and how they compare."""

from collections.abc import Sequence

from fuselab.analysis.models import GapsOverModels, Standing, gains_by_family
from fuselab.analysis.winners import Spread
from fuselab.report.notation import digits
from fuselab.spec.workloads import Outline
from fuselab.verdicts import Precision, wording
from fuselab.verdicts.findings import FusedSteps

BEST_OF_A_FAMILY = {
    "tuned": "The tuned kernel",
    "fused_epilogue": "The library GEMM with a fused epilogue",
    "manual_gemm": "The fastest manual GEMM",
}


def steps(outline: Outline, precision: Precision) -> str:
    """Says what export found in a model, and which of its steps run where."""
    if outline.untraceable:
        return outline.untraceable
    if not outline.gemms:
        return f"The model has no {precision} matrix product, so there is no epilogue to fuse."
    fused = FusedSteps(inside=outline.inside, gathered=outline.gathered, left=outline.left)
    products = "one matrix product" if len(outline.gemms) == 1 else f"{len(outline.gemms)} matrix products"
    return " ".join([f"Tracing found {products}.", *wording.of_note(fused)])


def constant_output(value: float) -> str:
    """Warns of a model whose output has only that value."""
    output = "all zeros" if value == 0 else f"{value:g} everywhere"
    return f"Its output on the timed input is {output}, which hides mistakes. Every product is still computed."


def across(standings: Sequence[Standing], models: int, sustained: Spread | None) -> list[str]:
    """Gives each family's mean gain, the first one's in full. `standings` are of some of that many models.

    The tuned kernel's gain under `sustained` load goes first, where it is known.
    """
    (family, in_turns), *others = gains_by_family(standings).items()
    first = sustained or in_turns
    best = "PyTorch's best under sustained load" if sustained else "PyTorch's best"
    precision, *more = {standing.case.precision for standing in standings}
    alike = "each in its model's type" if more else f"{precision} against {precision}"
    sentences = [
        f"{BEST_OF_A_FAMILY[family]} runs at {digits(first.geometric_mean)}x the speed of {best}, {alike}.",
        f"That is the geometric mean over {first.count} of {models} models, "
        f"which range from {digits(first.low)}x to {digits(first.high)}x.",
    ]
    if sustained:
        sentences.append(f"In short turns, as in all that follows, it is {digits(in_turns.geometric_mean)}x.")
    for family, spread in others:
        among = f" over {spread.count} models" if spread.count < len(standings) else ""
        sentences.append(f"{BEST_OF_A_FAMILY[family]} gives {digits(spread.geometric_mean)}x{among}.")
    return sentences


def gaps(found: GapsOverModels | None) -> str:
    """Says why the library's GEMM beats the naive one, or does not."""
    if not found:
        return ""
    return (
        f"In {found.in_the_gemm} of {found.models} models the gap lies mostly in the GEMM. By the geometric mean, "
        f"the library GEMM with a fused epilogue runs at {digits(found.mean_gap)}x the speed of the naive manual GEMM, "
        f"and fusing is worth {digits(found.mean_fusion)}x."
    )
