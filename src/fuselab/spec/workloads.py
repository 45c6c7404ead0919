"""A workload is a file in KernelBench's format: a model, its inputs and its named sizes. A case is one at a shape."""

import functools
from dataclasses import dataclass
from importlib.resources import files

from fuselab.spec.shapes import Assignments, Gemm, Shape
from fuselab.spec.sources import Source, top_level_names
from fuselab.spec.terms import Precision

SIZE_NAMES = {  # what KernelBench's files call a GEMM's three sizes, the likelier first
    "batch": ("batch_size", "batch"),
    "in_features": ("in_features", "input_size", "input_dim", "in_dim"),
    "out_features": ("out_features", "output_size", "output_dim", "out_dim", "hidden_size"),
}


@dataclass(frozen=True)
class Workload:
    name: str
    formula: str
    source: Source
    batch_statistics: bool = False  # it is known to sum over the whole batch in training mode, as BatchNorm does
    training: bool = True  # the mode that it is timed in
    precision: Precision = "fp32"  # as the user asked for it. A half type casts the model and its inputs
    built_in: bool = False  # it has hand-written epilogues; any other model's are traced
    swept: bool = False  # it is a MODEL.py of `fuselab sweep`
    found_sizes: tuple[tuple[str, str], ...] = ()  # for `size_names`, where the file's spelling does not tell

    @functools.cached_property
    def size_names(self) -> dict[str, str]:
        """The file's own names for those of batch, in_features and out_features that it has."""
        names = top_level_names(self.source)
        found = {size: [name for name in options if name in names] for size, options in SIZE_NAMES.items()}
        return dict(self.found_sizes) | {size: own[0] for size, own in found.items() if own}

    def assignments(self, shape: Shape) -> Assignments:
        if shape.chosen is None:
            return tuple((name, getattr(shape, size)) for size, name in self.size_names.items())
        return shape.chosen


def _built_in(name: str, formula: str, batch_statistics: bool = False) -> Workload:
    file = files("fuselab.spec.builtin") / f"{name}.py"
    return Workload(name, formula, Source(str(file), file.read_text()), batch_statistics, built_in=True)


_ALL = (
    _built_in("sigmoid_residual", "z = Linear(x); sigmoid(z) * 2 + z"),
    _built_in("scale_batchnorm", "BatchNorm1d(Linear(x) * scale)", batch_statistics=True),
)
WORKLOADS = {workload.name: workload for workload in _ALL}


@dataclass(frozen=True)
class Outline:
    """What tracing found in a model at one shape. Steps go by the names of the torch calls that the model makes."""

    gemms: tuple[Gemm, ...] = ()
    inside: tuple[str, ...] = ()  # the steps in the GEMMs' epilogues
    gathered: tuple[str, ...] = ()  # the reductions whose partial results the epilogues compute
    left: tuple[str, ...] = ()  # the steps that Inductor compiles
    moved: tuple[tuple[str, int], ...] = ()  # values read or written beside the GEMMs' operands, by Variant.epilogue
    source: str = ""  # of the generated epilogues
    untraceable: str = ""  # why torch.export refused it, if it did
    constant: float | None = None  # the one value of its output on the timed input, if it has only one

    @property
    def notes(self) -> list[str]:
        leads = (
            "The generated epilogue has",
            "The epilogue gathers partial results for",
            "Inductor compiles what is left of",
        )
        parts = zip(leads, (self.inside, self.gathered, self.left), strict=True)
        return [f"{lead} {', '.join(steps)}." for lead, steps in parts if steps]


@dataclass(frozen=True)
class Case:
    """A workload at a shape. Any process can make the same tensors from it."""

    workload: Workload
    shape: Shape
    device: str
    seed: int
    has_candidates: bool = False  # users' kernels take part, and those are judged on more inputs
    outline: Outline | None = None  # of a user's model, once it has been traced
    half_type: Precision | None = None  # if the problem is in one: because it is cast to it, or as it was written

    def key_of(self, variant: str) -> str:
        return f"{self.workload.name}/{self.shape}/{variant}"
