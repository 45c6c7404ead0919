"""Compiles the Triton kernels without a GPU, and prints what came of each as JSON: compile_triton.py CAPABILITY...

It calls the real launchers on CPU tensors, so each kernel is specialised as a launch would specialise it.
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fuselab.build import triton_operators


class AbsentGpu:
    """Stands in for Triton's driver. Triton keeps its kernels by device, so the capability is the device's number."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, warp_size=32)


def call_the_operators() -> None:
    """Reaches every kernel and every branch of the GEMM's epilogue, of which `linear` takes none."""
    x, weight, y = torch.ones(300, 200), torch.ones(256, 200), torch.ones(300, 256)
    vector = torch.ones(256)
    triton_operators.sigmoid_residual("tuned", x, weight, vector, y, 2.0)
    triton_operators.scale_batchnorm("tuned", x, weight, None, y, *[vector] * 5, torch.tensor(0), 0.1, 1e-5, True)


def compile_for(capability: int) -> list[dict[str, object]]:
    """Returns a record of each kernel that the operators would launch on such a GPU."""
    records = []
    run = triton.JITFunction.run

    def compile_only(function: triton.JITFunction, *arguments: object, **options: object) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        records.append({"name": kernel.name, "shared_bytes": kernel.metadata.shared, "ptx": kernel.asm["ptx"]})

    triton.runtime.driver.set_active(AbsentGpu(capability))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton_operators, "capability_of", return_value=capability),
    ):
        call_the_operators()
    return records


if __name__ == "__main__":
    json.dump({capability: compile_for(int(capability)) for capability in sys.argv[1:]}, sys.stdout)
