"""The sizes at which a workload is run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

Size = int | tuple[int, ...]
Assignments = tuple[tuple[str, Size], ...]  # values for top-level names of a workload's file


def _written(size: Size) -> str:
    return "x".join(map(str, size)) if isinstance(size, tuple) else str(size)


class Gemm(NamedTuple):
    """The M, K and N of a Linear layer."""

    batch: int
    in_features: int
    out_features: int

    def __str__(self) -> str:
        return _written(self)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.in_features * self.out_features


@dataclass(frozen=True)
class Shape:
    """The sizes of one case."""

    batch: int | None = None  # these three where the workload has such a size
    in_features: int | None = None
    out_features: int | None = None
    elements: int = 0  # about how many values a call works on
    chosen: Assignments | None = None  # if it was set by the file's own names, and not by the three sizes above

    @classmethod
    def of_gemm(cls, batch: int, in_features: int, out_features: int) -> "Shape":
        """Makes the shape of a workload that has one GEMM and no other size."""
        operands = (batch + out_features) * in_features
        return cls(batch, in_features, out_features, elements=operands + batch * out_features)

    @property
    def gemm(self) -> Gemm:
        """Its three sizes, which it must have."""
        assert self.batch and self.in_features and self.out_features
        return Gemm(self.batch, self.in_features, self.out_features)

    @property
    def flops(self) -> int:
        """The operations of its GEMM; 0 if it is not known to have one."""
        return self.gemm.flops if self.batch and self.in_features and self.out_features else 0

    def __str__(self) -> str:
        if self.chosen is None:
            return str(self.gemm)
        return ",".join(f"{name}={_written(size)}" for name, size in self.chosen) or "default sizes"

    @property
    def order(self) -> tuple[object, ...]:
        """A key that sorts shapes from small to large."""
        return (self.flops, self.gemm, "") if self.chosen is None else (self.elements, (), str(self))


def short_names(shapes: Sequence[Shape]) -> dict[Shape, str]:
    """Names each of several shapes without the assignments that all of them have."""
    common = set.intersection(*(set(shape.chosen or ()) for shape in shapes))

    def name(shape: Shape) -> str:
        own = tuple(assignment for assignment in shape.chosen or () if assignment not in common)
        return str(replace(shape, chosen=own) if own else shape)

    return {shape: name(shape) for shape in shapes}
