"""Runs each layer with room for its results but none for a workspace: short_of_memory.py DEVICE [triton].

On a GPU the workspace is the split operand. On a CPU it is the copy of a sliced x, which PyTorch reads in place.
"""

import copy
import resource
import sys
from contextlib import contextmanager

import psutil
import torch

import fuselab.nn
from fuselab.nn import compiler, dispatch
from profiled import assert_same, operators_used

MIB = 2**20


@contextmanager
def room_for(size, device):
    """Lets this process allocate only that many further bytes."""
    if device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
        yield
        torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, before[1]))
        yield
        resource.setrlimit(resource.RLIMIT_AS, before)


def check(name, ours, plain, device):
    """Prints whether PyTorch's GEMM runs with memory to spare, and then without."""
    ours(), plain()
    spare, _ = operators_used(ours), plain()
    found = []
    with room_for(64 * MIB, device):
        short = operators_used(lambda: found.append(ours()))
    assert_same(found, plain())
    print(name, *("aten::addmm" in used or "aten::mm" in used for used in (spare, short)))


def main(device):
    # Each of x and the weight takes 128 MiB on a GPU, so neither order of the operands has a small workspace.
    rows, depth, width = (256, 2**17, 256) if device == "cuda" else (2**13, 2**12, 8)
    x = torch.randn(rows, depth + 4, device=device)[:, :depth]
    if device == "cuda":
        x = x.contiguous()
    layers = {
        "Linear": fuselab.nn.Linear(depth, width),
        "LinearSigmoidResidual": fuselab.nn.LinearSigmoidResidual(depth, width),
        "LinearScaleBatchNorm": fuselab.nn.LinearScaleBatchNorm(depth, width),
    }
    with torch.no_grad():
        for name, ours in layers.items():
            plain = fuselab.nn.restore(copy.deepcopy(ours.to(device)))
            check(name, lambda: (ours(x), ours.state_dict()), lambda: (plain(x), plain.state_dict()), device)  # noqa: B023
        plain = fuselab.nn.restore(copy.deepcopy(layers["LinearSigmoidResidual"]))
        compiled = torch.compile(plain, backend=compiler.backend)
        check("back end", lambda: compiled(x), lambda: plain(x), device)

    # The gradient of the weight is small here, and its product has x as a large operand.
    tall = x.reshape(-1, 256) if device == "cuda" else x
    ours = fuselab.nn.Linear(tall.shape[1], 256 if device == "cuda" else 8, device=device)
    plain = fuselab.nn.restore(copy.deepcopy(ours))
    y, expected = ours(tall), plain(tall)
    seed = torch.randn_like(y)
    check(
        "backward",
        lambda: torch.autograd.grad(y, ours.weight, seed, retain_graph=True),
        lambda: torch.autograd.grad(expected, plain.weight, seed, retain_graph=True),
        device,
    )


if __name__ == "__main__":
    if "triton" in sys.argv:
        dispatch.libraries.nvcc_version = lambda: None
    main(sys.argv[1])
