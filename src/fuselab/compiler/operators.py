"""Writes each elementwise ATen operator as a C++ expression. Activations such as GELU arrive decomposed into these."""

import ctypes
import math
import re
from collections.abc import Callable
from typing import Any

_C_LIBRARY = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc exp exp2 expm1 floor fma fmod hypot lgamma "
    "log log10 log1p log2 nextafter sin sinh sqrt tan tanh trunc"
)
_OWN = "floor_divide maximum minimum remainder rsqrt sigmoid sign"  # kernels/traced/math.h
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_POWERS = {
    "1.f": "{0}", "2.f": "math::multiply({0}, {0})", "3.f": "math::multiply({0} * {0}, {0})", "0.5f": "sqrtf({0})",
    "(-0.5f)": "1.f / sqrtf({0})", "(-1.f)": "1.f / {0}", "(-2.f)": "1.f / ({0} * {0})",
}  # fmt: skip


def _as_float32(number: float) -> float:
    return ctypes.c_float(number).value


def _shortened(size: float) -> float:
    """Rounds a finite float32 that is not negative to the fewest decimal digits that still name it."""
    for digits in range(1, 9):
        rounded = float(f"{size:.{digits}g}")
        # The decimal itself lies between these two, and a compiler rounds it to float32 in one step.
        neighbours = math.nextafter(rounded, 0), math.nextafter(rounded, math.inf)
        if all(_as_float32(neighbour) == size for neighbour in neighbours):
            return rounded
    return float(f"{size:.9g}")  # nine digits name any float32


def literal(number: bool | int | float) -> str:
    """Writes a number as C++, in few digits that give the same float32."""
    if isinstance(number, bool):
        return str(number).lower()
    size = abs(_as_float32(number))
    if math.isnan(size):
        text = "NAN"
    elif math.isinf(size):
        text = "INFINITY"
    else:
        text = repr(_shortened(size))
        text = (text.removesuffix("0") if text.endswith(".0") else text) + "f"
    return f"(-{text})" if math.copysign(1, number) < 0 else text


def _call(function: str) -> Callable[..., str]:
    return lambda *arguments: f"{function}({', '.join(arguments)})"


def _times(factor: str, term: str) -> str:
    return term if factor == "1.f" else f"{factor} * {term}"


def _clamp(a: str, min: str | None = None, max: str | None = None) -> str:
    lower = a if min is None else f"math::maximum({a}, {min})"
    return lower if max is None else f"math::minimum({lower}, {max})"


def _divide(a: str, b: str, rounding_mode: str | None = None) -> str:
    forms = {None: "math::divide({}, {})", "trunc": "truncf({} / {})", "floor": "math::floor_divide({}, {})"}
    return forms[rounding_mode].format(a, b)


# Each takes its operator's arguments, with names or literals for tensors and numbers. Every value is a float or a bool.
EXPRESSIONS: dict[str, Callable[..., str]] = {
    **{name: _call(f"{name}f") for name in _C_LIBRARY.split()},
    **{name: _call(f"math::{name}") for name in _OWN.split()},
    **{name: f"{{}} {sign} {{}}".format for name, sign in _COMPARISONS.items()},
    **{f"logical_{name}": f"bool({{}}) {sign} bool({{}})".format for name, sign in _LOGIC.items()},
    **{f"bitwise_{name}": f"{{}} {sign} {{}}".format for name, sign in _LOGIC.items()},
    **dict.fromkeys(("logical_not", "bitwise_not"), "!{}".format),
    "abs": _call("fabsf"),
    "add": lambda a, b, alpha="1.f": f"{a} + {_times(alpha, b)}",
    "sub": lambda a, b, alpha="1.f": f"{a} - {_times(alpha, b)}",
    "rsub": lambda a, b, alpha="1.f": f"{b} - {_times(alpha, a)}",
    "addcmul": lambda a, b, c, value="1.f": f"{a} + {_times(value, b)} * {c}",
    "addcdiv": lambda a, b, c, value="1.f": f"{a} + {_times(value, f'({b} / {c})')}",
    "mul": _call("math::multiply"),
    "div": _divide,
    "neg": "-{}".format,
    "reciprocal": "math::divide(1.f, {})".format,
    "square": "math::multiply({0}, {0})".format,
    "pow": lambda a, b: _POWERS.get(b, "powf({0}, {1})").format(a, b),
    "round": lambda a: f"rintf({a})",
    "relu": "math::maximum({}, 0.f)".format,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda a, most: _clamp(a, max=most),
    "where": "{} ? {} : {}".format,
    "isnan": "{0} != {0}".format,
    "isinf": "fabsf({}) == INFINITY".format,
    "signbit": "copysignf(1.f, {}) < 0".format,
}
_INSTRUCTIONS = {
    "bool": 1, "fabsf": 1, "multiply": 1, "maximum": 2, "minimum": 2, "divide": 4, "sigmoid": 5, "silu": 6, "expf": 8,
    "tanhf": 25, "erff": 30,
}  # fmt: skip
# Of these operators only the first argument counts: the type of the variable that takes it does the rest.
COPIES = ("clone", "convert_element_type", "_to_copy", "lift_fresh_copy")
_TESTS = (*_COMPARISONS, *(f"logical_{name}" for name in (*_LOGIC, "not")), "isinf", "isnan", "signbit")
# The last bit of an argument can change these operators' result by any amount.
JUMPS = (*_TESTS, "ceil", "copysign", "floor", "floor_divide", "fmod", "remainder", "round", "sign", "trunc")
# These operators do not round, so every kernel gives the same bits.
EXACT = (
    *_TESTS, *(f"bitwise_{name}" for name in (*_LOGIC, "not")), "abs", "ceil", "clamp", "clamp_max", "clamp_min",
    "copysign", "floor", "maximum", "minimum", "neg", "relu", "round", "sign", "trunc", "where",
)  # fmt: skip


def instructions_in(text: str) -> float:
    """Estimates how many of a GPU's instructions an expression takes. Any other function counts as endless."""
    return max(1, sum(_INSTRUCTIONS.get(function, math.inf) for function in re.findall(r"(\w+)\(", text)))


def expression(operator: str, arguments: list[Any], keywords: dict[str, Any]) -> str | None:
    """Writes one call as C++. Returns None for an overload that the table lacks, such as round with decimals."""
    try:
        return EXPRESSIONS[operator](*arguments, **keywords)
    except TypeError:
        return None
