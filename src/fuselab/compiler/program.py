"""Describes an epilogue as straight-line code. It holds no sizes, so one build serves every shape."""

import base64
import functools
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from fuselab.compiler import operators

Z = "z"  # the name of the GEMM's output, bias included
SIDES = ("a", "b")  # the names of its two parts in a gate
MOMENTS = ("mean", "m2")  # the names of a feature's statistics over the batch
SECOND_PASS = 2  # times that y is read or written to normalise it
MOST_UNROLLED = 12  # instructions for each value of z in an epilogue that is short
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


class Normalisation(NamedTuple):
    """The second half of an epilogue: the steps that follow each feature's statistics over the batch, as BatchNorm's.

    Its lines read the first half's result as Z, and that result's MOMENTS. Those for each row are short.
    """

    values: tuple[Value, ...]
    result: str  # the value that is stored in y, in place of the first half's
    updates: tuple[str, ...] = ()  # the new value of each buffer, which is a vector that it overwrites
    counts: bool = False  # it adds one to a counter of batches, which is a last buffer

    @property
    def buffers(self) -> int:
        """How many tensors it changes in place."""
        return len(self.updates) + self.counts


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
    normalisation: Normalisation | None = None  # with one, y is all that is stored, and no statistics are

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
        later = self.normalisation.values if self.normalisation else ()
        return [value for value in (*self.values, *later) if not value.expression]

    @property
    def buffers(self) -> int:
        """How many tensors it changes in place. A call is given them after the operands."""
        return self.normalisation.buffers if self.normalisation else 0

    @property
    def computes(self) -> bool:
        """True if it stores anything. Otherwise it only gathers statistics, or does nothing."""
        return self.result != self.source or bool(self.saved)

    @property
    def instructions(self) -> float:
        """Estimates how many of a GPU's instructions it takes for each value of z."""
        each = [value for value in self.values if value.extent in ("row", "matrix")]
        return sum(operators.instructions_in(value.expression) for value in each) / self.sides

    @property
    def is_short(self) -> bool:
        """True if the steps for each value are a few instructions, which touch no other array and gather nothing."""
        reads_more = any(value.extent in ("row", "matrix") for value in self.operands)
        return not (self.saved or self.statistics or reads_more) and self.instructions <= MOST_UNROLLED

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
        if self.chunk:
            chunks = -(-out // self.chunk)
            results += [((batch, chunks), "float") for _ in self.statistics]
        elif self.statistics and not self.normalisation:
            results += [((out,), "float") for _ in MOMENTS]
        return results

    def values_moved(self, batch: int, out: int) -> int:
        """Counts the numbers that it reads and writes beside its first pass over z and y, leaving out vectors."""
        read = sum(out for value in self.operands if value.extent == "matrix")
        written = sum(self._width_of(name, out) for name in self.saved)
        partials = len(self.statistics) * batch * out // self.chunk if self.chunk else 0
        again = SECOND_PASS * out if self.normalisation else 0
        return batch * (read + written + again) + partials

    def encoded(self) -> str:
        """Returns it as text with no quotes, since Inductor's C++ wrapper does not escape a string argument."""
        return base64.b64encode(json.dumps(self, separators=(",", ":")).encode()).decode()


def _values_from(lines: list[Any]) -> tuple[Value, ...]:
    return tuple(Value(*line)._replace(inputs=tuple(line[4])) for line in lines)


def _normalisation_from(fields: Sequence[Any]) -> Normalisation:
    lines, result, updates, *rest = fields
    return Normalisation(_values_from(lines), result, tuple(updates), *rest)


@functools.cache
def decoded(text: str) -> Program:
    """Reads a program back from the text of `Program.encoded`."""
    lines, result, saved, statistics, *rest = json.loads(base64.b64decode(text))
    program = Program(_values_from(lines), result, tuple(saved), tuple(statistics), *rest)
    return program._replace(normalisation=program.normalisation and _normalisation_from(program.normalisation))
