"""Records that no machine measured, for testing what is concluded from records."""

from dataclasses import replace
from datetime import UTC, datetime

from cases import built_in_case
from fuselab.formats.kernelbench.workloads import BUILT_IN
from fuselab.measure.readings import Ceilings, Sustained
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Outline
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Attempt, Bench, Evidence, Footprint, KernelTime, Machine, Manifest, Row, Sweep, Timing
from fuselab.variants.facts import declaration, work_of
from fuselab.variants.registry import VARIANTS
from fuselab.verdicts import Check, RelativeError, Verdict

SHAPE = Shape.of_gemm(1024, 1024, 1024)
GPU = Machine(
    device="cuda:0", name="Test GPU", capability=90, free_bytes=2**36, processor="Test CPU", host_free_bytes=2**36,
    cores=8, threads=8, versions={"c++": "1", "nvcc": "Build cuda_13.0.r13.0", "triton": "1"},
)  # fmt: skip
CPU = GPU.model_copy(update={"device": "cpu", "name": "Test CPU", "capability": None})
CEILINGS = Ceilings(bytes_per_s=1e12, flops_per_s={"fp32": 1e14, "fp16": 1e15}, launch_ms=0.002, cache_bytes=2**20)
WHOLLY_FUSED = Outline(
    inside=("sigmoid",), moved=(("separate", 7_000_000), ("fused", 3_000_000), ("inside", 1_000_000))
)


def row(
    name, ms=None, *, workload="sigmoid_residual", shape=SHAPE, error=1e-7, noise=0.001, kernels=(), early=0, **verdict
):
    """`kernels` are (name, role, milliseconds); each starts `early` before the last one ends."""
    shape = shape if isinstance(shape, Shape) else Shape.of_gemm(*shape)
    variant = VARIANTS[name]
    check = Check(
        trial="timed",
        tensor="output",
        error=RelativeError(norm=error, element=error),
        limit=RelativeError(norm=1e-2, element=1e-2),
        max_abs_error=error,
        non_finite=0,
    )
    times = [
        KernelTime(
            name=kernel, role=role, start_ms=sum(k[2] - early for k in kernels[:place]), duration_ms=duration, blocks=1
        )
        for place, (kernel, role, duration) in enumerate(kernels)
    ]
    return Row(
        workload=workload,
        shape=shape,
        variant=name,
        family=variant.family,
        precision=variant.precision,
        verdict=Verdict(**{"status": "correct", "checks": (check,), **verdict}),
        work=work_of(variant, built_in_case(workload, shape.gemm, "cuda:0")),
        timing=ms and Timing(samples_ms=[ms * (1 + noise * step) for step in (-1, -0.5, 0, 0, 0.5, 1)]),
        footprint=Footprint(peak_bytes=1024, kernels=times) if times else None,
    )


def held(name, ms, sustained_ms, *, device="cuda:0", **more):
    """A row that was timed under sustained load too."""
    made = row(name, ms)
    changes = {"sustained": Sustained(median_ms=sustained_ms, calls=9), **more}
    return made.model_copy(update={"timing": made.timing.model_copy(update=changes), "device": device})


def sweep(*rows, ceilings=CEILINGS, **rest):
    manifest = Manifest(
        id="0" * 32,
        command="sweep",
        started=datetime(2026, 1, 1, tzinfo=UTC),
        overrides=[],
        config={"seed": 0},
        machine=GPU,
        workloads={row.workload: BUILT_IN[row.workload].formula for row in rows},
        variants={row.variant: declaration(VARIANTS[row.variant], "cuda") for row in rows},
        planned_rows=len(rows),
    )
    return Sweep(manifest=manifest, rows=list(rows), evidence=Evidence(ceilings=ceilings), **rest)


def with_manifest(made, **changes):
    return made.model_copy(update={"manifest": made.manifest.model_copy(update=changes)})


def disturbed(made):
    return made.model_copy(update={"timing": made.timing.model_copy(update={"disturbed": "The machine was busy."})})


def in_half(made, precision="bf16", outline=WHOLLY_FUSED):
    """The same sweep, as if it had been made with that `precision=`."""
    rows = []
    for one in made.rows:
        case = built_in_case(one.workload, one.shape.gemm, made.manifest.machine.device)
        case = replace(case, half_type=precision, outline=replace(outline, gemms=(one.shape.gemm,)))
        work = work_of(replace(VARIANTS[one.variant], precision=precision), case)
        rows.append(one.model_copy(update={"precision": precision, "work": work}))
    outlines = dict.fromkeys(made.manifest.workloads, replace(outline, gemms=(SHAPE.gemm,)))
    made = made.model_copy(update={"rows": rows, "evidence": made.evidence.model_copy(update={"outlines": outlines})})
    return with_manifest(made, config=made.manifest.config | {"precision": precision})


def saved(made, path):
    """Writes a sweep's manifest and rows into that folder."""
    folder = SweepFolder(path)
    folder.save(made.manifest)
    for one in made.rows:
        folder.add(one)
    return folder


def on_a_cpu(*rows):
    return with_manifest(sweep(*rows), machine=CPU)


def bench(**runs):
    """For each run and problem, its samples: the speed-up of a correct one, or else a status."""
    rows, attempts = [], {}
    for run, problems in runs.items():
        for problem, samples in problems.items():
            for sample, outcome in enumerate(samples):
                name, failed = f"{run}.{problem}.{sample}", isinstance(outcome, str)
                attempts[name] = Attempt(run=run, workload=f"problem{problem}", sample=sample)
                passes = None if outcome == "skipped" else outcome != "crashed"
                made = row("eager", status=outcome if failed else "correct", passes_allclose=passes)
                timing = None if failed else Timing(samples_ms=[1] * 6, baseline_ms=[outcome] * 6)
                changed = {"workload": f"problem{problem}", "variant": name, "family": "candidate", "timing": timing}
                rows.append(made.model_copy(update=changed))
    numbers = {f"problem{problem}": (1, problem) for problems in runs.values() for problem in problems}
    record = Bench(folder="problems", runs={run: run for run in runs}, problems=numbers, attempts=attempts)
    manifest = with_manifest(sweep(), command="bench", bench=record, config={"timed": True, "shrink": False}).manifest
    return Sweep(manifest=manifest, rows=rows)
