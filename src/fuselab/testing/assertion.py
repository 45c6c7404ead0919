"""Judges a kernel in the caller's process: its outputs, its gradients, and then the probes."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch

from fuselab.diagnosis import cause as causes
from fuselab.diagnosis import divergence
from fuselab.judge import judging, probing
from fuselab.judge.contender import Contender
from fuselab.judge.float64 import compute_truth
from fuselab.judge.policy import EVAL, SECOND, TIMED, Policy
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.training import in_training
from fuselab.judge.trials import set_up, trials_for
from fuselab.judge.truth import Truth, WrongResult, collect_truths
from fuselab.pytorch.flags import Flags, use_tf32
from fuselab.testing import given
from fuselab.testing.outcomes import Passed, WrongKernel
from fuselab.verdicts import Precision, endings, fold, wording
from fuselab.verdicts import findings as found
from fuselab.verdicts.probes import DEFAULT_PROBES, Probe, ProbeFailed, ProbesAreBinding, chosen_probes

GIVEN = replace(TIMED, name="given")
RESCALED = replace(SECOND, name="rescaled")
# A kernel may refuse any other values, so those are left to the probes.
FOR_FUNCTIONS = Policy(trials=(GIVEN, RESCALED), small_trials=(), refuses_constant=False, holds_wide_results=False)
FOR_MODULES = replace(FOR_FUNCTIONS, trials=(GIVEN, RESCALED, replace(EVAL, name="eval mode", signed=False)))


@contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    """Gives the judge the state that it expects, and the caller's back afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        Flags().applied(),
        _forked_generators(gpus),
        torch.cuda.device(device if gpus else -1),
        warnings.catch_warnings(action="ignore"),  # the probes provoke them
    ):
        use_tf32(False)
        torch.set_grad_enabled(False)
        yield


@contextmanager
def _forked_generators(gpus: Sequence[torch.device]) -> Iterator[None]:
    """As `torch.random.fork_rng`, which does not restore the state after an exception in every release."""
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            with suppress(torch.AcceleratorError):  # a kernel has ended this process's use of the GPU
                generator.set_state(state)


@dataclass
class _Test:
    """One call of `assert_correct`. Each stage raises as soon as it finds a fault."""

    contender: Contender
    searches: bool  # for the cause
    findings: list[found.Finding] = field(default_factory=list)

    def _truths(self, subject: Subject, policy: Policy) -> Sequence[Truth]:
        compute = partial(compute_truth, subject, policy=policy, precisions=[subject.precision])
        try:
            return collect_truths(trials_for(subject, policy), compute, policy).found
        except endings.Halt as halt:
            raise ValueError(wording.of_ending(halt.ending)) from None

    def _explained(self, subject: Subject, wrong: WrongResult, truths: Sequence[Truth]) -> list[found.Finding]:
        """Searches for the cause of a wrong result, and failing that for its place."""
        searched = causes.search(subject, wrong, truths)
        if not searched.needs_a_place:
            return [searched]
        place = divergence.find(subject, self.contender, wrong.truth.trial, searched.check)
        return [searched, place] if place else [searched]

    def judge(self, subject: Subject, policy: Policy) -> Truth:
        """Judges the kernel on the policy's trials, and returns the truth of the given input."""
        truths = self._truths(subject, policy)
        findings, wrong = judging.judge(subject, self.contender, truths, policy)
        if wrong and self.searches:
            findings += self._explained(subject, wrong, truths)
        self.findings += findings
        verdict = fold.verdict_of(self.findings)
        if verdict.status == "unjudged":
            raise ValueError(verdict.cause)
        if verdict.status != "correct":
            failed = fold.first(found.FailedTrial, findings)
            trial = next((truth.trial for truth in truths if failed and truth.trial.name == failed.trial), GIVEN)
            raise WrongKernel.of(verdict, set_up(subject, trial))
        return truths[0]

    def probe(self, subject: Subject, policy: Policy, first: Truth, probes: Collection[Probe]) -> None:
        """Tries the probes. `first` is the truth of the given input."""
        for trial in probing.probe_trials(subject, probes):
            truth = probing.probe_truth(subject, trial, first, policy=policy, precision=subject.precision)
            if isinstance(truth, Truth):
                self._try(subject, truth)
            else:
                self.findings.append(truth)

    def _fail(self, failed: ProbeFailed, setup: Setup) -> WrongKernel:
        return WrongKernel.of(fold.verdict_of([*self.findings, failed, ProbesAreBinding()]), setup)

    def _try(self, subject: Subject, truth: Truth) -> None:
        # After a fault of the GPU no tensor can be made on it, so the input that is shown is made first.
        shown = set_up(subject, truth.trial) if subject.back_end == "cuda" else None
        try:
            (finding,), wrong = probing.try_probe(subject, self.contender, truth)
        except torch.AcceleratorError as error:
            crash = ProbeFailed(truth.trial.label, endings.Crashed(endings.first_line(error)))
            raise self._fail(crash, shown or set_up(subject, truth.trial)) from error
        if not isinstance(finding, ProbeFailed):
            self.findings.append(finding)
            return
        if wrong and self.searches:
            finding = replace(finding, searched=causes.search(subject, wrong, [truth]))
        raise self._fail(finding, shown or set_up(subject, truth.trial))


def _training_step(subject: Subject, backward: bool | Literal["auto"]) -> Subject | None:
    """The subject with its backward pass, if that is to be judged."""
    if backward not in (True, False, "auto"):
        raise ValueError(f"backward must be True, False or 'auto', and is {backward!r}")
    if not backward:
        return None
    training = in_training(subject, unmarked_inputs=backward is True)
    if backward is True and not training:
        raise ValueError("backward=True, but no input or parameter of the reference can have a gradient")
    return training


def assert_correct(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: given.Inputs,
    *,
    precision: Precision | None = None,
    probes: Collection[Probe] | Probe | Literal["all"] = DEFAULT_PROBES,
    backward: bool | Literal["auto"] = "auto",
    cause: bool = True,
    seed: int = 0,
) -> Passed:
    """Asserts that a kernel computes what a reference does, in its outputs and its gradients.

    The truth is the reference in float64, and the limits are derived from it. A wrong kernel raises `WrongKernel`, an
    AssertionError. An exception that the kernel or the reference raises on the given inputs is passed on.

    Args:
        kernel: A function or a module. If it and the reference are both modules, it gets the reference's weights.
        reference: The same computation in plain PyTorch.
        inputs: A tuple of arguments, or a dict of keywords. They are not changed.
        precision: The accuracy class: fp32, tf32, fp16 or bf16. By default that of the least accurate input.
        probes: The kinds of other inputs to try, or "all".
        backward: "auto" judges the gradient of each input and parameter that requires one. True also judges those of
            the inputs if none does, and False judges none.
        cause: Whether to search for the mistake behind a wrong result.
        seed: Of the upstream gradients, and of the values that constant weights are given.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    subject = given.subject_of(kernel, reference, inputs, precision, seed)
    wanted = chosen_probes(probes)
    policy = FOR_MODULES if given.are_modules(kernel, reference) else FOR_FUNCTIONS
    test = _Test(given.contender_of(kernel, reference, subject.precision), searches=cause)
    try:
        with _leaving_no_trace(torch.device(subject.device)):
            if training := _training_step(subject, backward):
                # A kernel may take another path when nothing needs a gradient, so that is judged too.
                test.judge(
                    subject, replace(policy, trials=(replace(GIVEN, name="given (no_grad)"),), experiments=False)
                )
            first = test.judge(training or subject, policy)
            test.probe(training or subject, policy, first, wanted)
    except WrongKernel as error:
        raise error.with_traceback(None) from error.__cause__
    verdict = fold.verdict_of(test.findings)
    return Passed(subject.precision, verdict.checks, verdict.probes)
