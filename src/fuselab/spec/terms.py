"""The words that commands and variants are classed by, in declarations and in records."""

from typing import Literal

BASELINE = "eager"  # speed-ups are over this variant
Command = Literal["sweep", "check", "bench"]  # those that measure
Family = Literal["baseline", "separate_kernels", "fused_epilogue", "manual_gemm", "tuned", "faulty", "candidate"]
Benchmark = Literal["KernelBench", "SOL-ExecBench", "flashinfer-bench"]  # whose files a bench reads
