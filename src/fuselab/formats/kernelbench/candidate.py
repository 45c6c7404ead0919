"""Makes a contender for the judge from a candidate's file."""

import ast
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fuselab.build import extensions
from fuselab.formats.kernelbench import caught_builds, dropout, executing, seeding, weights
from fuselab.formats.kernelbench.loading import loaded, seed_all
from fuselab.judge.pairing import PairedInstance
from fuselab.judge.subject import Setup, Subject
from fuselab.pytorch import private
from fuselab.pytorch.flags import Flags
from fuselab.pytorch.tensors import mapped
from fuselab.runtime import heartbeat
from fuselab.runtime.blame import OUT_OF_MEMORY
from fuselab.runtime.serving import lacks_a_variable
from fuselab.spec.cases import Case
from fuselab.spec.files import Source
from fuselab.variants import CandidateVariant
from fuselab.variants.contender import WorkerContender
from fuselab.verdicts.endings import Halt, Invalid, SetUpFailed

LONGEST_ERROR = 300
NOT_INHERITED = re.compile(r"__|ModelNew$")  # of the reference's top-level names


class _Imported(NamedTuple):
    """A candidate's file that has been run."""

    module: ModuleType
    flags: dict[str, Any]  # as the import left them


_imported: dict[tuple[Source, object], _Imported] = {}


@dataclass(frozen=True, kw_only=True)
class Candidate(WorkerContender):
    """A user's ModelNew, for the reference of one case."""

    variant: CandidateVariant
    case: Case
    seed: int = 0  # of its constructor
    takes_weights: bool = True  # otherwise it keeps those that it draws itself

    @classmethod
    def of(cls, case: Case, variant: CandidateVariant) -> "Candidate":
        """Makes the contender of a candidate in that case."""
        return cls(name=variant.name, precision=variant.precision, variant=variant, case=case)

    @property
    def source(self) -> Source:
        return self.variant.file.source

    def instance(self, setup: Setup, *, share: bool = False) -> "CandidateInstance":
        return CandidateInstance(self, setup, share=share)

    @contextlib.contextmanager
    def calling(self, *, first: bool, timed: bool) -> Iterator[None]:
        may_build = first and not timed
        recording = caught_builds.recording(self.variant.file) if may_build else contextlib.nullcontext()
        with super().calling(first=first, timed=timed), recording:
            yield

    @contextlib.contextmanager
    def setting_up(self, step: Literal["import", "construct", "move"], flags: Flags) -> Iterator[None]:
        """Wraps a step in which its code runs. An exception makes it invalid, unless more than its code is to blame."""
        with self.calling(first=True, timed=False), flags.applied():
            try:
                yield
            except Exception as error:
                said = f"{type(error).__name__}: {error}"
                environmental = isinstance(error, ModuleNotFoundError | OSError) or OUT_OF_MEMORY.search(said)
                if environmental or lacks_a_variable(error) or heartbeat.came_from_a_compiler(error):
                    raise
                raise Halt(SetUpFailed(said.splitlines()[0][:LONGEST_ERROR].rstrip("."), step)) from error

    def _run_file(self) -> ModuleType:
        """Runs it among a copy of the reference's top-level names, with dropout off if the reference's is."""
        tree = executing.candidate_tree(self.source, self.case)
        calls_dropout = dropout.switch_off_calls(ast.parse(self.source.text))
        if calls_dropout and loaded(self.case).has_dropout:
            dropout.switch_off_calls(tree)
        given = vars(executing.reference_module(self.case))
        names = {name: value for name, value in given.items() if not NOT_INHERITED.match(name)}
        return executing.run_as_module(self.source, tree, executing.sizes_in(self.source, self.case), names)

    def imported(self) -> tuple[ModuleType, Flags]:
        """Imports it, once for a process and a set of sizes. The caller must hold `extensions.building`."""
        key = self.source, executing.sizes_in(self.source, self.case)
        if key not in _imported:
            flags = Flags()
            with self.setting_up("import", flags):
                module = self._run_file()
            _imported[key] = _Imported(module, flags.values)
        module, values = _imported[key]
        if not callable(getattr(module, "ModelNew", None)):
            raise Halt(Invalid("It defines no class ModelNew."))
        return module, Flags(values)


def _keeping_the_stream(model: nn.Module, device: torch.device, *inputs: Any) -> Any:
    """Calls the model, and undoes any change of stream, or the timer's end event would be recorded on the model's."""
    stream = torch.cuda.current_stream(device)
    output = model(*inputs)
    torch.cuda.set_stream(stream)
    return output


class CandidateInstance(PairedInstance):
    """A candidate on one trial. Where the reference is cast to a half type, so is it, once it is constructed."""

    contender: Candidate

    def __call__(self, around: contextlib.AbstractContextManager[object] | None = None) -> Any:
        """Makes a watched call. For the first, unless it is profiled, it notes whether that draws random values."""
        if self.calls or private.is_profiling():
            return super().__call__(around)
        with seeding.noting_draws(self.contender.source, self.device):
            return super().__call__(around)

    def _construct(self, module: ModuleType, subject: Subject, pinned: weights.PinnedValues) -> nn.Module:
        candidate = self.contender
        with torch.device(self.device):
            arguments = mapped(torch.clone, subject.model_arguments())  # the reference may hold the same
        seed_all(candidate.seed)
        with candidate.setting_up("construct", self.flags), torch.device(self.device), pinned.applied():
            model = module.ModelNew(*arguments)
        if not isinstance(model, nn.Module):
            raise Halt(Invalid("Its ModelNew is not a torch.nn.Module."))
        return model

    def build(self, setup: Setup, share: bool) -> None:
        """Imports and constructs the candidate, gives it the reference's weights, and moves it to the device."""
        candidate = self.contender
        with extensions.building():
            module, self.flags = candidate.imported()
            construct = partial(self._construct, module, setup.subject)
            if candidate.takes_weights:
                model, self.pairing = weights.with_weights(construct, setup.model, candidate.variant.mapping)
            else:
                model = construct(weights.PinnedValues({}))
                self.pairing = weights.Pairing()
        with candidate.setting_up("move", self.flags):
            model.to(device=self.device, dtype=setup.subject.cast_to)
            model.train(setup.model.training)
        if loaded(candidate.case).has_dropout:
            dropout.switch_off_layers(model)
        self.adopt(model, self.pairing.pairs, setup)
        self.forward = partial(_keeping_the_stream, model, self.device) if self.device.type == "cuda" else model
