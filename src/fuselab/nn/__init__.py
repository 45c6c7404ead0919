"""Runs your own fp32 models on the tuned kernels. See docs/nn.md."""

from fuselab.nn.explaining import explain
from fuselab.nn.layers import Linear, LinearScaleBatchNorm, LinearSigmoidResidual, accelerate, restore
from fuselab.nn.switch import disable, enable

__all__ = [
    "Linear", "LinearScaleBatchNorm", "LinearSigmoidResidual", "accelerate", "disable", "enable", "explain", "restore"
]  # fmt: skip
