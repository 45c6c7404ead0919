"""A variant set up on one model and one input, ready to call."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from fuselab.variants import Variant
from fuselab.workers import watch

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16}


class Instance:
    """It has buffers of its own. With `share` it uses the given parameters and input themselves, if their type fits."""

    def __init__(self, variant: Variant, model: nn.Module, x: Tensor, *, share: bool = False) -> None:
        dtype = DTYPES[variant.precision]
        share = share and dtype == x.dtype
        self.variant = variant
        self.model = copy.deepcopy(model, {id(p): p for p in model.parameters() if share}).to(dtype)
        self.x = x.to(dtype, copy=not share)
        self.called = False
        with watch.building(variant.name):
            self.forward = resolve_name(variant.make)(self.model, **variant.options)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Wraps one call. A GPU reports a fault only when it is waited for, so the wait belongs inside."""
        guard = watch.building if self.variant.compiles and not self.called else watch.calling
        with guard(self.variant.name):
            yield
            if self.x.is_cuda:
                torch.cuda.synchronize()
        self.called = True

    def __call__(self) -> Tensor:
        with self.watched():
            return self.forward(self.x)
