"""Cuts an epilogue into a kernel for each of the model's steps, as a framework would run them."""

import itertools

from fuselab.compiler.program import SIDES, Program, Type, Value, Z


def _pass(whole: Program, stored: dict[str, Type], wanted: list[str]) -> Program | None:
    """Makes the pass that computes the `wanted` values from those that are `stored`.

    Returns None if it would write nothing of y's type, as a comparison does not. Such a step joins the next.
    """
    result = next((name for name in reversed(wanted) if whole.type_of(name) == whole.element), None)
    if not result:
        return None
    saved = tuple(name for name in wanted if name != result)
    operands = [Value(name, kind, "matrix") for name, kind in stored.items()]
    lines = [value for value in whole.values if value.name not in stored]
    values = Program((*operands, *lines)).needed_for(set(wanted))
    source = next((value.name for value in values if stored.get(value.name) == whole.element), None)
    if not source or any(name in SIDES for value in values for name in value.inputs):
        return Program(values, result, saved, element=whole.element, gate=whole.gate)
    rest = tuple(value for value in values if value.name != source)
    return Program(rest, result, saved, source=source, element=whole.element)


def passes_of(whole: Program, *, fused: bool) -> list[Program]:
    """Cuts an epilogue into one pass if `fused`, or else into one for each step and one for the statistics.

    Any second half belongs to the last of them, which then has a second pass of its own.

    The passes' values keep the names that they have in the whole.
    """
    if whole.gate != "kNone":  # its passes leave z as it is, so they need not save it
        whole = whole._replace(saved=tuple(name for name in whole.saved if name != Z))
    if fused:
        return [whole] if whole.computes or whole.statistics else []
    from_z = set(whole.arguments)
    for value in whole.values:
        if from_z.intersection(value.inputs):
            from_z.add(value.name)
    lines = (value for value in whole.values if value.name in from_z)
    steps = [list(step) for _, step in itertools.groupby(lines, key=lambda value: value.step)]
    stored: dict[str, Type] = {Z: whole.element}
    passes: list[Program] = []
    waiting: list[str] = []
    for number, step in enumerate(steps):
        waiting += [value.name for value in step]
        later = {name for rest in steps[number + 1 :] for value in rest for name in value.inputs}
        wanted = [name for name in waiting if name in {*later, whole.result, *whole.saved}]
        if found := _pass(whole, stored, wanted):
            passes.append(found)
            stored |= {name: whole.type_of(name) for name in wanted}
            waiting = []
    if waiting:
        return [whole]
    if whole.statistics:
        passes.append(whole._replace(values=(), saved=(), source=whole.result))
    return passes
