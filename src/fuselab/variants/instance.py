"""A variant set up on one problem, ready to call."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fuselab.reference.flags import Flags, use_tf32
from fuselab.reference.layout import overwrite
from fuselab.reference.tensors import DTYPES, Problem, copy_inputs, copy_of, leaves, state_of
from fuselab.runtime import heartbeat
from fuselab.variants import Variant

SLOW_S = 0.1


class Instance:
    """It has buffers of its own. With `share` it uses the given parameters and inputs, if their type fits."""

    forward: Callable[..., Any]

    def __init__(self, variant: Variant, problem: Problem, *, share: bool = False) -> None:
        self.variant, self.calls, self.flags = variant, 0, Flags()
        self.fastest_s = math.inf
        self.device = next((x.device for x in leaves((problem.inputs, state_of(problem.model)))), torch.device("cpu"))
        if variant.precision == "tf32":
            with self.flags.applied():
                use_tf32(True)
        # What its inputs and parameters are converted to, unless the problem is in its class already.
        self.dtype = None if variant.precision == problem.case.half_type else DTYPES.get(variant.precision)
        self.inputs = problem.inputs if share and not self.dtype else copy_inputs(problem.inputs, self.dtype)
        dense = [x for x in leaves(self.inputs) if x.layout == torch.strided]
        self.layouts = [(x, x.shape, x.stride(), x.storage_offset()) for x in dense]
        self.set_up(problem, share)

    @property
    def slow(self) -> bool:
        """Every call so far was, so the checks that only repeat calls make fewer."""
        return SLOW_S < self.fastest_s < math.inf

    def set_up(self, problem: Problem, share: bool) -> None:
        self.model = copy_of(problem.model, self.dtype, share=share)
        with heartbeat.building(self.variant.name):
            self.forward = self.variant.make(self.model) if self.variant.make else self.model

    def state(self) -> dict[str, Tensor]:
        """Its tensors by the plain model's names. They are looked up afresh, since a call may replace them."""
        return state_of(self.model)

    def buffers(self, problem: Problem) -> dict[str, Tensor]:
        state = self.state()
        return {name: state[name] for name, _ in problem.model.named_buffers() if name in state}

    def parameters(self) -> dict[str, Tensor]:
        """Those that a call must leave alone."""
        return dict(self.model.named_parameters())

    def _restore_layouts(self) -> None:
        """A model may reshape its input in place, as with `unsqueeze_`."""
        for x, shape, strides, offset in self.layouts:
            if x.shape != shape or x.stride() != strides:
                x.data = x.data.as_strided(shape, strides, offset)

    def restore(self, problem: Problem) -> None:
        """Resets the inputs, and the buffers and attributes that a call may change.

        It writes into the same memory and bypasses torch's version counters, so only the values show the change.
        """
        self._restore_layouts()
        state = self.state()
        given = {name: tensor for name, tensor in state_of(problem.model).items() if name in state}
        carried = [(state[name], tensor) for name, tensor in given.items() if not isinstance(tensor, nn.Parameter)]
        for mine, theirs in (*zip(leaves(self.inputs), leaves(problem.inputs), strict=True), *carried):
            overwrite(mine, theirs)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @contextmanager
    def watched(self, *, timed: bool = False) -> Iterator[None]:
        """Wraps one call. A GPU reports a fault only when it is waited for, so the wait belongs inside."""
        self._restore_layouts()
        first_compile = self.variant.compiles and not self.calls
        guard = heartbeat.building if first_compile else heartbeat.calling if timed else heartbeat.calling_or_building
        start = time.monotonic()
        with guard(self.variant.name), self.flags.applied():
            yield
            self.wait()
        self.calls, self.fastest_s = self.calls + 1, min(self.fastest_s, time.monotonic() - start)

    def call(self) -> Any:
        """A container of a candidate's own may compute as it is read, so it is read within the call."""
        output = self.forward(*self.inputs)
        return output if isinstance(output, Tensor) else tuple(leaves(output))

    def __call__(self, around: AbstractContextManager[object] | None = None) -> Any:
        with self.watched(), around or nullcontext():
            return self.call()
