"""What a worker can be asked to do. The fork server imports this, so importing it must not touch a GPU."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from fuselab import build, config, machine
from fuselab.judge import Truth, verdict
from fuselab.judge.trials import TIMED, materialise, trials_for
from fuselab.judge.truth import establish
from fuselab.measure import ceilings, pace, resources, timing
from fuselab.measure import trace as tracing
from fuselab.measure.ranges import within
from fuselab.records import Ceilings, Footprint, Timing, Verdict
from fuselab.variants import Precision, Variant
from fuselab.variants.instance import Instance
from fuselab.workers import watch
from fuselab.workloads import Case

describe_machine = machine.describe
compiler_report = resources.of_library


def set_up() -> None:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(build.cache_folder() / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(build.cache_folder() / "triton"))
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # some containers set it, and fp32 would not be fp32
    torch.set_float32_matmul_precision("highest")
    torch.set_grad_enabled(False)


@contextmanager
def afresh(case: Case, variants: Sequence[Variant] = ()) -> Iterator[None]:
    """Nothing compiled for an earlier shape is used, and no device memory is held once the task is over."""
    if case.device != "cpu":
        torch.cuda.set_device(case.device)
    if any(variant.uses_dynamo for variant in variants):
        torch.compiler.reset()
    yield
    gc.collect(1)
    torch.cuda.empty_cache()


def build_library(library: str, device: str) -> None:
    with watch.building(library):
        build.operators(library, torch.device(device))


def precompile(case: Case, variant: Variant) -> None:
    """Fills the compiler's cache on disk, for the workers that will judge and time this variant."""
    with afresh(case, [variant]), within(case.workload.name, case.shape, variant.name, "compile"):
        for trial in {trial.training: trial for trial in trials_for(case)}.values():
            Instance(variant, *materialise(case, trial), share=True)()


def draft(case: Case, variant: Variant, folder: Path) -> None:
    """Autotunes on a busy device and throws the choices away. Triton's cache keeps the candidates, the slow part."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    rehearse(case, [variant], False)


def rehearse(case: Case, variants: Sequence[Variant], profiler: bool) -> None:
    """Pays for a process's first use of the compiler and the profiler, which takes far longer than any later one."""
    with afresh(case, variants), torch.profiler.profile() if profiler else nullcontext():
        for instance in _side_by_side(case, variants):
            instance()


def measure_ceilings(case: Case, own_kernel: bool) -> Ceilings:
    with afresh(case), within("ceilings"):
        return ceilings.measure(case.device, own_kernel)


def find_truth(case: Case, precisions: Sequence[Precision], folder: Path) -> list[Truth]:
    with afresh(case), within(case.workload.name, case.shape, "float64", "truth"):
        return [establish(case, trial, precisions, folder) for trial in trials_for(case)]


def project(case: Case, variant: Variant, limit_s: float) -> float | None:
    with afresh(case), within(case.workload.name, case.shape, variant.name, "probe"):
        return pace.projected_call_s(case, variant, limit_s)


def judge(case: Case, variant: Variant, truths: Sequence[Truth]) -> Verdict:
    with afresh(case, [variant]), within(case.workload.name, case.shape, variant.name, "judge"):
        return verdict.judge(case, variant, truths)


def _side_by_side(case: Case, variants: Sequence[Variant]) -> list[Instance]:
    """All read the same parameters and input, so that none gains from where its data lies."""
    model, x = materialise(case, TIMED)
    return [Instance(variant, model, x, share=True) for variant in variants]


def _time_and_recheck(
    case: Case, variants: Sequence[Variant], truth: Truth, settings: config.Timing
) -> dict[str, Timing | str]:
    instances = _side_by_side(case, variants)
    timings = timing.time_together(case, instances, settings)
    model, x = materialise(case, TIMED)
    results: dict[str, Timing | str] = {}
    for instance in instances:
        name = instance.variant.name
        with within(name, "recheck"):
            results[name] = verdict.examine(instance, model, x, truth)[1] or timings[name]
    return results


def time(
    case: Case, variants: Sequence[Variant], truths: Sequence[Truth], settings: config.Timing
) -> dict[str, Timing | str]:
    """Each variant's timing or, if it fails the check that follows the timing, its fault."""
    with afresh(case, variants), within(case.workload.name, case.shape):
        return _time_and_recheck(case, variants, next(truth for truth in truths if truth.trial == TIMED), settings)


def trace(case: Case, variants: Sequence[Variant], calls: Sequence[int], file: Path) -> dict[str, Footprint]:
    with afresh(case, variants):
        return tracing.trace(case, _side_by_side(case, variants), calls, file)
