"""A variant is one way to compute a workload. `registry` declares the built-in ones, without importing torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from fuselab.spec.files import File
from fuselab.spec.shapes import Gemm
from fuselab.spec.terms import Family
from fuselab.spec.workloads import BuiltInWorkload, Workload
from fuselab.verdicts import HALF_TYPES, Precision

Epilogue = Literal["separate", "fused", "inside"]
Forward = Callable[..., Any]
# Sets of built-in workloads.
SIGMOID = ("sigmoid_residual",)
BATCHNORM = ("scale_batchnorm",)
BOTH = SIGMOID + BATCHNORM
# Sets of the types that a model can be in.
FP32: tuple[Precision, ...] = ("fp32",)
ANY_TYPE = FP32 + HALF_TYPES


@dataclass(frozen=True)
class Variant:
    """One way to compute a workload, and what must be known of it before it runs."""

    name: str
    family: Family
    idea: str = ""  # the one thing that a built-in variant changes, or for a faulty one the mistake
    make: Callable[[Any], Forward] | None = None  # turns a model into the callable to time; None is the model itself
    builds_on: str | None = None
    workloads: tuple[str, ...] = BOTH  # the built-in ones that it computes
    general: bool = False  # it computes users' models
    devices: tuple[str, ...] = ("cpu", "cuda")
    model_types: tuple[Precision, ...] = FP32  # the types of the models that it computes
    precision: Precision = "fp32"  # its accuracy class. A model in a half type puts it into that one
    capabilities: tuple[int, int] = (0, 999)  # the GPUs it runs on, lowest and highest: 90 is sm_90
    epilogue: Epilogue = "separate"  # how its steps are grouped, which decides the bytes that it moves
    splits: tuple[str, ...] = ()  # on a GPU, the operands that it copies into fp16 halves first: "x", "weight"
    library: str | None = None  # the kernel library that it needs built
    compiles: bool = False  # its first call at a shape runs a compiler
    autotunes: bool = False  # that compiler times kernels, so it must have the device to itself
    witness: Gemm | None = None  # a shape at which a faulty variant must be caught
    gemm: str | None = None  # the name of its GEMM's kernel; None is the library's
    in_half: "Variant | None" = None  # what stands in for it where the model is in a half type

    def for_models_in(self, model_type: Precision) -> "Variant":
        """Returns its form for a model of that type, under the same name. That need not compute such a model."""
        return replace(self.in_half, name=self.name) if self.in_half and model_type in HALF_TYPES else self

    @property
    def declared_name(self) -> str:
        """Its name in the registry. One that is listed twice is called `name#2` the second time."""
        return self.name.partition("#")[0]

    @property
    def uses_dynamo(self) -> bool:
        """True if torch.compile runs it."""
        return self.compiles and self.library is None

    @property
    def generates_epilogue(self) -> bool:
        """True if it generates the epilogues of any model, and leaves the rest of it to Inductor."""
        return self.general and self.library is not None

    @property
    def needs_triton(self) -> bool:
        """True if it may run Triton on a GPU. A built-in model that is traced leaves Inductor nothing to compile."""
        return self.uses_dynamo or self.generates_epilogue or self.library == "triton"

    def computes(self, workload: Workload) -> bool:
        """True if it can compute that workload at all."""
        return workload.name in self.workloads if isinstance(workload, BuiltInWorkload) else self.general


class StatedPair(NamedTuple):
    """One entry of `mapping=`."""

    own: str
    reference: str
    transposed: bool


@dataclass(frozen=True, kw_only=True)
class CandidateVariant(Variant):
    """A user's file with a model that is meant to compute what one reference does."""

    file: File
    reference: str  # the name of that workload
    mapping: tuple[StatedPair, ...] = ()
    model_types: tuple[Precision, ...] = ANY_TYPE

    def computes(self, workload: Workload) -> bool:
        return workload.name == self.reference
