"""The grid of sizes at which a workload runs, and the limits on an experiment's size."""

import itertools
import math
from collections.abc import Mapping, Sequence, Sized
from typing import NamedTuple

from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.shapes import Assignments, Gemm, Size
from fuselab.spec.workloads import BuiltInWorkload, Definition, Reference, Workload

MAX_ROWS = 100_000
MAX_JOBS = 1000
MAX_SIZES = 1000  # of a user's file, which is run once for each to be planned


class Grid(NamedTuple):
    """Sets of values for a workload's top-level names: each base with each combination of the axes."""

    bases: Sequence[Assignments]
    axes: dict[str, list[Size]]

    @property
    def size(self) -> int:
        return len(self.bases) * math.prod(map(len, self.axes.values()))

    def points(self) -> list[Assignments]:
        """Lists every set of values, each sorted by name."""
        combinations = itertools.product(self.bases, itertools.product(*self.axes.values()))
        return [tuple(sorted((*base, *zip(self.axes, values, strict=True)))) for base, values in combinations]


def grid_of(config: Config, workload: Workload, shapes: Sequence[Gemm] = ()) -> Grid:
    """Starts from the experiment's `shapes`, or from the file's own sizes, and replaces each overridden size."""
    if isinstance(workload, Definition):
        return Grid([workload.assignments(listed.shape) for listed in workload.listed], {})
    names = workload.size_names
    by_role = {names[size]: getattr(config, size) for size in names if getattr(config, size)}
    by_name = {name: values for name, values in config.sizes.items() if name in workload.top_level_names}
    # Where `batch=` and `batch_size=` both set one size, the first counts for a reference, and otherwise the second.
    given = by_name | by_role if isinstance(workload, Reference) else by_role | by_name
    axes = {name: list(dict.fromkeys(given[name])) for name in sorted(given)}
    if workload.own_sizes:
        return Grid([()], axes)
    kept = {size: name for size, name in names.items() if name not in axes}
    bases = (tuple((name, getattr(shape, size)) for size, name in kept.items()) for shape in shapes)
    return Grid(list(dict.fromkeys(bases)), axes)


def require_few_rows(rows: int) -> None:
    """Refuses an experiment with too many rows."""
    if rows > MAX_ROWS:
        raise UsageError(f"this sweep would have {rows:,} rows, and the limit is {MAX_ROWS:,}")


def count_rows(grids: Mapping[Workload, Grid], members: Mapping[str, Sized]) -> int:
    """Counts the rows, given each workload's variants by its name. It refuses a plan that is too large."""
    for workload, grid in grids.items():
        if grid.size > MAX_SIZES and not isinstance(workload, BuiltInWorkload):
            raise UsageError(f"{workload.name} would have {grid.size:,} sets of sizes, and the limit is {MAX_SIZES:,}")
    rows = sum(grid.size * len(members[workload.name]) for workload, grid in grids.items())
    require_few_rows(rows)
    return rows
