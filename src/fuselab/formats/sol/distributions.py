"""Decides from which distribution a random input is drawn.

SOL-ExecBench goes by an input's name and description, which its problems rely on. flashinfer-bench goes by type alone.
"""

import re
from typing import Literal

from fuselab.formats.sol import schema
from fuselab.spec.terms import Benchmark

# fmt: off
Distribution = Literal[
    "plain", "norm weight", "norm bias", "causal mask", "binary mask", "cosine", "sine", "positive",
    "A", "A_log", "A_cumsum", "g", "probabilities", "weight",
]
# fmt: on
WIDE_TYPES = ("float64", "float32", "float16", "bfloat16")  # only inputs of these types go by their names
BY_NAME: dict[Distribution, str] = {  # the first that fits counts
    "norm weight": r".*norm\d*_weight",
    "norm bias": r".*norm\d*_bias",
    "binary mask": r"(x|text|aspect_ratio|drop|attention)_mask",
    "cosine": r"cos|cos_cached|rope_cos",
    "sine": r"sin|sin_cached|rope_sin",
    "positive": r"(.*_)?((r?std|var)\d*|variance)|variance\d+",
    "A": "A",
    "A_log": "A_log",
    "A_cumsum": "A_cumsum",
    "g": "g",
    "probabilities": r"(attn|attention|routing)_weights",
}
WEIGHT = re.compile(r"(weight|.*_(weights?|projs?|weight_matrix))\d*")
SAYS_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")


def _by_name(name: str, shape: tuple[int, ...], said: str) -> Distribution:
    named = next((one for one, pattern in BY_NAME.items() if re.fullmatch(pattern, name)), None)
    if named in ("norm weight", "norm bias"):
        return named
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    if is_square and (name in ("attention_mask", "causal_mask") or ("attention mask" in said and "causal" in said)):
        return "causal mask"
    if name.endswith("_mask") and SAYS_BINARY.search(said):
        return "binary mask"
    if named:
        return named
    if "softmax" in said and "output" in said:
        return "probabilities"
    return "weight" if len(shape) > 1 and WEIGHT.fullmatch(name) else "plain"


def distribution_of(benchmark: Benchmark, name: str, operand: schema.Operand, shape: tuple[int, ...]) -> Distribution:
    """Chooses the distribution of the random input of that name."""
    if benchmark != "SOL-ExecBench" or operand.shape is None or operand.dtype not in WIDE_TYPES:
        return "plain"
    return _by_name(name, shape, (operand.description or "").lower())
