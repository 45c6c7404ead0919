"""A workload is a model with its inputs and its named sizes."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fuselab.spec.files import File, Source
from fuselab.spec.shapes import Assignments, Gemm, Shape
from fuselab.verdicts import Precision
from fuselab.verdicts.endings import Ending

LISTED = "workload"  # the first name in a shape of a `Definition`, whose value is its number in the list


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A file that defines a model and draws its inputs."""

    noun: ClassVar[str]  # what a message calls it
    states_its_types: ClassVar[bool] = False  # as a `Subject` may
    name: str
    file: File
    top_level_names: tuple[str, ...] = ()  # any of which an override may set
    gemm_names: tuple[tuple[str, str], ...] = ()  # its own names for those of a Gemm's three sizes that it has
    own_sizes: bool = False  # it starts from the sizes in its file, and not from the experiment's shapes
    training: bool = True  # the mode that it is timed in
    precision: Precision = "fp32"  # as the user asked for it. A half type casts the model and its inputs
    batch_statistics: bool = False  # it is known to sum over the whole batch in training mode, as BatchNorm does

    @property
    def source(self) -> Source:
        return self.file.source

    @property
    def size_names(self) -> dict[str, str]:
        """Its own names for `batch`, `in_features` and `out_features`."""
        return dict(self.gemm_names)

    def assignments(self, shape: Shape) -> Assignments:
        """The values that its top-level names get at that shape."""
        if shape.chosen is None:
            return tuple((name, getattr(shape, size)) for size, name in self.gemm_names)
        return shape.chosen

    def free_inputs(self, shape: Shape) -> frozenset[int] | None:
        """The places of the arguments whose values a trial may move. None leaves that to the judge."""
        return None


@dataclass(frozen=True, kw_only=True)
class BuiltInWorkload(Workload):
    """One GEMM with an epilogue for which fuselab has hand-written kernels."""

    noun = "workload"
    formula: str


@dataclass(frozen=True, kw_only=True)
class SweptModel(Workload):
    """A user's model in a sweep. Its variants' epilogues are traced, and its shapes go by its largest GEMM."""

    noun = "model"


@dataclass(frozen=True, kw_only=True)
class Reference(Workload):
    """A user's model that candidates are judged against."""

    noun = "reference"
    own_sizes: bool = True


def listed_number(shape: Shape) -> int:
    """The number of a `Definition`'s shape in its list."""
    number = dict(shape.chosen or ())[LISTED]
    assert isinstance(number, int)
    return number


class ListedShape(NamedTuple):
    """One of the shapes that a `Definition` lists."""

    shape: Shape
    free_inputs: frozenset[int]
    ending: Ending | None  # of all its rows, if it cannot be run

    @property
    def number(self) -> int:
        return listed_number(self.shape)


@dataclass(frozen=True, kw_only=True)
class Definition(Reference):
    """A function whose shapes and types are declared, so that nothing is run to plan it. Its file is generated."""

    noun = "definition"
    states_its_types = True
    training: bool = False  # a function has no modes
    listed: tuple[ListedShape, ...]  # from small to large
    half_type: Precision | None
    has_whole_outputs: bool  # none is of a floating type

    def assignments(self, shape: Shape) -> Assignments:
        return ((LISTED, listed_number(shape)),)

    def free_inputs(self, shape: Shape) -> frozenset[int]:
        return next(one.free_inputs for one in self.listed if one.shape == shape)


@dataclass(frozen=True)
class Outline:
    """What torch.export found in a model at one shape. Steps go by the names of the torch calls that it makes."""

    gemms: tuple[Gemm, ...] = ()
    inside: tuple[str, ...] = ()  # the steps in the GEMMs' epilogues
    gathered: tuple[str, ...] = ()  # the reductions whose partial results the epilogues compute
    left: tuple[str, ...] = ()  # the steps that Inductor compiles
    # Values read or written beside the GEMMs' operands, by Variant.epilogue. "tuned" has its own if they are fewer.
    moved: tuple[tuple[str, int], ...] = ()
    source: str = ""  # of the generated epilogues
    untraceable: str = ""  # why torch.export refused it, if it did
    constant: float | None = None  # the one value of its output on the timed input, if it has only one
