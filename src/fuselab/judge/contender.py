"""The thing that is judged, and one instance of it that is ready to call."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fuselab.judge.derived import derived
from fuselab.judge.local_rig import LocalRig
from fuselab.judge.passes import Parameters, Results, outputs_of
from fuselab.judge.policy import Trial
from fuselab.judge.probes import Repeated
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.trials import set_up
from fuselab.pytorch.flags import Flags, use_tf32
from fuselab.pytorch.layout import overwrite
from fuselab.pytorch.state import copy_of, state_of
from fuselab.pytorch.tensors import DTYPES, copy_inputs, leaves
from fuselab.verdicts import Precision, Result
from fuselab.verdicts.endings import Halt, Refusal, first_line


@dataclass(frozen=True, kw_only=True)
class Contender:
    """One way to compute a subject. A subclass can watch its calls, or make its instances in another way."""

    name: str
    precision: Precision = "fp32"  # the accuracy class that it runs and is judged in
    make: Callable[[nn.Module], Callable[..., Any]] | None = None  # given a copy of the reference; None is that copy
    # torch.compile bypasses the fill of new memory with NaN, and under it would compile another program.
    takes_poison: bool = True

    def instance(self, setup: Setup, *, share: bool = False) -> "Instance":
        """Sets it up on a trial. With `share` it uses the setup's own parameters and inputs, if their type fits."""
        return Instance(self, setup, share=share)

    def rig(self, subject: Subject, trial: Trial) -> LocalRig:
        """Sets a new instance up on a trial."""
        setup = set_up(subject, trial)
        setup = setup.with_inputs(derived(subject, trial, setup.inputs))
        is_too_large_to_copy = isinstance(trial.variation, Repeated)
        return LocalRig(self.instance(setup, share=is_too_large_to_copy), trial, setup)

    @contextmanager
    def forgiving(self, device: str) -> Iterator[None]:
        """Raises a `Refusal` for an exception within it. A fault of the GPU is none: it has ended the GPU's use."""
        try:
            yield
        except Halt:
            raise
        except Exception as error:
            if device != "cpu":
                torch.cuda.synchronize(device)
            self.forgive()
            raise Refusal(first_line(error)) from error

    def building(self) -> AbstractContextManager[object]:
        """Is held while `make` runs."""
        return nullcontext()

    def calling(self, *, first: bool, timed: bool) -> AbstractContextManager[object]:
        """Is held during each call of an instance. Within a `timed` one it must add no work."""
        return nullcontext()

    def building_s(self) -> float:
        """The time that the call which is under way has spent in a compiler, as far as that is known."""
        return 0.0

    def forgive(self) -> None:
        """Is called when the judge has caught an exception from a call, and holds it against nobody."""


class Instance:
    """A contender on one trial, with buffers and global flags of its own."""

    model: nn.Module
    forward: Callable[..., Any]
    trained: Parameters  # the parameters that may get a gradient

    def __init__(self, contender: Contender, setup: Setup, *, share: bool = False) -> None:
        self.contender = contender
        self.flags = Flags()
        self._passes = setup.subject.passes
        self.calls = 0
        self.fastest_s = 0.0
        devices = (x.device for x in leaves((setup.inputs, state_of(setup.model))))
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        if contender.precision == "tf32":
            with self.flags.applied():
                use_tf32(True)
        # What its inputs and parameters are converted to, unless the subject is in its class already.
        self.dtype = None if contender.precision == setup.subject.precision else DTYPES.get(contender.precision)
        self.inputs = setup.inputs if share and not self.dtype else copy_inputs(setup.inputs, self.dtype)
        dense = [x for x in leaves(self.inputs) if x.layout == torch.strided]
        self._layouts = [(x, x.shape, x.stride(), x.storage_offset()) for x in dense]
        self.build(setup, share)

    def build(self, setup: Setup, share: bool) -> None:
        """Sets `model`, `forward` and `trained`."""
        self.model = copy_of(setup.model, self.dtype, share=share)
        self.trained = dict(self.model.named_parameters())
        with self.contender.building():
            self.forward = self.contender.make(self.model) if self.contender.make else self.model

    def state(self) -> dict[str, Tensor]:
        """Its tensors by the reference's names. They are looked up afresh, since a call may replace them."""
        return state_of(self.model)

    def buffers(self, setup: Setup) -> Results:
        """Its counterparts of the reference's buffers."""
        names = [name for name, _ in setup.model.named_buffers()]
        state = self.state() if names else {}
        return {Result(name, "buffer"): state[name] for name in names if name in state}

    def parameters(self) -> dict[str, Tensor]:
        """The parameters that a call must leave alone, by the reference's names."""
        return dict(self.model.named_parameters())

    def _restore_layouts(self) -> None:
        """Undoes a call's reshaping of an input in place, as with `unsqueeze_`."""
        for x, shape, strides, offset in self._layouts:
            if x.shape != shape or x.stride() != strides:
                x.data = x.data.as_strided(shape, strides, offset)

    def restore(self, setup: Setup) -> None:
        """Resets the inputs, and the buffers and attributes that a call may change, to the setup's.

        It writes into the same memory and bypasses torch's version counters, so only the values show the change.
        """
        self._restore_layouts()
        for mine, theirs in zip(leaves(self.inputs), leaves(setup.inputs), strict=True):
            overwrite(mine, theirs)
        given = {name: tensor for name, tensor in state_of(setup.model).items() if not isinstance(tensor, nn.Parameter)}
        state = self.state() if given else {}
        for name, tensor in given.items():
            if name in state:
                overwrite(state[name], tensor)

    def wait(self) -> None:
        """Waits until its device is idle."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @contextmanager
    def watched(self, *, timed: bool = False) -> Iterator[None]:
        """Wraps one use of `call`. A GPU reports a fault only when it is waited for, so the wait is inside."""
        self._restore_layouts()
        start = time.monotonic()
        with self.contender.calling(first=not self.calls, timed=timed), self.flags.applied():
            yield
            self.wait()
            elapsed_s = max(0.0, time.monotonic() - start - self.contender.building_s())
        self.fastest_s = min(self.fastest_s, elapsed_s) if self.calls else elapsed_s
        self.calls += 1

    def call(self) -> Any:
        """Makes a bare call."""
        return self._passes.run(self.forward, self.inputs, self.trained)

    def named(self, returned: Any) -> Results:
        """Names what a call returned, and gives it the reference's layout."""
        return outputs_of(returned)

    def __call__(self, around: AbstractContextManager[object] | None = None) -> Any:
        """Makes a watched call, within `around` if that is given."""
        with self.watched(), around or nullcontext():
            return self.call()
