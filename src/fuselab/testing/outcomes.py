"""What `assert_correct` returns, and what it raises."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuselab.judge.passes import Upstream
from fuselab.judge.subject import Setup
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts import Check, Precision, ProbeResult, Verdict

MOST_DESCRIBED = 6  # tensors


@dataclass(frozen=True)
class Passed:
    """What was checked of a kernel that passed. Print it for a table."""

    precision: Precision
    checks: tuple[Check, ...]  # each result's error beside its limit, on each input
    probes: tuple[ProbeResult, ...]  # the outcome of each trial of each probe

    def _probes(self, outcome: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(one.probe for one in self.probes if one.outcome == outcome))

    @property
    def passed(self) -> tuple[str, ...]:
        """The probes of which the kernel answered a trial."""
        return self._probes("passed")

    @property
    def refused(self) -> tuple[str, ...]:
        """The probes of which the kernel refused a trial."""
        return self._probes("refused")

    @property
    def dropped(self) -> tuple[str, ...]:
        """The probes of which a trial was not made, or could show nothing."""
        return self._probes("dropped")

    def __str__(self) -> str:
        width = max(len(check.tensor) for check in self.checks)
        lines = [f"Correct in {self.precision}."]
        for check in self.checks:
            errors = f"error {check.error.norm:.1e}, limit {check.limit.norm:.1e}"
            lines.append(f"  {check.tensor:{width}}  {errors}  on the {check.trial} input")
        for probe in self.passed:
            count = sum(one.probe == probe and one.outcome == "passed" for one in self.probes)
            lines.append(f"  passed   {probe}: {count} of {sum(one.probe == probe for one in self.probes)} trials")
        others = (one for one in self.probes if one.outcome != "passed")
        return "\n".join([*lines, *(f"  {one.outcome:7}  {one.probe}: {one.trial}. {one.reason}" for one in others)])


def _described(name: str, x: Tensor) -> str:
    text = f"{name}: {str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
    if not x.is_contiguous():
        text += f" with the strides {list(x.stride())}"
    return f"{text} at the offset {x.storage_offset()}" if x.storage_offset() else text


class WrongKernel(AssertionError):
    """A kernel is wrong. `inputs`, `upstream` and `weights` are what it was given, and `verdict` is what was found."""

    verdict: Verdict
    inputs: tuple[Any, ...] | dict[str, Any]
    upstream: Sequence[Tensor | None] = ()
    weights: dict[str, Tensor]

    @classmethod
    def of(cls, verdict: Verdict, setup: Setup) -> "WrongKernel":
        """Words a verdict, with the input that shows it."""
        tensors = list(zip(setup.input_names, leaves(setup.inputs), strict=True))[:MOST_DESCRIBED]
        lines = [verdict.cause, *(f"  {_described(name, x)}" for name, x in tensors)]
        if "missing_gradient" in verdict.cause_kind:
            lines.append("For a kernel that has no backward pass, give backward=False.")
        lines.append(
            f"This exception holds these as .inputs and .upstream, and seed={setup.subject.seed} repeats them."
        )

        error = cls("\n".join(lines))
        arguments = tuple(given for given in setup.inputs if not isinstance(given, Upstream))
        keywords = setup.subject.passes.keywords
        error.inputs = dict(zip(keywords, arguments, strict=True)) if keywords else arguments
        error.upstream = next((given.gradients for given in setup.inputs if isinstance(given, Upstream)), ())
        error.verdict = verdict
        error.weights = setup.model.state_dict()
        return error
