"""Holds what `explain` found, and words it as a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# Whose kernel does some work: ours, PyTorch's until `enable` is called, or PyTorch's in any case.
Standing = Literal["ours", "within reach", "out of reach"]
HEADINGS = ("operator", "shape", "calls", "time", "kernel", "why")


@dataclass(frozen=True)
class Entry:
    """The calls of one product or attention at one shape."""

    operator: str
    shape: str
    calls: int
    share: float  # of the time
    standing: Standing
    why: str

    @property
    def kernel(self) -> str:
        """Whose kernel ran."""
        return "fuselab" if self.standing == "ours" else "PyTorch"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    justify = [str.rjust if heading in ("calls", "time") else str.ljust for heading in HEADINGS]
    return ["  ".join(map(lambda how, cell, width: how(cell, width), justify, row, widths)).rstrip() for row in rows]


@dataclass(frozen=True, repr=False)
class Explanation:
    """Each product and attention of one step of a model, from the most costly down. Print it."""

    entries: tuple[Entry, ...]
    seconds: float  # of the step: on a GPU, the sum of its kernels' times
    on_gpu: bool
    has_backward: bool

    def share(self, standing: Standing) -> float:
        """The share of the time that has that standing. All that is no product or attention is out of reach."""
        if standing == "out of reach":
            return max(0.0, 1 - self.share("ours") - self.share("within reach"))
        return sum(entry.share for entry in self.entries if entry.standing == standing)

    @property
    def most_to_gain(self) -> float:
        """The speed-up of the step if all that is or can be ours took no time."""
        beyond = self.share("out of reach")
        return 1 / beyond if beyond else math.inf

    def __repr__(self) -> str:
        step = "A forward and a backward pass take" if self.has_backward else "One call takes"
        lines = [f"{step} {1e3 * self.seconds:,.2f} ms on the {'GPU' if self.on_gpu else 'CPU'}."]
        if not self.entries:
            return f"{lines[0]} It has no matrix product and no attention, so there is nothing to gain."
        rows = [(e.operator, e.shape, str(e.calls), f"{e.share:.1%}", e.kernel, e.why) for e in self.entries]
        lines += ["", *_table([HEADINGS, *rows]), "", f"Our kernels have {self.share('ours'):.0%} of the time."]
        if self.share("within reach"):
            lines.append(f"fuselab.nn.enable() would give them another {self.share('within reach'):.0%}.")
        beyond = self.share("out of reach")
        if beyond >= 0.01:
            bound = f"at most {self.most_to_gain:.2f}x can be gained from here"
            lines.append(f"{beyond:.0%} is out of their reach, so {bound}.")
        return "\n".join(lines)
