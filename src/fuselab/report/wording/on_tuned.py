"""Sentences on the tuned kernel."""

from fuselab.analysis.timings import products
from fuselab.analysis.tuned import AgainstLibrary, AgainstPyTorch
from fuselab.report.notation import comparison, digits, times


def against_library(found: AgainstLibrary | None) -> list[str]:
    """Says how it stands against the library, and then gives the evidence."""
    if not found:
        return []
    row, rival = found.row, found.rival
    fastest = f"the fastest {rival.precision} variant with the library GEMM"
    sentences = [f"{row.variant} is {comparison(found.effect)} {rival.variant}, {fastest}."]
    if beyond := found.beyond_fp32:
        sentences.append(
            f"It delivers {digits(beyond.tflops)} TFLOP/s of fp32 results, "
            f"past the {digits(beyond.fp32_tflops)} that the fp32 units can do, "
            f"because it multiplies on the tensor cores instead: {products(row)} {row.work.unit} "
            f"products for each one, at {beyond.share_of_ceiling:.0%} of their measured ceiling."
        )
    elif shares := found.shares_of_ceiling:
        sentences.append(
            f"It runs at {shares.tuned:.0%} of the measured {row.work.unit} ceiling, "
            f"and {rival.variant} at {shares.rival:.0%} of the {rival.precision} one."
        )
    if busy := found.tensor_pipe_percent:
        sentences.append(
            f"The tensor pipe is active {busy.tuned:.0f}% of its GEMM's time, and {busy.rival:.0f}% of the library's."
        )
    return sentences


def against_pytorch(found: AgainstPyTorch) -> str:
    """Says how it stands against PyTorch's best, under sustained load first if that is known."""
    alike = f"{found.precision} against {found.precision}"
    if not found.sustained:
        return f"The tuned kernel is {comparison(found.in_turns)} PyTorch's best, {alike}."
    return (
        f"The tuned kernel has {digits(found.sustained)}x the speed of PyTorch's best under sustained load "
        f"({times(found.in_turns)} in short turns), {alike}."
    )
