"""The schemas of a definition, a workload and a solution. Each takes what either benchmark's own schema takes.

Keys that are not declared are ignored, as they are there.
"""

import ast
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, Field, model_validator

from fuselab.formats.sol import axes

LONGEST_EXPRESSION = 200
LONGEST_PART = 200  # bytes, of a name in a path
MOST_DIMENSIONS = 16
MOST_SOURCES = 1000
NUMBER = re.compile(r"[0-9]{1,15}")  # a size that stands in a shape in place of an axis
UNITS = (".cu", ".cpp", ".cc", ".cxx", ".c")  # the suffixes of the files that are compiled
HEADERS = (".h", ".hpp", ".cuh")

# fmt: off
DType = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2",
    "int64", "int32", "int16", "int8", "bool",
]
Language = Literal[
    "pytorch", "python", "triton", "cute_dsl", "cutile", "cudnn_frontend", "tilelang",
    "cuda_cpp", "cuda", "cpp", "cublas", "cudnn", "cutlass",
]
# fmt: on
COMPILED: frozenset[Language] = frozenset({"cuda_cpp", "cuda", "cpp", "cublas", "cudnn", "cutlass"})


def _without_parents(path: str) -> str:
    if "\0" in path or ".." in PurePosixPath(path).parts:
        raise ValueError(f"{path!r} may not leave its folder")
    return path


def _inner_path(path: str) -> str:
    """Checks that a path names a file within whichever folder it is joined to, and normalises it."""
    pure = PurePosixPath(_without_parents(path))
    if pure.is_absolute() or not pure.parts:
        raise ValueError(f"{path!r} must be the relative path of a file")
    if any(len(part.encode()) > LONGEST_PART for part in pure.parts):
        raise ValueError(f"a name in the path is longer than the limit of {LONGEST_PART} bytes")
    return str(pure)


def _arithmetic(expression: str) -> str:
    axes.parsed(expression)
    return expression


def _entry_point(text: str) -> str:
    file, *functions = text.split("::")
    if len(functions) != 1 or not functions[0]:
        raise ValueError(f"{text!r} is not written FILE::FUNCTION")
    return f"{_inner_path(file)}::{functions[0]}"


def _typed_by_keys(given: Any, types: dict[str, str], *, otherwise: str) -> Any:
    """Gives an object that states no `type` the one of the first of those keys that it has."""
    if not isinstance(given, dict):
        return given
    implied = next((name for key, name in types.items() if key in given), otherwise)
    return {"type": implied} | given


Name = Annotated[str, Field(min_length=1, max_length=1000)]
Size = Annotated[int, Field(ge=0, le=axes.LARGEST)]
Expression = Annotated[str, Field(max_length=LONGEST_EXPRESSION), AfterValidator(_arithmetic)]
Bound = Annotated[float, Field(ge=0)]


class Model(pydantic.BaseModel):
    """An object in one of their files."""

    model_config = pydantic.ConfigDict(frozen=True, ser_json_inf_nan="constants")

    def require(self, *fields: str, where: str) -> None:
        """Refuses the lack of a field that only some objects of this kind need."""
        for field in fields:
            if getattr(self, field) is None:
                raise ValueError(f"{field} is required where {where}")


class Axis(Model):
    """A named size: constant, set by each workload, or derived from others."""

    type: Literal["const", "var", "expr"]
    value: Size | None = None
    expression: Expression | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_implied_type(cls, given: Any) -> Any:
        return _typed_by_keys(given, {"value": "const", "expression": "expr"}, otherwise="var")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needed = {"const": ["value"], "var": [], "expr": ["expression"]}
        self.require(*needed[self.type], where=f"the type is {self.type}")
        return self


class Operand(Model):
    """An input or an output. One without a shape is a Python number."""

    shape: Annotated[list[Name], Field(max_length=MOST_DIMENSIONS)] | None
    dtype: DType
    description: str | None = None

    def shape_at(self, sizes: dict[str, int]) -> tuple[int, ...]:
        """Its shape, given the value of every axis."""
        return tuple(int(axis) if NUMBER.fullmatch(axis) else sizes[axis] for axis in self.shape or ())


class Definition(Model):
    """A function, with the types and shapes of its operands and its reference in PyTorch."""

    name: Name
    op_type: str | None = None
    axes: dict[Name, Axis]
    inputs: dict[Name, Operand]
    outputs: dict[Name, Operand] = Field(min_length=1)
    reference: str
    custom_inputs_entrypoint: str | None = None

    @model_validator(mode="after")
    def _has_its_axes(self) -> Self:
        for group, operands in (("inputs", self.inputs), ("outputs", self.outputs)):
            for name, operand in operands.items():
                for axis in operand.shape or ():
                    if axis not in self.axes and not NUMBER.fullmatch(axis):
                        raise ValueError(f"{group}.{name}.shape: there is no axis {axis!r}")
        if both := sorted(self.inputs.keys() & self.outputs.keys()):
            raise ValueError(f"outputs.{both[0]}: an input has that name too")
        return self

    @model_validator(mode="after")
    def _has_its_functions(self) -> Self:
        try:
            statements = ast.parse(self.reference).body
        except SyntaxError as error:
            raise ValueError(f"reference: line {error.lineno or 1} is not Python: {error.msg}") from None
        except (RecursionError, MemoryError):
            raise ValueError("reference: it is nested too deeply") from None
        functions = {one.name: one.args for one in statements if isinstance(one, ast.FunctionDef)}
        if "run" not in functions:
            raise ValueError("reference: it defines no top-level function run")
        arguments = functions["run"]
        most = len(arguments.posonlyargs) + len(arguments.args)
        if len(self.inputs) < most - len(arguments.defaults) or (len(self.inputs) > most and not arguments.vararg):
            raise ValueError(f"reference: run takes {most} arguments, and inputs has {len(self.inputs)}")
        if self.custom_inputs_entrypoint and self.custom_inputs_entrypoint not in functions:
            raise ValueError(f"custom_inputs_entrypoint: the reference has no function {self.custom_inputs_entrypoint}")
        return self


class Input(Model):
    """Where one input's values come from."""

    type: Literal["random", "scalar", "safetensors", "custom"] = "random"
    value: bool | int | float | None = None
    path: Annotated[Name, AfterValidator(_without_parents)] | None = None
    tensor_key: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_implied_type(cls, given: Any) -> Any:
        return _typed_by_keys(given, {"value": "scalar", "path": "safetensors"}, otherwise="random")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needed = {"scalar": ["value"], "safetensors": ["path", "tensor_key"]}
        self.require(*needed.get(self.type, []), where=f"the type is {self.type}")
        return self


class Tolerance(Model):
    """The bounds of SOL-ExecBench's own test. fuselab's verdict does not use them."""

    max_atol: Bound = 1e-2
    max_rtol: Bound = 1e-2
    required_matched_ratio: float = 0.99
    max_error_cap: Bound | None = None
    allow_negative_inf: bool = False


class Workload(Model):
    """Values for a definition's axes, and a source for each input. One that is not listed is random."""

    uuid: Name
    axes: dict[str, Size]
    inputs: dict[str, Input]
    tolerance: Tolerance = Tolerance()

    def input(self, name: str) -> Input:
        return self.inputs.get(name, Input())

    def sizes_in(self, definition: Definition) -> dict[str, int]:
        """Gives every axis its value. It raises ValueError, with the field, if one can have none."""
        sizes = {name: axis.value or 0 for name, axis in definition.axes.items() if axis.type == "const"} | self.axes
        for name, axis in definition.axes.items():
            if axis.type == "var" and name not in sizes:
                raise ValueError(f"axes.{name}: the definition needs a value for it")
        for name, axis in definition.axes.items():
            if axis.type == "expr":
                try:
                    sizes[name] = axes.value_of(axis.expression or "", sizes)
                except ValueError as error:
                    raise ValueError(f"axes: the definition's {name} = {error}") from None
        return sizes

    def require_fitting(self, definition: Definition) -> None:
        """Raises ValueError, with the field, unless it gives that definition all that it needs."""
        self.sizes_in(definition)
        for name in definition.inputs:
            if self.input(name).type == "custom" and not definition.custom_inputs_entrypoint:
                raise ValueError(
                    f"inputs.{name}.type: it is custom, and the definition has no custom_inputs_entrypoint"
                )


class SourceFile(Model):
    """One file of a solution. Without `content` it lies beside the solution's JSON."""

    path: Annotated[Name, AfterValidator(_inner_path)]
    content: str | None = None


class CompileOptions(Model):
    """Flags for the host's compiler, for nvcc and for the linker."""

    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class Spec(Model):
    """How a solution is built and called. SOL-ExecBench's has `languages`, and flashinfer-bench's one `language`."""

    languages: Annotated[list[Language], Field(min_length=1)] | None = None
    language: Language | None = None
    target_hardware: list[Name] = Field(min_length=1)
    entry_point: Annotated[Name, AfterValidator(_entry_point)]
    dependencies: list[Name] = []
    destination_passing_style: bool = True
    binding: Literal["torch", "tvm-ffi"] | None = None
    compile_options: CompileOptions | None = None

    @property
    def every_language(self) -> list[Language]:
        return [self.language] if self.language else self.languages or []

    @property
    def is_compiled(self) -> bool:
        return bool(COMPILED.intersection(self.every_language))

    @property
    def entry_file(self) -> PurePosixPath:
        return PurePosixPath(self.entry_point.partition("::")[0])

    @property
    def entry_function(self) -> str:
        return self.entry_point.partition("::")[2]

    @model_validator(mode="after")
    def _has_fitting_languages(self) -> Self:
        if not self.language:
            self.require("languages", where="there is no language")
        if self.is_compiled and not COMPILED.issuperset(self.every_language):
            raise ValueError("languages may not mix C++ and Python")
        suffixes = UNITS + HEADERS if self.is_compiled else (".py",)
        if self.entry_file.suffix not in suffixes:
            raise ValueError(f"entry_point must name a {' or '.join(suffixes)} file in {self.every_language[0]}")
        return self


class Addressed(Model):
    """The one field of a solution that says which problem it attempts."""

    definition: Name


class Solution(Addressed):
    """An implementation of one definition."""

    name: Name
    author: Name
    spec: Spec
    sources: list[SourceFile] = Field(min_length=1, max_length=MOST_SOURCES)

    @model_validator(mode="after")
    def _has_fitting_sources(self) -> Self:
        paths = [PurePosixPath(source.path) for source in self.sources]
        folders = {folder for path in paths for folder in path.parents}
        for place, path in enumerate(paths):
            if path in folders or path in paths[:place]:
                raise ValueError(f"sources.{place}.path: another source has {str(path)!r} as its path or its folder")
        if self.spec.entry_file not in paths:
            raise ValueError(f"spec.entry_point: {str(self.spec.entry_file)!r} is not among the sources")
        return self
