"""Describes an epilogue as straight-line code. It holds no sizes, so one build serves every shape."""

import base64
import functools
import json
from typing import Literal, NamedTuple

Z = "z"  # the name of the GEMM's output, bias included
SIDES = ("a", "b")  # the names of its two parts in a gate
Type = Literal["float", "bool", "Bf16", "Fp16"]  # as a value is stored. Every number is computed as a float
HALF_TYPES: tuple[Type, ...] = ("Bf16", "Fp16")
Gate = Literal["kNone", "kHalves", "kInterleaved"]  # as in kernels/problem.h
Extent = Literal["scalar", "feature", "row", "matrix"]  # what a value varies with; a matrix varies with both
# As in kernels/traced/epilogue.h, and in its order.
Statistic = Literal["kSum", "kM2", "kMax", "kMin", "kExponentials", "kBatchMoments"]


class Value(NamedTuple):
    """A line of the code. One without an expression is an operand: it is read from a tensor."""

    name: str
    type: Type
    extent: Extent
    expression: str = ""  # C++
    inputs: tuple[str, ...] = ()
    step: str = ""  # the model's own call that it is part of, with a number that tells two such calls apart


class Program(NamedTuple):
    """One epilogue: its lines, the values that it stores, and the statistics that it gathers."""

    values: tuple[Value, ...] = ()
    result: str = Z  # the value that is stored in y
    saved: tuple[str, ...] = ()  # further values that are stored, each in a matrix of its own
    statistics: tuple[Statistic, ...] = ()  # of the result
    chunk: int = 0  # features in each of a row's partial statistics
    source: str = Z  # the name of what it is applied to
    element: Type = "float"  # the type of the source and of y
    gate: Gate = "kNone"  # a gate reads the source as its two SIDES, and its other values are half as wide

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names by which its lines read the source."""
        return (self.source,) if self.gate == "kNone" else SIDES

    @property
    def sides(self) -> int:
        """How many of the source's columns make one feature of y."""
        return len(self.arguments)

    @property
    def operands(self) -> list[Value]:
        """The values that are read from tensors."""
        return [value for value in self.values if not value.expression]

    @property
    def computes(self) -> bool:
        """True if it stores anything. Otherwise it only gathers statistics, or does nothing."""
        return self.result != self.source or bool(self.saved)

    def type_of(self, name: str) -> Type:
        """Returns the type of the value of that name."""
        return next((value.type for value in self.values if value.name == name), self.element)

    def needed_for(self, names: set[str]) -> tuple[Value, ...]:
        """Returns the values of those names and all that they are computed from, in their order."""
        for value in reversed(self.values):
            if value.name in names:
                names = names.union(value.inputs)
        return tuple(value for value in self.values if value.name in names)

    def arguments_read(self) -> set[str]:
        """Returns those of its `arguments` that it uses."""
        return {self.result, *(name for value in self.values for name in value.inputs)}.intersection(self.arguments)

    def _width_of(self, name: str, out: int) -> int:
        return self.sides * out if name == self.source else out

    def further_results(self, batch: int, out: int) -> list[tuple[tuple[int, ...], Type]]:
        """Returns the shape and type of each tensor that it writes beside y, which is [batch, out]."""
        results: list[tuple[tuple[int, ...], Type]] = [
            ((batch, self._width_of(name, out)), self.type_of(name)) for name in self.saved
        ]
        if self.statistics == ("kBatchMoments",):
            results += [((out,), "float"), ((out,), "float")]  # each feature's mean and M2
        elif self.statistics:
            chunks = -(-out // self.chunk)
            results += [((batch, chunks), "float") for _ in self.statistics]
        return results

    def values_moved(self, batch: int, out: int) -> int:
        """Counts the numbers that it reads and writes beside z and y, leaving out vectors."""
        read = sum(out for value in self.operands if value.extent == "matrix")
        written = sum(self._width_of(name, out) for name in self.saved)
        partials = len(self.statistics) * batch * out // self.chunk if self.chunk else 0
        return batch * (read + written) + partials

    def encoded(self) -> str:
        """Returns it as text with no quotes, since Inductor's C++ wrapper does not escape a string argument."""
        return base64.b64encode(json.dumps(self, separators=(",", ":")).encode()).decode()


@functools.cache
def decoded(text: str) -> Program:
    """Reads a program back from the text of `Program.encoded`."""
    lines, result, saved, statistics, *rest = json.loads(base64.b64decode(text))
    values = tuple(Value(*line)._replace(inputs=tuple(line[4])) for line in lines)
    return Program(values, result, tuple(saved), tuple(statistics), *rest)
