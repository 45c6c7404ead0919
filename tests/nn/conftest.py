import pytest
import torch
from torch import nn

import fuselab.nn
from fuselab import models

PAIRS = {
    "linear": (nn.Linear, fuselab.nn.Linear),
    "sigmoid": (models.SigmoidResidual, fuselab.nn.LinearSigmoidResidual),
    "batchnorm": (models.ScaleBatchNorm, fuselab.nn.LinearScaleBatchNorm),
}


@pytest.fixture(autouse=True)
def no_setting_of_the_users(monkeypatch):
    monkeypatch.delenv("FUSELAB_KERNELS", raising=False)


@pytest.fixture
def our_kernels(monkeypatch):
    """They run at every shape, so that small tests reach them on any machine."""
    torch.manual_seed(0)
    monkeypatch.setenv("FUSELAB_KERNELS", "always")


@pytest.fixture(params=PAIRS)
def pair(request, device, our_kernels):
    """A plain layer and ours, with the same state."""
    plain, ours = (kind(72, 40).to(device) for kind in PAIRS[request.param])
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(plain.state_dict())
    return plain, ours


@pytest.fixture
def x(device, our_kernels):
    return torch.randn(150, 72, device=device)
