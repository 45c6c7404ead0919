"""Offers the tuned kernels as layers for your own models. See docs/nn.md."""

from fuselab.nn.layers import Linear, LinearScaleBatchNorm, LinearSigmoidResidual, accelerate, restore

__all__ = ["Linear", "LinearScaleBatchNorm", "LinearSigmoidResidual", "accelerate", "restore"]
