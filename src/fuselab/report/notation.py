"""How numbers, ratios and lists are written, in the report and in the terminal."""

import re
from collections.abc import Sequence

from fuselab.store.speedups import Effect

ROUNDS_TO_100 = 99.95
MOST_DECIMALS = 4
LONGEST_KERNEL_NAME = 70


def digits(value: float) -> str:
    """Writes three significant digits, with no exponent at any size that a time or a ratio has."""
    return f"{value:,.0f}" if abs(value) >= ROUNDS_TO_100 else f"{value:#.3g}"


def scientific(value: float) -> str:
    """Writes a number as in 7.2e-7."""
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e") if value else "0"


def duration(ms: float) -> str:
    """Writes a time in µs or in ms."""
    return f"{digits(ms * 1e3)} µs" if abs(ms) < 1 else f"{digits(ms)} ms"


def size(count: float) -> str:
    """Writes a number of bytes in kB, MB or GB."""
    for unit, per in (("GB", 1e9), ("MB", 1e6)):
        if abs(count) >= per:
            return f"{digits(count / per)} {unit}"
    return f"{digits(count / 1e3)} kB"


def counted(number: int, noun: str) -> str:
    """Writes "1 problem" or "2 problems"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def is_or_are(number: int) -> str:
    return "is" if number == 1 else "are"


def joined(items: Sequence[str], conjunction: str) -> str:
    """Writes "a, b and c", with that conjunction."""
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def listed(names: Sequence[str], most: int = 4) -> str:
    """Writes "a, b and c", or "a, b and 3 more" where there are over `most`."""
    shown = list(names[:most])
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    return joined(shown, "and")


def kernel_name(name: str) -> str:
    """Shortens a kernel's name by its namespaces and its parameters."""
    name = re.sub(r"\(anonymous namespace\)::|<unnamed>::|^void ", "", name)
    name = re.sub(r"\w+::", "", name.partition("(")[0])
    if len(name) <= LONGEST_KERNEL_NAME:
        return name
    return name[: LONGEST_KERNEL_NAME - len("...")] + "..."


def _decimals(effect: Effect) -> int:
    """Counts the decimals that it takes to tell the interval's ends from each other, and from 1."""
    decimals = len(digits(effect.value).partition(".")[2])
    if effect.low == effect.high:
        return decimals
    marks = (effect.low, effect.high, 1)
    while decimals < MOST_DECIMALS and len({round(mark, decimals) for mark in marks}) < len(marks):
        decimals += 1
    return decimals


def exact_times(effect: Effect) -> str:
    """Writes a ratio as in 2.000x, with as many decimals as its `interval` has."""
    return f"{effect.value:,.{_decimals(effect)}f}x"


def interval(effect: Effect) -> str:
    """Writes a ratio's interval as in (1.996 to 2.004)."""
    decimals = _decimals(effect)
    return f"({effect.low:,.{decimals}f} to {effect.high:,.{decimals}f})"


def with_interval(effect: Effect) -> str:
    """Writes a ratio as in 2.000x (1.996 to 2.004)."""
    return f"{exact_times(effect)} {interval(effect)}"


def times(effect: Effect) -> str:
    """Writes a ratio as in 2.00x. One that is clearly not 1 never reads 1.00x."""
    if effect.is_clear and digits(effect.value) == digits(1.0):
        return exact_times(effect)
    return f"{digits(effect.value)}x"


def comparison(gain: Effect) -> str:
    """Writes what goes between "A is" and "B", as in "2.00x faster than"."""
    if not gain.is_clear:
        return "not measurably different from"
    return f"{times(gain)} faster than" if gain.is_clear_gain else f"{times(gain.inverse)} slower than"


def comparison_with_interval(gain: Effect) -> str:
    """Writes a `comparison` that has the interval too."""
    if not gain.is_clear:
        return f"at {with_interval(gain)}, not measurably different from"
    return f"{with_interval(gain)} faster than" if gain.is_clear_gain else f"{with_interval(gain.inverse)} slower than"
