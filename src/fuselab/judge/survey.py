"""Calls a reference once, and notes what the limits, the trials and the probes need to know of it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fuselab.judge import choices, steps
from fuselab.judge.counting import Counter
from fuselab.judge.subject import Setup
from fuselab.pytorch.flags import without_compiling
from fuselab.pytorch.layout import may_overlap
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves, share_memory

LOSSES_WITH_LABELS = ("cross_entropy", "nll_loss")
COMPARISONS = ("eq", "ne")
SOFTMAXES = ("softmax", "log_softmax", "logsumexp", "cross_entropy")
ATTENTION = "scaled_dot_product_attention"
IGNORE_INDEX = -100  # PyTorch's default


@dataclass
class Survey:
    """What one call of a reference shows. An input is given as its place among all the input tensors."""

    elements: int = 0  # of its largest tensor, or of its inputs and weights together
    flops: int = 0
    longest_sum: int = 0
    longest_batch_sum: int = 0
    first_weights: list[str] = field(default_factory=list)  # of the Linear layers that read the first input itself
    has_kinks: bool = False  # its gradient jumps somewhere, as at a ReLU or a maximum
    ignored_labels: set[int] = field(default_factory=set)  # the values that it treats as no label
    scores: set[int] = field(default_factory=set)  # the inputs that it takes a softmax of
    has_softmax: bool = False
    has_top_k: bool = False
    competing: set[int] = field(default_factory=set)  # the inputs among whose values it picks an extreme


class _Surveyor:
    def __init__(self, setup: Setup) -> None:
        self.survey = Survey()
        self.counter = Counter()
        self.inputs = leaves(setup.inputs)
        self.first = setup.inputs[0] if setup.inputs else None
        self.names = {id(tensor): name for name, tensor in state_of(setup.model).items()}

    def _places(self, operand: Tensor) -> set[int]:
        """The inputs of which a tensor is a view."""
        return {place for place, x in enumerate(self.inputs) if share_memory(x, operand)}

    def _note_linear(self, step: steps.Step) -> None:
        operands = dict(zip(("input", "weight"), step.args, strict=False)) | step.kwargs
        x = operands["input"]
        weight = self.names.get(id(operands["weight"]))
        reads_first = isinstance(self.first, Tensor) and x.is_set_to(self.first) and not may_overlap(x)
        if reads_first and weight and weight not in self.survey.first_weights:
            self.survey.first_weights.append(weight)

    def _note_labels(self, step: steps.Step, operands: list[Tensor]) -> None:
        if step.name in LOSSES_WITH_LABELS:
            self.survey.ignored_labels.add(step.kwargs.get("ignore_index", IGNORE_INDEX))
        elif step.name in COMPARISONS and not operands[0].is_floating_point():
            self.survey.ignored_labels |= {value for value in step.args if isinstance(value, int) and value < 0}

    def take(self, step: steps.Step) -> Any:
        result = step()
        operands = leaves((step.args, step.kwargs))
        if not operands:
            return result
        if isinstance(result, Tensor):
            self.counter.count_as_one_loop(step.name, operands, result)
        if step.name == "linear":
            self._note_linear(step)
        self._note_labels(step, operands)
        self.survey.has_top_k |= step.name == choices.CHOICE
        self.survey.has_kinks |= step.has_kink
        self.survey.has_softmax |= step.name in (*SOFTMAXES, ATTENTION)
        if step.name in SOFTMAXES:
            self.survey.scores |= self._places(operands[0])
        if step.picks_an_extreme and all(map(self._places, operands)):
            self.survey.competing.update(*map(self._places, operands))
        return result


def take_survey(setup: Setup) -> Survey:
    """Calls the setup's model, which may change it."""
    surveyor = _Surveyor(setup)
    with without_compiling(), surveyor.counter:
        steps.call(setup, surveyor.take)
    survey, counter = surveyor.survey, surveyor.counter
    survey.elements = max(counter.largest, setup.subject.elements)
    survey.flops = counter.flops
    survey.longest_sum, survey.longest_batch_sum = counter.longest_sum, counter.longest_batch_sum
    return survey


def largest_score(setup: Setup) -> float:
    """Calls the setup's model, and returns about the largest value that it takes a softmax of."""
    found = [0.0]

    def take(step: steps.Step) -> Any:
        operands = [x.detach() for x in leaves((step.args, step.kwargs))]
        if step.name in SOFTMAXES and operands[0].numel():
            found.append(operands[0].max().item())
        elif step.name == ATTENTION:
            query, key = (x.float().norm(dim=-1).max().item() for x in operands[:2])
            found.append(query * key * (step.kwargs.get("scale") or operands[0].shape[-1] ** -0.5))
        return step()

    steps.call(setup, take)
    return max(found)
