"""Words the cases that a statement is true of."""

from collections.abc import Sequence

from fuselab.analysis.regions import AllBut, Only, Part, Region, ShapeSet, Threshold
from fuselab.report.notation import joined
from fuselab.spec.shapes import Shape

MOST_LISTED = 8
MEASURES = {
    "batch": "batch",
    "in_features": "in",
    "out_features": "out",
    "outputs": "batch x out",
    "products": "batch x in x out",
}


def _any_of(shapes: Sequence[Shape]) -> str:
    shown = [str(shape) for shape in shapes[:MOST_LISTED]]
    if len(shapes) > MOST_LISTED:
        shown.append(f"one of {len(shapes) - MOST_LISTED} more")
    return joined(shown, "or")


def _shapes_clause(found: ShapeSet) -> str:
    match found:
        case Only(shapes):
            return f"the shape is {_any_of(shapes)}"
        case AllBut(shapes):
            return f"the shape is not {_any_of(shapes)}"
        case Threshold():
            side = "at least" if found.is_lower_bound else "at most"
            exceptions = f", but not at {_any_of(found.exceptions)}" if found.exceptions else ""
            return f"{MEASURES[found.measure]} is {side} {found.bound:,}{exceptions}"


def _part_clause(part: Part) -> str:
    clauses = []
    if part.workload:
        clauses.append(f"the workload is {part.workload}")
    if part.shapes:
        clauses.append(_shapes_clause(part.shapes))
    return " and ".join(clauses)


def where(region: Region) -> str:
    """Gives the clause that follows "only where"."""
    return "; or ".join(map(_part_clause, region))
