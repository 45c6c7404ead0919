"""Contenders that are models of their own, whose tensors stand for the reference's under other names and layouts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fuselab.judge.contender import Instance
from fuselab.judge.matching import Pair, Slot
from fuselab.judge.passes import Backpropagated, Results, outputs_of
from fuselab.judge.subject import Setup
from fuselab.pytorch.state import state_of

COUNTER = "num_batches_tracked"  # BatchNorm's. It is neither paired nor judged, since few kernels keep it


def laid_out(value: Tensor, pair: Pair, shape: torch.Size) -> Tensor:
    """Turns one tensor of a pair into the layout of the other, which has that shape."""
    return (value.squeeze().t() if pair.transposed else value).reshape(shape)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Describes each of a model's tensors for `matching.match`."""
    owners = {prefix: type(module) for prefix, module in model.named_modules()}
    found = {}
    for name, tensor in state_of(model).items():
        owner = owners.get(name.rpartition(".")[0], object)
        if not name.endswith(COUNTER):
            found[name] = Slot(tuple(tensor.shape), owner.__name__ if owner.__module__.startswith("torch.") else "")
    return found


class PairedInstance(Instance):
    """An instance whose `build` makes a model of its own, and then calls `adopt`."""

    def adopt(self, model: nn.Module, pairs: Mapping[str, Pair], setup: Setup) -> None:
        """Takes the model, with its partner for each tensor of the reference's."""
        self.model, self._pairs = model, pairs
        given = state_of(setup.model)
        own = state_of(model)
        self._shapes = {name: tensor.shape for name, tensor in given.items()}
        self._parameter_names = {name for name, tensor in given.items() if isinstance(tensor, nn.Parameter)}
        self.trained = {name: own[pair.own] for name, pair in pairs.items() if name in self._parameter_names}

    def state(self) -> dict[str, Tensor]:
        """Its counterparts of the reference's buffers and attributes, as views in the reference's layout."""
        own = state_of(self.model)
        found = {}
        for name, pair in self._pairs.items():
            fits = pair.own in own and own[pair.own].numel() == self._shapes[name].numel()
            if fits and name not in self._parameter_names:
                found[name] = laid_out(own[pair.own], pair, self._shapes[name])
        return found

    def restore(self, setup: Setup) -> None:
        super().restore(setup)
        for name, count in self.model.named_buffers():
            if name.endswith(COUNTER):
                count.data.zero_()

    def parameters(self) -> dict[str, Tensor]:
        """No parameter must be left alone, since it may repack them. Real damage shows in the calls that follow."""
        return {}

    def named(self, returned: Any) -> Results:
        if not isinstance(returned, Backpropagated):
            return outputs_of(returned)
        gradients = {
            name: laid_out(gradient, self._pairs[name], self._shapes[name]) if name in self.trained else gradient
            for name, gradient in returned.gradients.items()
        }
        return outputs_of(returned._replace(gradients=gradients))
