"""The words that variants are classed by, in declarations and in records."""

from typing import Literal

BASELINE = "eager"  # speed-ups are over this variant
Family = Literal["baseline", "separate_kernels", "fused_epilogue", "manual_gemm", "tuned", "faulty", "candidate"]
Precision = Literal["fp32", "tf32", "fp16", "bf16"]  # from the most accurate down
HALF_TYPES: tuple[Precision, ...] = ("fp16", "bf16")  # the classes whose tensors are not float32
