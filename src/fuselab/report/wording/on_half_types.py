"""Sentences on a sweep in a half type."""

from fuselab.analysis.half_types import HalfType
from fuselab.report.notation import digits, is_or_are, listed


def scope(found: HalfType) -> str:
    """Says what is in that type, and which variants it rules out."""
    precision, written = found.precision, found.written_in_it
    if written:
        what = f"{listed(written)} {is_or_are(len(written))} written in {precision}."
    else:
        what = f"Every model and floating input is cast to {precision}."
    return (
        f"{what} In {precision}, the tuned kernel and fuselab's back end need a Hopper GPU, "
        "and the ladder of fp32 GEMMs does not run."
    )


def slowness(found: HalfType) -> str:
    """Warns of a device on which the products hide all else."""
    assert found.slowness is not None
    own, in_fp32 = found.slowness
    return (
        f"This device is slow in {found.precision}: the library's GEMM reaches {digits(own / 1e9)} GFLOP/s, "
        f"where fp32 reaches {digits(in_fp32 / 1e9)}. "
        f"So the products hide what fusion is worth on a device with {found.precision} units."
    )
