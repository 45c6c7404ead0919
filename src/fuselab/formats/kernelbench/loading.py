"""Makes a subject for the judge from a reference's file."""

import functools
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fuselab.formats.kernelbench import dropout
from fuselab.formats.kernelbench.executing import CALLS_DROPOUT, reference_module
from fuselab.judge.passes import ForwardAndBackward
from fuselab.judge.subject import Subject, seed_torch
from fuselab.judge.training import in_training
from fuselab.pytorch.layout import copy_with_layout
from fuselab.pytorch.tensors import DTYPES, mapped
from fuselab.runtime import passes
from fuselab.spec.cases import Case
from fuselab.verdicts.endings import Halt, Unjudged


def seed_all(seed: int) -> None:
    """Seeds every generator that a user's file is likely to use."""
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def as_arguments(given: Any) -> tuple[Any, ...]:
    """Takes what `get_inputs` returns, which may be a bare tensor, as the arguments of a call."""
    return tuple(given) if isinstance(given, list | tuple) else (given,)


class LoadedReference:
    """A reference at one shape. Its dropout is off, also in a rate among its arguments, which a kernel may use."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self.subject = Subject(
            make_model=self._model,
            model_arguments=self._arguments,
            draw_inputs=self._inputs,
            device=case.device,
            seed=case.seed,
            reseed=seed_all,
            training=case.workload.training,
            precision=case.half_type or "fp32",
            cast_to=DTYPES.get(case.workload.precision),
            elements=case.shape.elements,
            free_inputs=case.workload.free_inputs(case.shape),
            states_its_types=case.workload.states_its_types,
        )

    def _inputs(self) -> tuple[Any, ...]:
        """Draws the inputs. A file may make one on the CPU, as from NumPy."""

        def on_device(x: Tensor) -> Tensor:
            return x if x.device == torch.device(self._case.device) else copy_with_layout(x, device=self._case.device)

        return mapped(on_device, as_arguments(reference_module(self._case).get_inputs()))

    def _written_arguments(self) -> tuple[Any, ...]:
        seed_all(self._case.seed)
        return tuple(reference_module(self._case).get_init_inputs())

    def _build(self, *arguments: Any) -> nn.Module:
        seed_all(self._case.seed)
        return reference_module(self._case).Model(*arguments)

    @functools.cached_property
    def _rates(self) -> set[float]:
        """The rates of its dropout layers, if they are in use."""
        if not self._case.workload.training:
            return set()
        with torch.device(self._case.device):
            return dropout.rates(self._build(*self._written_arguments()))

    @functools.cached_property
    def _rate_places(self) -> list[int]:
        """The arguments that set a dropout layer's rate. Another may have that value by chance."""
        given = self._written_arguments()
        places = []
        for place, value in enumerate(given):
            if isinstance(value, float) and value in self._rates:
                changed = self._build(*given[:place], value / 3, *given[place + 1 :])
                if value / 3 in dropout.rates(changed):
                    places.append(place)
        return places

    def _arguments(self) -> tuple[Any, ...]:
        """Draws the arguments that a model is built with."""
        places = self._rate_places
        return tuple(0.0 if place in places else value for place, value in enumerate(self._written_arguments()))

    @property
    def has_dropout(self) -> bool:
        """True if it had dropout to switch off."""
        return bool(self._rates) or vars(reference_module(self._case))[CALLS_DROPOUT]

    def _model(self, *arguments: Any) -> nn.Module:
        has_layers = bool(self._rates)
        model = self._build(*arguments)
        if has_layers:
            dropout.switch_off_layers(model)
        return model

    @functools.cached_property
    def training_step(self) -> Subject:
        """The subject with its backward pass. It halts if there is none."""
        training = in_training(self.subject, unmarked_inputs=True)
        if not training:
            raise Halt(Unjudged("No input or parameter of the reference has a gradient."))
        assert isinstance(training.passes, ForwardAndBackward)
        return replace(training, passes=replace(training.passes, around=passes.marked))


_loaded = functools.lru_cache(4)(LoadedReference)


def loaded(case: Case) -> LoadedReference:
    """Loads a case's reference, once for its forward pass and its training step."""
    return _loaded(replace(case, backward=False))


def subject_of(case: Case) -> Subject:
    """The subject of a case. It is the same object from task to task, so what the judge knows of it is kept."""
    return loaded(case).training_step if case.backward else loaded(case).subject
