"""Makes a subject for the judge from a reference's file."""

import functools
import random
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import nn

from fuselab.formats.kernelbench import dropout
from fuselab.formats.kernelbench.executing import CALLS_DROPOUT, reference_module
from fuselab.judge.subject import Subject, seed_torch
from fuselab.pytorch.tensors import DTYPES
from fuselab.spec.cases import Case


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
        self._rates: set[float] | None = None  # of its dropout layers; known once a model has been built
        self._rate_places: list[int] = []
        self.subject = Subject(
            make_model=self._model,
            draw_inputs=lambda: as_arguments(reference_module(case).get_inputs()),
            device=case.device,
            seed=case.seed,
            reseed=seed_all,
            training=case.workload.training,
            precision=case.half_type or "fp32",
            cast_to=DTYPES.get(case.workload.precision),
            elements=case.shape.elements,
        )

    def arguments(self) -> tuple[Any, ...]:
        """Draws the arguments that a model is built with."""
        seed_all(self._case.seed)
        given = reference_module(self._case).get_init_inputs()
        return tuple(0.0 if place in self._rate_places else value for place, value in enumerate(given))

    @property
    def has_dropout(self) -> bool:
        """True if it had dropout to switch off."""
        if self._rates is None:
            self._model()
        return bool(self._rates) or vars(reference_module(self._case))[CALLS_DROPOUT]

    def _build(self) -> nn.Module:
        arguments = self.arguments()
        seed_all(self._case.seed)
        return reference_module(self._case).Model(*arguments)

    def _places_of(self, rates: Collection[float]) -> list[int]:
        """Finds the arguments that set a dropout layer's rate. Another may have that value by chance."""
        given, places = self.arguments(), []
        for place, value in enumerate(given):
            if isinstance(value, float) and value in rates:
                changed = reference_module(self._case).Model(*given[:place], value / 3, *given[place + 1 :])
                if value / 3 in dropout.rates(changed):
                    places.append(place)
        return places

    def _model(self) -> nn.Module:
        model = self._build()
        if self._rates is None:
            self._rates = dropout.rates(model) if self._case.workload.training else set()
            if self._rates:
                del model
                self._rate_places = self._places_of(self._rates)
                model = self._build()
        if self._rates:
            dropout.switch_off_layers(model)
        return model


loaded = functools.lru_cache(4)(LoadedReference)


def subject_of(case: Case) -> Subject:
    """The subject of a case. It is the same object from task to task, so what the judge knows of it is kept."""
    return loaded(case).subject
