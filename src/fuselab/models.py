"""Defines the two built-in workloads as plain PyTorch models. Every variant must compute what they do."""

import torch
from torch import Tensor, nn


class SigmoidResidual(nn.Module):
    """A Linear layer whose scaled sigmoid is added to its own output."""

    def __init__(self, in_features: int, out_features: int, scaling_factor: float = 2.0) -> None:
        super().__init__()
        self.gemm = nn.Linear(in_features, out_features)
        self.scaling_factor = scaling_factor

    def forward(self, x: Tensor) -> Tensor:
        z = self.gemm(x)
        return torch.sigmoid(z) * self.scaling_factor + z


class ScaleBatchNorm(nn.Module):
    """A Linear layer, a learnt scale for each feature, and BatchNorm."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.gemm = nn.Linear(in_features, out_features)
        self.scale = nn.Parameter(torch.randn(out_features))
        self.bn = nn.BatchNorm1d(out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.gemm(x) * self.scale)
