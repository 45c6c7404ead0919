"""Sentences on what won, where that changes, and what accuracy costs."""

from collections.abc import Sequence

from fuselab.analysis.timings import error, gain
from fuselab.analysis.winners import OverallWinner, Winner, WinsOverLibrary
from fuselab.report.notation import comparison_with_interval, digits, duration, is_or_are, listed, scientific
from fuselab.report.wording import on_regions
from fuselab.store.records import Row
from fuselab.verdicts import Precision

ONE_OF_A_FAMILY = {"manual_gemm": "A manual GEMM", "tuned": "A tuned kernel"}


def _who_won(winner: Winner) -> str:
    name = winner.row.variant
    took = duration(winner.row.latency.median)
    precision = winner.row.precision
    if winner.is_alone:
        return f"The only {precision} variant timed is {name}, at {took}."
    if winner.rivals:
        rivals = listed(winner.rivals)
        return f"There is no clear winner in {precision}: {name}, at {took}, is within the noise of {rivals}."
    return f"{name} wins in {precision}, at {took}."


def _against_baseline(row: Row, baseline: Row | None) -> str:
    if not baseline:
        return f"The sweep has no {row.precision} baseline to compare it with."
    return (
        f"It is {comparison_with_interval(gain(row, baseline))} {baseline.variant}, the best {row.precision} baseline, "
        f"with an error of {scientific(error(row))} against {scientific(error(baseline))}."
    )


def _under_load(speedup: float) -> str:
    if speedup < 1:
        return f"But under sustained load it loses, with {digits(speedup)}x the speed of the best baseline."
    return f"Under sustained load it has {digits(speedup)}x the speed of the best baseline."


def headline(winner: Winner | None, precision: Precision) -> list[str]:
    """Says who won a case, by how much, and what is faster still in a lower precision."""
    if not winner:
        return [f"No {precision} variant was timed."]
    sentences = [_who_won(winner)]
    if winner.row.family != "baseline":
        sentences.append(_against_baseline(winner.row, winner.baseline))
        if winner.sustained:
            sentences.append(_under_load(winner.sustained))
    if faster := winner.faster_in_lower_precision:
        sentences.append(f"{listed(faster)} {is_or_are(len(faster))} faster, but in a lower precision.")
    return sentences


def overall(winner: OverallWinner | None) -> str:
    """Names the variant that is fastest most often."""
    if not winner:
        return ""
    precision = winner.precision
    lead = f"{winner.variant} is clearly the fastest {precision} variant at {winner.wins} of {winner.shapes} shapes"
    if winner.close:
        lead += f", and leads within the noise at {winner.close}"
    spread = winner.over_baselines
    if not spread:
        return f"{lead}."
    return (
        f"{lead}; its speed-up over the best {precision} baseline "
        f"runs from {digits(spread.low)}x to {digits(spread.high)}x, "
        f"with a geometric mean of {digits(spread.geometric_mean)}x."
    )


def wins_over_library(found: WinsOverLibrary | None) -> str:
    """Says how often a family beats the library's GEMM, and where."""
    if not found:
        return ""
    where = f", where {on_regions.where(found.region)}" if found.region else ""
    doubt = f" At {found.unclear} the difference is within the noise." if found.unclear else ""
    return (
        f"{ONE_OF_A_FAMILY[found.family]} beats every {found.precision} variant with the library GEMM "
        f"at {found.wins} of {found.shapes} shapes{where}.{doubt}"
    )


def pareto_front(front: Sequence[Row]) -> str:
    """Lists the best choices between speed and accuracy."""
    choices = [f"{row.variant} ({scientific(error(row))} in {duration(row.latency.median)})" for row in front]
    if len(choices) == 1:
        return f"{choices[0]} is the fastest, and no variant is clearly more accurate."
    return f"From fast to accurate, the best choices are {listed(choices, most=len(choices))}."
