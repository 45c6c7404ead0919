"""The tuned kernels as layers for your own models. See docs/tuned.md."""

from fuselab.nn.layers import Linear, LinearScaleBatchNorm, LinearSigmoidResidual, accelerate

__all__ = ["Linear", "LinearScaleBatchNorm", "LinearSigmoidResidual", "accelerate"]
