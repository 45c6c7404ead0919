"""Finds, before anything is built, why a variant cannot run in a case."""

from fuselab.build import builds_tuned
from fuselab.formats.sol.solutions import SolutionVariant
from fuselab.measure.readings import Ceilings
from fuselab.plan.memory import bytes_needed
from fuselab.spec.cases import Case
from fuselab.spec.config import Config
from fuselab.spec.workloads import BuiltInWorkload
from fuselab.store.records import Machine
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts.endings import Ending, Invalid, Skipped, UnreadableFile

FAULTY_MAX_FLOPS = 20e6  # a fault shows as well at a small shape, and may be slow or destructive at a large one


def _in_its_file(variant: Variant) -> Ending | None:
    if not isinstance(variant, CandidateVariant):
        return None
    if variant.file.read_error:
        return UnreadableFile(variant.file.read_error)
    return Invalid(f"The file {variant.file.flaw}.", detail=variant.file.detail) if variant.file.flaw else None


def in_the_machine(variant: Variant, machine: Machine) -> str | None:
    """Says what the machine lacks for the variant, and the remedy."""
    low, high = variant.capabilities
    on_gpu = machine.back_end == "cuda"
    tools = machine.versions
    if machine.back_end not in variant.devices:
        back_end = variant.devices[0]
        subject = "It" if "fp32" in variant.model_types else "In a half type it"
        device = "an NVIDIA GPU" if back_end == "cuda" else "the CPU"
        return f"{subject} exists only for {device}; run with device={back_end}."
    if machine.capability is not None and not low <= machine.capability <= high:
        needed = f"sm_{low}" if low == high else f"sm_{low} or later"
        return f"This GPU is sm_{machine.capability}; run it on one that is {needed}."
    if (variant.library or variant.compiles) and "c++" not in tools:
        return "No C++ compiler was found; install g++, set CXX, or use environment.yml."
    if on_gpu and variant.library not in (None, "triton") and "nvcc" not in tools:
        return "nvcc was not found; install the CUDA toolkit, set CUDA_HOME, or use environment.yml."
    if on_gpu and variant.library == "tuned" and not builds_tuned(tools["nvcc"]):
        return "It needs nvcc 12.5 or later; set CUDA_HOME to a newer toolkit, or use environment.yml."
    if on_gpu and variant.needs_triton and "triton" not in tools:
        return "Triton is not installed; install the version that this torch asks for."
    return None


def _in_the_case(variant: Variant, case: Case, machine: Machine) -> str | None:
    workload = case.workload
    needed = bytes_needed(case, "judge")
    if case.model_type not in variant.model_types:
        return f"It is only for a model in {' or '.join(variant.model_types)}, and this one is in {case.model_type}."
    if not variant.computes(workload):
        return f"Its epilogue is written by hand, for the built-in {' and '.join(variant.workloads)} only."
    if case.backward and variant.library and not variant.generates_epilogue:
        return "It is written by hand, and has no backward pass; leave out backward=true."
    if isinstance(workload, BuiltInWorkload) and workload.batch_statistics and case.shape.batch == 1:
        return "BatchNorm has no batch variance at batch 1, so PyTorch refuses to train it; use a batch of 2 or more."
    if needed > machine.free_bytes:
        sizes = f"about {needed / 2**30:,.1f} GiB and {machine.free_bytes / 2**30:,.1f} GiB are free"
        return f"Judging this shape needs {sizes}; use a smaller shape or a larger device."
    if variant.witness and case.shape.flops > FAULTY_MAX_FLOPS and case.shape.gemm != variant.witness:
        return f"Faulty variants run only up to {FAULTY_MAX_FLOPS / 1e6:.0f} MFLOP; see its row at {variant.witness}."
    return None


def obstacle(variant: Variant, case: Case, config: Config, machine: Machine, *, is_named: bool) -> Ending | None:
    """Returns the ending of a row that cannot run. `is_named` means that the user asked for this very variant."""
    if ending := _in_its_file(variant):
        return ending
    if isinstance(variant, SolutionVariant) and (ending := variant.needs.unmet_by(machine)):
        return ending
    if reason := in_the_machine(variant, machine) or _in_the_case(variant, case, machine):
        return Skipped(reason)
    if variant.autotunes and not is_named and not case.is_among(config.autotune_shapes):
        return Skipped(
            "Autotuning is slow, so it runs only at autotune_shapes; name it in variants= to run it at every shape."
        )
    return None


def too_slow_in_half(case: Case, config: Config, ceilings: Ceilings | None) -> Ending | None:
    """Ends a case whose products would take too long, on a device that is slow at the model's half type.

    Every variant there has the library's GEMM. The time is projected from that GEMM's measured rate.
    """
    if not (ceilings and case.outline and ceilings.is_slow_in(case.model_type)):
        return None
    seconds = sum(gemm.flops for gemm in case.outline.gemms) / ceilings.flops_per_s[case.model_type]
    limit_s = config.timing.max_call_s
    if seconds <= limit_s:
        return None
    return Skipped(
        f"This device multiplies slowly in {case.model_type}, so a call would take about {seconds:.2g} s; "
        f"use smaller sizes, or raise timing.max_call_s from {limit_s:g}."
    )
