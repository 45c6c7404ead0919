"""Declares a problem as a workload of fuselab's, without running it."""

import ast
import math
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fuselab.formats.sol import blobs, schema
from fuselab.formats.sol.distributions import distribution_of
from fuselab.formats.sol.problems import Problem
from fuselab.formats.sol.reading import Broken
from fuselab.spec.files import File, Source
from fuselab.spec.shapes import Shape
from fuselab.spec.terms import Benchmark
from fuselab.spec.workloads import LISTED, Definition, ListedShape
from fuselab.text import printable
from fuselab.verdicts import Precision
from fuselab.verdicts.endings import Ending, Skipped

LONGEST_SHAPE = 200  # characters. A shape is a part of its records' paths
PLAIN_NAME = re.compile(r"\w+", re.ASCII)
HALF_CLASSES: dict[schema.DType, Precision] = {"bfloat16": "bf16", "float16": "fp16"}  # the less accurate first
# The name that a shape sets comes first, and all that follows is derived from it.
TEXT = """\
from fuselab.formats.sol import calls, models

{listed} = {first}
CALL = calls.Call.of({posed!r}, {listed})
Model = models.Reference
get_inputs = CALL.inputs_to_judge_on
get_init_inputs = CALL.model_arguments
"""


class Posed(schema.Model):
    """All that a worker needs of a problem. The paths of its inputs' files are real ones."""

    benchmark: Benchmark
    path: str
    definition: schema.Definition
    workloads: dict[int, schema.Workload]


@dataclass(frozen=True)
class Unavailable(Skipped):
    """This machine lacks a file or a package. A resume tries the row again."""

    @property
    def machine_fault(self) -> bool:
        return True


def shape_of(problem: Problem, number: int) -> Shape:
    """The shape of the problem's workload of that number. It shows the axes too, as far as they are fit for a path."""
    definition, workload = problem.definition, problem.workloads[number]
    sizes = workload.sizes_in(definition)
    operands = (*definition.inputs.values(), *definition.outputs.values())
    elements = sum(math.prod(operand.shape_at(sizes)) for operand in operands)
    shown = [
        (name, size) for name, size in sorted(workload.axes.items()) if PLAIN_NAME.fullmatch(name) and name != LISTED
    ]
    while len(str(Shape(chosen=((LISTED, number), *shown)))) > LONGEST_SHAPE:
        shown.pop()
    return Shape(elements=elements, chosen=((LISTED, number), *shown))


def _types_in(definition: schema.Definition) -> set[str]:
    """The types of its tensors."""
    operands = (*definition.inputs.values(), *definition.outputs.values())
    return {operand.dtype for operand in operands if operand.shape is not None}


def _beyond_the_judge(definition: schema.Definition) -> Ending | None:
    """Says why no solution of a definition can be held against a float64 truth, if that is so."""
    with warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(ast.parse(definition.reference))
    used = _types_in(definition) | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if packed := sorted(name for name in used if name.startswith("float4_e2m1")):
        return Skipped(f"Its problem uses the type {packed[0]}, which PyTorch cannot convert to float64 for a truth.")
    if definition.op_type == "sampling" or definition.name.startswith("dsa_topk_indexer"):
        return Skipped("Its problem samples or selects, and so has many right answers; fuselab compares with one.")
    return None


def _with_real_paths(problem: Problem, workload: schema.Workload, roots: list[Path]) -> schema.Workload:
    """Finds and checks a workload's files. The flaw of one that cannot be used is a whole sentence."""
    sizes = workload.sizes_in(problem.definition)
    inputs = {name: workload.input(name) for name in problem.definition.inputs}
    for name, given in inputs.items():
        if given.type != "safetensors":
            continue
        assert given.path and given.tensor_key
        operand = problem.definition.inputs[name]
        try:
            file = blobs.find(given.path, roots)
            blobs.require_tensor(file, given.tensor_key, operand.dtype, operand.shape_at(sizes))
        except Broken as flaw:
            raise Broken(f"The file {Path(given.path).name} of the input {name} {flaw}.") from None
        inputs[name] = given.model_copy(update={"path": str(file)})
    return workload.model_copy(update={"inputs": inputs})


def _free_inputs(benchmark: Benchmark, definition: schema.Definition, workload: schema.Workload) -> frozenset[int]:
    """Finds the inputs that are plain random numbers.

    Any other has a range of its own, or must agree with another, as the saved values of a backward pass must.
    """
    sizes = workload.sizes_in(definition)
    free = set()
    for place, (name, operand) in enumerate(definition.inputs.items()):
        is_plain = distribution_of(benchmark, name, operand, operand.shape_at(sizes)) == "plain"
        if is_plain and workload.input(name).type == "random":
            free.add(place)
    return frozenset(free)


def declare(
    problem: Problem, numbers: Collection[int], benchmark: Benchmark, folder: Path, precision: Precision = "fp32"
) -> Definition:
    """Declares a problem at its workloads of those numbers. `folder` is that of all the problems."""
    definition = problem.definition
    unjudgeable = _beyond_the_judge(definition)
    usable = {}
    listed = []
    for number in numbers:
        workload = problem.workloads[number]
        ending = unjudgeable
        if not ending:
            try:
                usable[number] = _with_real_paths(problem, workload, blobs.roots_of(problem.path, folder))
            except Broken as flaw:
                ending = Unavailable(str(flaw))
        listed.append(ListedShape(shape_of(problem, number), _free_inputs(benchmark, definition, workload), ending))

    posed = Posed(benchmark=benchmark, path=printable(str(problem.path)), definition=definition, workloads=usable)
    text = TEXT.format(listed=LISTED, first=min(usable, default=0), posed=posed.model_dump_json())
    inputs = (given for workload in usable.values() for given in workload.inputs.values())
    data = sorted({given.path for given in inputs if given.type == "safetensors" and given.path})
    types = _types_in(definition)
    return Definition(
        name=problem.name,
        file=File(Source(str(problem.path), text), checksum=problem.checksum, data=tuple(data)),
        precision=precision,
        listed=tuple(sorted(listed, key=lambda one: one.shape.order)),
        half_type=next((half for dtype, half in HALF_CLASSES.items() if dtype in types), None),
        has_whole_outputs=not any("float" in operand.dtype for operand in definition.outputs.values()),
    )
