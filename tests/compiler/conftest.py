import pytest
import torch

import emulated_cuda
from fuselab.variants import traced


@pytest.fixture(autouse=True)
def without_inductor(monkeypatch):
    """What is left to Inductor runs as it stands. The tests of a sweep compile it."""
    monkeypatch.setattr(traced, "_compiled", lambda subgraph: subgraph.module.forward)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch, tmp_path):
    """The device of tensors on which the CUDA kernels run: a GPU, or the CPU with those kernels emulated."""
    if request.param == "cuda":
        return torch.device("cuda:0")
    emulated_cuda.use_for_generated_kernels(monkeypatch, tmp_path)
    return torch.device("cpu")
