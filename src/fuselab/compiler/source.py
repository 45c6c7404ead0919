"""Writes programs as C++: functors that the GEMM templates take, the same text for CUDA and for the CPU."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fuselab.compiler.program import HALF_TYPES, MOMENTS, Normalisation, Program, Type, Value, Z


class GemmSource(NamedTuple):
    """Where the C++ of one GEMM is, and what it multiplies."""

    type: str
    cpu_header: str | None
    cuda_header: str
    elements: tuple[Type, ...] = ("float",)


INDEX = {"scalar": "0", "feature": "feature", "row": "at.row", "matrix": "at, feature"}
GEMMS = {  # by the kernel's name
    "naive": GemmSource("NaiveGemm", "gemm_1_naive.h", "gemm_1_naive.cuh"),
    "coalesced": GemmSource("CoalescedGemm", "gemm_2_coalesced.h", "gemm_2_coalesced.cuh"),
    "tiled": GemmSource("TiledGemm", "gemm_3_tiled.h", "gemm_3_tiled.cuh"),
    "registers": GemmSource("RegisterGemm", "gemm_4_registers.h", "gemm_4_registers.cuh"),
    "tensor_cores": GemmSource("tensor_cores::Gemm", None, "gemm_5_tensor_cores.cuh", HALF_TYPES),
    # These take half types on a GPU only. The second is for a weight that lies [in, out].
    "tuned": GemmSource("TunedGemm", "tuned/gemm.h", "traced/tuned.cuh", ("float", *HALF_TYPES)),
    "transposed": GemmSource("TransposedGemm", "tuned/gemm.h", "traced/tuned.cuh", ("float", *HALF_TYPES)),
}


def _lines(program: Program, values: Sequence[Value]) -> Iterator[str]:
    """Yields a statement for each value. The first of each of the model's steps names the step in a comment."""
    step = ""
    for value in values:
        expression = value.expression or f"load<{value.type}>({program.operands.index(value)}, {INDEX[value.extent]})"
        line = f"const {'bool' if value.type == 'bool' else 'float'} {value.name} = {expression};"
        if value.step and value.step != step:
            step = value.step
            line += "  // " + re.sub(r"[^A-Za-z0-9_]", "", step.split()[0])
        yield line


def _saving(program: Program, place: int, name: str) -> str:
    """Writes the statement that stores a value in the further result at that place."""
    kind = program.type_of(name)

    def stored(variable: str) -> str:
        return f"{kind}({variable})" if kind in HALF_TYPES else variable

    if name == program.source and program.gate != "kNone":
        return f"save_sides<kGate>({place}, at, feature, {', '.join(map(stored, program.arguments))});"
    return f"save({place}, at, feature, {stored(name)});"


def _once_and_each(values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Divides values into those that a feature's rows have in common, and those that are computed for each row."""
    once = [value for value in values if value.extent in ("scalar", "feature")]
    return once, [value for value in values if value not in once]


def _indented(lines: Sequence[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def _closure_maker(name: str, before: Sequence[str], parameters: Sequence[str], body: Sequence[str]) -> list[str]:
    """Writes a method that takes a feature, runs the statements `before`, and returns a function."""
    function = [f"return [=]({', '.join(parameters)}) FUSELAB_LAMBDA {{", *_indented(body), "};"]
    return ["", f"FUSELAB_INLINE auto {name}(int64_t feature) const {{", *_indented([*before, *function]), "}"]


def _first_half(program: Program) -> list[str]:
    """Writes `of`. What does not vary down the rows is computed there, since a GPU calls it once for many rows."""
    once, each = _once_and_each(program.values)
    body = list(_lines(program, each))
    body += [_saving(program, place, saved) for place, saved in enumerate(program.saved)]
    body.append(f"return {program.result};")
    parameters = [*(f"float {argument}" for argument in program.arguments), "auto at"]
    return _closure_maker("of", list(_lines(program, once)), parameters, body)


def _from_the_moments(program: Program, name: str, values: Sequence[Value], ending: Sequence[str]) -> list[str]:
    """Writes a method that loads a feature's parameters, and returns a function of its statistics."""
    loads = [value for value in values if not value.inputs]
    body = [*_lines(program, [value for value in values if value.inputs]), *ending]
    return _closure_maker(name, list(_lines(program, loads)), [f"float {moment}" for moment in MOMENTS], body)


def _factors(second: Normalisation) -> list[Value]:
    """Lists the values of a feature that the steps for each of its rows read."""
    once, each = _once_and_each(Program(second.values).needed_for({second.result}))
    read = {name for value in each for name in value.inputs}
    return [value for value in once if value.name in read]


def _second_half(program: Program, second: Normalisation) -> list[str]:
    """Writes the three methods of an epilogue that normalises, which kernels/problem.h explains."""
    needed_for = Program(second.values).needed_for
    once, each = _once_and_each(needed_for({second.result}))
    factors = _factors(second)
    returning = f"return Factors{{{', '.join(f'float({value.name})' for value in factors)}}};"
    unpacked = [value._replace(expression=f"factors.values[{place}]", step="") for place, value in enumerate(factors)]
    updates = [f"buffer({place}, feature) = {name};" for place, name in enumerate(second.updates)]
    if second.counts:
        updates.append(f"count({len(second.updates)}, feature);")
    return [
        *_from_the_moments(program, "factors_of", once, [returning]),
        "",
        f"FUSELAB_INLINE float normalise(float {Z}, const Factors& factors) const {{",
        *_indented([*_lines(program, [*unpacked, *each]), f"return {second.result};"]),
        "}",
        *_from_the_moments(program, "tracker_of", needed_for(set(second.updates)), updates),
    ]


def _base(program: Program) -> tuple[str, list[object]]:
    """Returns the template in kernels/traced/epilogue.h from which a program's struct derives, and its arguments."""
    if program.normalisation:
        return "TracedNormaliser", [len(program.operands), program.buffers, len(_factors(program.normalisation))]
    arguments: list[object] = [len(program.operands), len(program.saved)]
    if program.statistics:
        arguments.append(" | ".join(program.statistics))
    if program.chunk:
        arguments.append(program.chunk)
    return "Traced", arguments


def functor(program: Program, name: str) -> str:
    """Writes one program as a struct of that name."""
    base, arguments = _base(program)
    members = [f"using {base}::{base};", f"static constexpr bool kComputes = {str(program.computes).lower()};"]
    if program.is_short:
        members.append("static constexpr bool kShort = true;")
    if program.gate != "kNone":
        members.append(f"static constexpr Gate kGate = Gate::{program.gate};")
    members += _first_half(program)
    if program.normalisation:
        members += _second_half(program, program.normalisation)
    return "\n".join([f"struct {name} : {base}<{', '.join(map(str, arguments))}> {{", *_indented(members), "};"])


def _includes(programs: Sequence[Program], gemm: str | None, *, cuda: bool) -> str:
    headers = ["cuda/traced/launch.cuh" if cuda else "cpu/traced/launch.h"]
    if gemm:
        headers.append(f"cuda/{GEMMS[gemm].cuda_header}" if cuda else f"cpu/{GEMMS[gemm].cpu_header}")
    if any(program.element in HALF_TYPES for program in programs):
        headers.append("traced/half_types.h")
    return "\n".join(f'#include "{header}"' for header in headers)


def translation_unit(programs: Sequence[Program], gemm: str | None, *, cuda: bool) -> str:
    """Writes a file that exports `launch_0`, `launch_1` and so on. Without a GEMM, each is a pass of its own."""
    parts = ["// Generated by fuselab from a traced model.\n" + _includes(programs, gemm, cuda=cuda)]
    parts.append("namespace fuselab {")
    for number, program in enumerate(programs):
        name = f"Epilogue{number}"
        launch = f"launch_inside<{GEMMS[gemm].type}, {name}>" if gemm else f"launch_pass<{name}>"
        signature = f"void launch_{number}(const ProblemOf<{program.element}>& p)"
        parts += [functor(program, name), f'extern "C" FUSELAB_EXPORT {signature} {{ {launch}(p); }}']
    return "\n\n".join([*parts, "}  // namespace fuselab\n"])
