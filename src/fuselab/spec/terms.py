"""The words that commands and variants are classed by, in declarations and in records."""

from typing import Literal

from fuselab.verdicts import HALF_TYPES, Precision

BASELINE = "eager"  # speed-ups are over this variant
Command = Literal["sweep", "check", "bench"]  # those that measure
Family = Literal["baseline", "separate_kernels", "fused_epilogue", "manual_gemm", "tuned", "faulty", "candidate"]
Benchmark = Literal["KernelBench", "SOL-ExecBench", "flashinfer-bench"]  # whose files a bench reads


def bytes_a_value(precision: Precision) -> int:
    """The size of one value in a tensor of that class."""
    return 2 if precision in HALF_TYPES else 4
