"""Finds out, without a call, whether a candidate's output could depend on the random values that it draws.

A very slow candidate is spared the calls that test its pairing where this rules that out.
"""

import io
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fuselab.judge.distance import identical
from fuselab.spec.files import Source

DATA = (Tensor, np.ndarray, float, list, tuple, dict)  # the types of a file's top-level values that count as held
draws_in_a_call: set[Source] = set()  # the candidates that have done so in this process


def _generators(device: torch.device) -> bytes:
    """Reads the states of the generators that `seed_all` seeds."""
    torch_states = [torch.get_rng_state()]
    if device.type == "cuda":
        torch_states.append(torch.cuda.get_rng_state(device))
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.cat(torch_states).numpy()))


@contextmanager
def noting_draws(source: Source, device: torch.device) -> Iterator[None]:
    """Adds the candidate to `draws_in_a_call` if the block draws a random value, as a lazy layer's first call does."""
    before = _generators(device)
    yield
    if _generators(device) != before:
        draws_in_a_call.add(source)


class Holdings(NamedTuple):
    """All the values that a model holds, however deep."""

    tensors: list[Tensor]
    others: bytes


class _Lister(pickle.Pickler):
    """Pickles a model in order to compare it, and lists its tensors apart. Code stands for itself, by its identity."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return len(self.tensors)
        return id(value) if isinstance(value, type | ModuleType | CodeType) else None

    def reducer_override(self, value: Any) -> Any:
        """Reduces a function that has values of its own to those. Pickle would write only its name, or refuse it."""
        if isinstance(value, CellType):
            return list, ([value.cell_contents],)
        if isinstance(value, FunctionType) and "<" in value.__qualname__:  # a lambda, or within another function
            return list, ([value.__code__, value.__closure__, value.__defaults__, value.__kwdefaults__],)
        return NotImplemented


def holdings(model: nn.Module, file: ModuleType) -> Holdings | None:
    """Lists what a model and the top level of its file hold. None if something cannot be looked into."""
    top_level = [value for name, value in vars(file).items() if isinstance(value, DATA) and not name.startswith("__")]
    written = io.BytesIO()
    lister = _Lister(written)
    try:
        lister.dump((model, top_level))
    except Exception:  # any object may refuse in a way of its own
        return None
    return Holdings(lister.tensors, written.getvalue())


def are_alike(one: Holdings | None, other: Holdings | None) -> bool:
    """True if both are known, and have the same values."""
    if one is None or other is None:
        return False
    return one.others == other.others and all(map(identical, one.tensors, other.tensors))
