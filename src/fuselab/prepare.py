"""All that comes before the first row: building, starting workers, and measuring the device."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fuselab.errors import UsageError
from fuselab.plan import TRUTH_BYTES_PER_ELEMENT, Cell
from fuselab.records import Evidence, Machine, Resources, Verdict
from fuselab.variants import Variant
from fuselab.workers.pool import Pool
from fuselab.workers.process import Failure
from fuselab.workloads import Case, Shape

MAX_JOBS = 12
CONTEXT_BYTES = 2**30  # what an idle worker may hold, on the host and on a GPU
REHEARSAL = Shape(3, 17, 5)  # tuned on a busy device, so it should be no shape that anyone measures
Step = Callable[[], object]


def find_machine(pool: Pool, device: str) -> Machine:
    try:
        return pool.call("build machine", "describe_machine", device)
    except Failure as failure:
        raise UsageError(f"device={device} cannot be used. {failure.verdict.cause}") from None


def judge_of(variant: Variant) -> str:
    """The name of the worker that judges it."""
    return f"judge {variant.name}."


def jobs_for(case: Case, machine: Machine) -> int:
    """How many workers can work on this case at once."""
    each = CONTEXT_BYTES + TRUTH_BYTES_PER_ELEMENT * case.shape.elements
    cores = machine.cores * 3 // 4 if machine.capability else machine.cores // machine.threads
    return max(1, min(MAX_JOBS, cores, machine.free_bytes * 2 // 3 // each))


def _head_starts(pool: Pool, cells: Sequence[Cell], trace: bool) -> list[Step]:
    """Work that would otherwise be done later, a piece at a time. A failure will recur there, and be recorded."""

    def attempt(name: str | None, *task: object) -> None:
        with contextlib.suppress(Failure):
            pool.call(name or f"build {threading.get_ident()}", *task)  # type: ignore[arg-type]

    dynamo = list({v.name: v for cell in cells for v in cell.variants if v.uses_dynamo}.values())
    plain, case = [variant for variant in dynamo if not variant.autotunes][:1], replace(cells[0].case, shape=REHEARSAL)
    tuning = {cell.case.shape: (cell.case, v) for cell in cells for v in cell.variants if v.autotunes}
    steps: list[Step] = [
        partial(attempt, f"build draft {shape}", "draft", *pair, pool.scratch / f"draft-{shape}")
        for shape, pair in tuning.items()
        if pair[0].device != "cpu"
    ]
    steps += [partial(attempt, judge_of(variant), "rehearse", case, [variant], False) for variant in dynamo]
    steps.append(partial(attempt, "timing", "rehearse", case, plain, False))
    if trace:
        steps.append(partial(attempt, "trace", "rehearse", case, plain, True))
    compiling = [(cell.case, v) for cell in cells for v in cell.variants if v.compiles and not v.autotunes]
    # Each kind keeps to a run of steps, so that few processes have to load torch.compile.
    compiling.sort(key=lambda pair: not pair[1].uses_dynamo)
    return steps + [partial(attempt, None, "precompile", *pair) for pair in compiling]


def prepare(
    pool: Pool, planned: Sequence[Cell], machine: Machine, trace: bool, say: Callable[[str], None]
) -> tuple[dict[str | None, Verdict], Evidence]:
    """Returns the verdict for each library that did not build, and the evidence that belongs to no one row."""
    cells = [cell for cell in planned if cell.variants]
    if not cells:
        return {}, Evidence()
    # Idle workers get a third of a GPU.
    room = min(machine.host_free_bytes, machine.free_bytes // (3 if machine.capability else 1))
    pool.max_idle = max(2, room // CONTEXT_BYTES)
    unbuilt: dict[str | None, Verdict] = {}
    resources: dict[str, Resources] = {}
    notes = []

    def build(library: str) -> None:
        try:
            pool.call(f"build {library}", "build_library", library, machine.device)
        except Failure as failure:
            unbuilt[library] = failure.verdict

    def ask_compiler(library: str) -> None:
        try:
            resources.update(pool.call(f"build {library} report", "compiler_report", library, machine.capability))
        except Failure as failure:
            notes.append(f"The compiler gave no account of the {library} kernels. {failure.verdict.cause}")

    libraries = sorted({variant.library for cell in cells for variant in cell.variants if variant.library})
    jobs = min(jobs_for(cell.case, machine) for cell in cells)
    steps: list[Step] = [partial(build, library) for library in libraries]
    steps += _head_starts(pool, cells, trace) if jobs > 1 else []
    steps += [partial(ask_compiler, name) for name in libraries if machine.capability and name in ("sound", "tuned")]
    say(f"building 0/{len(steps)}")
    for done, _ in enumerate(pool.each(lambda step: step(), steps, jobs + len(libraries) // 2), 1):
        say(f"building {done}/{len(steps)}")
    pool.retire("build ")

    say("measuring the device's ceilings")
    ceilings = None
    try:
        ceilings = pool.call(
            "truth", "measure_ceilings", cells[0].case, "sound" in libraries and "sound" not in unbuilt
        )
    except Failure as failure:
        notes.append(f"The device's ceilings could not be measured. {failure.verdict.cause}")
    return unbuilt, Evidence(ceilings=ceilings, resources=dict(sorted(resources.items())), notes=tuple(notes))
