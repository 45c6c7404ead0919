"""A case is a workload at a shape."""

from collections.abc import Container
from dataclasses import dataclass, field

from fuselab.judge.policy import Policy
from fuselab.spec.methods import Method
from fuselab.spec.shapes import Gemm, Shape
from fuselab.spec.workloads import Outline, Workload
from fuselab.verdicts import Precision


def row_key(workload: str, shape: Shape | str, variant: str) -> str:
    """Names a row within its sweep. It is also the path of its record."""
    return f"{workload}/{shape}/{variant}"


@dataclass(frozen=True)
class Case:
    """A workload at a shape, and how to measure it. Any process can make the same tensors from it."""

    workload: Workload
    shape: Shape
    device: str
    seed: int
    method: Method
    half_type: Precision | None = None  # if the model is in one: because it is cast to it, or as it was written
    outline: Outline | None = None  # of a user's model, once it has been exported
    backward: bool = False  # a call is a training step, and not a forward pass alone
    largest_step: int = field(default=0, compare=False)  # the elements of any operator's result, where that is known

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def most_elements(self) -> int:
        """The elements of its inputs and weights, or of its largest intermediate result if that has more."""
        return max(self.shape.elements, self.largest_step)

    @property
    def model_type(self) -> Precision:
        return self.half_type or "fp32"

    @property
    def policy(self) -> Policy:
        return self.method.policy_for(self.workload)

    def is_among(self, shapes: Container[object]) -> bool:
        """True if those shapes have its largest GEMM, or the three sizes that its file's names were set to.

        The two differ where a model derives a layer's size from such a name, as a gate does by doubling it.
        """
        values = dict(self.workload.assignments(self.shape))
        names = self.workload.size_names
        as_set = tuple(values.get(names.get(size, "")) for size in Gemm._fields)
        largest = self.shape.batch, self.shape.in_features, self.shape.out_features
        return as_set in shapes or largest in shapes

    def key_of(self, variant: str) -> str:
        """Returns the key of a variant's row in this case."""
        return row_key(self.workload.name, self.shape, variant)
