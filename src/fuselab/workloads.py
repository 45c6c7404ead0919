"""The models under study, and the sizes at which one is run. Their torch code is in `models`."""

from dataclasses import dataclass
from typing import NamedTuple


class Shape(NamedTuple):
    batch: int
    in_features: int
    out_features: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.in_features * self.out_features

    @property
    def elements(self) -> int:
        """Of x, the weight and the output together."""
        return (self.batch + self.out_features) * self.in_features + self.batch * self.out_features


@dataclass(frozen=True)
class Workload:
    name: str
    formula: str
    model: str  # "module:class", built with (in_features, out_features)
    batch_statistics: bool = False  # it sums over the batch, and has a training and an eval mode


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("sigmoid_residual", "z = Linear(x); sigmoid(z) * 2 + z", "fuselab.models:SigmoidResidual"),
        Workload("scale_batchnorm", "BatchNorm1d(Linear(x) * scale)", "fuselab.models:ScaleBatchNorm", True),
    )
}


@dataclass(frozen=True)
class Case:
    """Everything that decides a problem's data. Any process can make the same tensors from it."""

    workload: Workload
    shape: Shape
    device: str
    seed: int
