"""Computes a trial's truth: the reference's results in float64, with their limits."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from fuselab.judge import choices, steps
from fuselab.judge.distance import CASUAL_TOLERANCE, Distance, distance, identical
from fuselab.judge.limits import MULTIPLE, ROUNDOFF, Errors, Plain, distances, limits_of, run_eager
from fuselab.judge.passes import Results
from fuselab.judge.policy import Policy, Trial
from fuselab.judge.storage import keep_all
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.trials import has_one_input, set_up, survey_of
from fuselab.judge.truth import KeptResults, Truth
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts import LimitAmongTies, Precision, Result
from fuselab.verdicts.endings import Halt, Unjudged


def _left_domain(trial: Trial, tensors: KeptResults, first: Truth) -> bool:
    """True if the trial's input is one that the model is not meant for.

    Values that are not finite may belong to the model, as with a mask or a NaN in its input. New ones do not.
    """
    for result, given in first.outputs.items():
        now = tensors[result]
        has_more_nans = trial.is_shifted and now.nans > given.nans  # a mere second draw may mask more rows by chance
        if (given.finite and not now.finite) or has_more_nans:
            return True
    return False


def _require_meaningful(setup: Setup, trial: Trial, tensors: KeptResults, first: Truth | None) -> None:
    """Halts unless the float64 results say something that a contender could get wrong."""
    outputs = [kept for result, kept in tensors.items() if result.is_output]
    if not outputs:
        raise Halt(Unjudged("The reference returns no tensor."))
    # A NaN in the input may reach every output, and then the trials that replace it tell right from wrong.
    has_meaning = any(kept.has_finite_value for kept in outputs) or any(x.isnan().any() for x in leaves(setup.inputs))
    if not has_meaning or (first and _left_domain(trial, tensors, first)):
        raise Halt(Unjudged("The reference's output is not finite."))


def _is_random(setup: Setup, plain: Plain) -> bool:
    """True if two calls of the reference differ by more than the order of atomic additions can explain."""
    precision = setup.subject.precision
    tolerance = max(CASUAL_TOLERANCE, MULTIPLE * ROUNDOFF[precision])
    outputs = [result for result in plain.distances if result.is_output]
    if not any(plain.distances[result].error.element > tolerance for result in outputs):
        return False

    def differ(one: Results, other: Results) -> bool:
        return any(distance(one[result], other[result]).error.element > tolerance for result in outputs)

    if not differ(run_eager(setup, precision)[0], run_eager(setup, precision)[0]):
        return False
    # In a half type, the order of many additions to one place can show. In float64 it cannot.
    return differ(steps.run_in_float64(setup), steps.run_in_float64(setup))


def _differs(results: Results, plain: Plain, first: Truth) -> bool:
    """True if an output differs from that on the first trial by clearly more than its own rounding error."""
    for result, kept in first.outputs.items():
        if kept.shape != results[result].shape:
            return True
        if distance(results[result], kept).max_abs_error > 2 * MULTIPLE * plain.distances[result].max_abs_error:
            return True
    return False


def _among_ties(limits: Errors, other_choices: Mapping[Result, Distance]) -> Errors:
    """Adds to each limit how far float64's own choices take that result, where they come near the limit."""
    found = dict(limits)
    for result, other in other_choices.items():
        limit, reach = limits[result], MULTIPLE * other.error.norm
        if MULTIPLE * other.error.element > limit.element:
            found[result] = LimitAmongTies(limit.norm, limit.element, settled_otherwise=max(limit.norm, reach))
    return found


@torch.no_grad()
def compute_truth(
    subject: Subject,
    trial: Trial,
    first: Truth | None = None,
    *,
    policy: Policy,
    precisions: Collection[Precision],
    folder: Path | None = None,
) -> Truth:
    """Computes one trial's truth, and keeps it in `folder` or in memory. It halts if the trial has none.

    `first` is the truth of the timed trial, and `precisions` are the classes that contenders will run in.
    """
    survey = survey_of(subject, eval_mode=trial.eval_mode)  # now, while no other tensors are held
    given = set_up(subject, trial)
    follows_choices = subject.states_its_types and survey.has_top_k and not trial.is_shifted
    setup = choices.following(given) if follows_choices else given
    # Each of these tensors may be as large as the device allows, so none is held longer than it is needed.
    exact = steps.run_in_float64(setup)
    tensors = keep_all(exact, folder)
    _require_meaningful(setup, trial, tensors, first)
    exact = {result: tensor.to(getattr(torch, tensors[result].dtype)) for result, tensor in exact.items()}

    results, inputs_after = run_eager(setup, subject.precision)
    changes_inputs = not all(map(identical, inputs_after, leaves(setup.inputs)))
    del inputs_after
    plain = Plain(distances(results, exact), {result: str(tensor.dtype) for result, tensor in results.items()})
    differs = False
    if policy.refuses_constant and first is not None:
        differs = _differs(results, plain, first) or has_one_input(subject)
    outputs = [tensor for result, tensor in results.items() if result.role != "buffer"]
    moved = sum(x.numel() * x.itemsize for x in leaves((setup.inputs, outputs)))
    del results, outputs

    is_random = first is None and trial.probe is None and policy.refuses_random and _is_random(setup, plain)
    limits = limits_of(setup, trial, policy, precisions, exact, plain)
    if follows_choices:
        other_choices = distances(steps.run_in_float64(given), exact)
        limits = {precision: _among_ties(own, other_choices) for precision, own in limits.items()}
    return Truth(
        trial=trial,
        tensors=tensors,
        folder=folder,
        dtypes=dict(plain.dtypes),
        random=is_random,
        limits=limits,
        changes_inputs=changes_inputs,
        differs_from_first=differs,
        flops=survey_of(setup.subject, eval_mode=trial.eval_mode).flops,
        bytes=moved,
    )
