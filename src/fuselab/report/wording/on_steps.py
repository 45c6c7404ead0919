"""Labels for the steps from the naive manual GEMM to the tuned kernel, and for their evidence."""

from fuselab.analysis.steps import BytesSaved, CounterFall, ShareOfCeiling, Step, StepEvidence
from fuselab.analysis.timings import CaseTimings, products
from fuselab.report.notation import digits, size
from fuselab.report.wording.on_gaps import library_gemm
from fuselab.store.records import Machine

COUNTERS = {
    "sectors_per_request": "sectors a load request",
    "load_requests": "global load requests",
    "shared_loads": "shared-memory loads",
}
SMALL_SHARE = 0.1  # one under this gets a decimal


def change(step: Step, case: CaseTimings, machine: Machine) -> str:
    """Says what a step does differently from the one before."""
    library = library_gemm(machine)
    changes = {
        "manual_naive": "Naive GEMM, epilogue inside",
        "manual_coalesced": "Coalesce the loads" if machine.is_gpu else "Read contiguously",
        "manual_tiled": "Tile in shared memory" if machine.is_gpu else "Tile for the L1 cache",
        "manual_registers": "Tile in registers",
        "manual_tensor_cores": "Tensor cores, epilogue inside",
        "separate": f"Call {library}, unfused",
        "fused": "Fuse its epilogue" if "separate" in case.rows else f"Call {library}, then fuse",
        "tuned": "Move to the tensor cores" if machine.is_gpu else "Pack the operands, for SIMD",
    }
    return changes[step.row.variant]


def evidence(found: StepEvidence | None) -> str:
    """Words the evidence for a step, as a label."""
    match found:
        case CounterFall(counter, factor):
            return f"{digits(factor)}x fewer {COUNTERS[counter]}"
        case BytesSaved():
            return f"{size(found.bytes)} less to read and write"
        case ShareOfCeiling(row, unit, share):
            method = f"{products(row)} {row.work.unit} products, " if products(row) > 1 else ""
            decimals = 1 if share < SMALL_SHARE else 0
            return f"{method}{share:.{decimals}%} of the {unit} ceiling"
    return ""
