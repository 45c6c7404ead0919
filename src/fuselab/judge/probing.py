"""Lists a subject's probes, computes their truths, and tries a contender on them."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fuselab.judge.comparison import Comparison, call_and_compare, checks_of
from fuselab.judge.float64 import compute_truth
from fuselab.judge.limits import MULTIPLE, ROUNDOFF, run_eager
from fuselab.judge.passes import ForwardAndBackward, gradient_of
from fuselab.judge.policy import TIMED, Policy, Trial
from fuselab.judge.probes import Rearranged, Repeated, Tied, contents, offsets, sizes, strides
from fuselab.judge.rig import Entrant
from fuselab.judge.storage import keep_all, load
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.survey import largest_score
from fuselab.judge.trials import is_large, set_up, survey_of
from fuselab.judge.truth import ILL_CONDITIONED, Judgement, Truth, WrongResult
from fuselab.pytorch import bounds
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts import ANY_FINITE, Precision, RelativeError, Result, symptoms
from fuselab.verdicts.endings import Halt, ProcessLost, Refusal, Skipped, first_line
from fuselab.verdicts.probes import Probe, ProbeDropped, ProbeFailed, ProbePassed, ProbeRefused

MOST_KEPT_VALUES = 2**29  # in the truths of all of a subject's probes: 4 GiB
MOST_WHEN_LARGE = 3  # trials of one probe that need a truth of their own
PEAKED = 100  # from such scores on, a softmax's gradient is a difference of nearly equal terms
FINEST_TIE = 1e-5  # the least tolerance on the gradients of equal values, which may be sums themselves


def _reference_accepts(subject: Subject, trial: Trial) -> bool:
    try:
        with bounds.checked(subject.device):
            set_up(subject, trial).call()
    except Exception:
        return False
    return True


@torch.no_grad()
def probe_trials(subject: Subject, probes: Collection[Probe]) -> list[Trial]:
    """Lists the trials of those probes that there is anything to try for. Those that could crash a kernel are last."""
    setup = set_up(subject, TIMED)
    lazily: dict[Probe, Iterable[Trial]] = {
        "large_values": contents.large_values(setup, survey_of(subject)),
        "non_finite": contents.non_finite(setup),
        "masks": contents.masks(setup, survey_of(subject)),
        "sizes": sizes.trials(setup, partial(_reference_accepts, subject)),
        "strides": strides.trials(setup),
        "offsets": [offsets.TRIAL],
    }
    return [trial for probe, trials in lazily.items() if probe in probes for trial in trials]


def _spread_out(trials: Sequence[Trial], count: int) -> list[Trial]:
    """Picks that many of the trials, evenly."""
    if len(trials) <= count:
        return list(trials)
    return [trials[pick * len(trials) // count] for pick in range(count)]


def affordable(trials: Sequence[Trial], subject: Subject, policy: Policy, first: Truth) -> list[Trial | ProbeDropped]:
    """Drops the trials that would take too long, or whose truths would take too much room if all were kept."""
    costly = [trial for trial in trials if not isinstance(trial.variation, Rearranged | Repeated)]
    by_probe = {trial.probe: [other for other in costly if other.probe == trial.probe] for trial in costly}
    values = sum(math.prod(kept.shape) for kept in first.tensors.values())
    each = MOST_KEPT_VALUES // max(1, values * len(by_probe))
    if is_large(subject, policy):
        each = min(each, MOST_WHEN_LARGE)
    chosen = [trial for own in by_probe.values() for trial in _spread_out(own, each)]
    too_large = Skipped("The problem is too large for it; check a smaller size.")
    left_out = [trial for trial in costly if trial not in chosen]
    return [ProbeDropped(trial.label, too_large) if trial in left_out else trial for trial in trials]


def _with_the_same_values(subject: Subject, trial: Trial, first: Truth) -> Truth:
    """Takes the first truth for a trial that differs only in layout, if the reference agrees that it may."""
    results = run_eager(set_up(subject, trial), subject.precision)[0]
    if not all(check.passed for check in checks_of(results, first, subject.precision)):
        raise Halt(Skipped("The reference's own result depends on the layout."))
    return replace(first, trial=trial)


def _limit_on_a_probe(result: Result, limit: RelativeError, truth: Truth, first: Truth) -> RelativeError | None:
    """Returns how far off a result may be on a probe, or None if nothing can be asked of it."""
    kept = truth.tensors[result]
    if result.role == "gradient" and not kept.finite:  # where a NaN spreads to depends on the formula
        return None
    if not math.isfinite(limit.norm):
        return None
    # A result that vanishes, as the gradient of a norm over one value does, has no relative error.
    vanishes = kept.is_zero and not first.tensors[result].is_zero
    if vanishes or (limit.norm > ILL_CONDITIONED and result.role != "gradient") or limit.norm > 1:
        return ANY_FINITE
    return limit


def _with_large_scores(truth: Truth, score: float) -> Truth:
    """Allows for a kernel that keeps each row's log-sum-exp, as flash attention does, which is then rounded."""
    lost = MULTIPLE * ROUNDOFF["fp32"] * score
    if lost > ILL_CONDITIONED:
        raise Halt(Skipped("Its softmax has scores whose differences fp32 cannot hold."))

    def widened(result: Result, limit: RelativeError) -> RelativeError:
        if result.role == "gradient" and score > PEAKED and math.isfinite(limit.norm):
            return ANY_FINITE
        return RelativeError(norm=limit.norm + lost, element=limit.element + MULTIPLE * lost)

    limits = {
        precision: {result: widened(result, limit) for result, limit in given.items()}
        for precision, given in truth.limits.items()
    }
    return replace(truth, limits=limits)


def _for_a_probe(truth: Truth, first: Truth) -> Truth:
    """Keeps only as much of a truth as the reference answers well."""
    is_new = any(first.tensors[result].finite and not kept.finite for result, kept in truth.outputs.items())
    if is_new and truth.trial.probe != "non_finite":
        raise Halt(Skipped("The reference's output is not finite."))
    limits: dict[Precision, dict[Result, RelativeError]] = {}
    for precision, given in truth.limits.items():
        kept = {result: _limit_on_a_probe(result, limit, truth, first) for result, limit in given.items()}
        limits[precision] = {result: limit for result, limit in kept.items() if limit}
    return replace(truth, limits=limits)


@torch.no_grad()
def probe_truth(
    subject: Subject, trial: Trial, first: Truth, *, policy: Policy, precision: Precision, folder: Path | None = None
) -> Truth | ProbeDropped:
    """Computes the truth of one trial of a probe, or says why there is none. `first` is that of the given input."""
    policy = replace(policy, refuses_constant=False, finds_lower_class=False)
    try:
        with bounds.checked(subject.device):
            if isinstance(trial.variation, Repeated):
                return replace(first, trial=trial)
            if isinstance(trial.variation, Rearranged):
                return _with_the_same_values(subject, trial, first)
            truth = compute_truth(subject, trial, policy=policy, precisions=[precision], folder=folder)
            if trial.probe == "large_values" and survey_of(subject).has_softmax:
                truth = _with_large_scores(truth, largest_score(set_up(subject, trial)))
        return _for_a_probe(truth, first)
    except Halt as halt:
        return ProbeDropped(trial.label, halt.ending)
    except Exception as error:
        return ProbeDropped(trial.label, Skipped(f"The reference raises {first_line(error)}."))


def _unevenly_tied(change: Tied, setup: Setup, comparison: Comparison, truth: Truth) -> symptoms.LostTie | None:
    """Checks the gradients of equal values. Any split among them is right, but they must add up to the reference's."""
    passes = setup.subject.passes
    inputs = leaves(setup.inputs)
    if not (isinstance(passes, ForwardAndBackward) and passes.inputs.keys() >= set(change.places)):
        return None
    results = [gradient_of(passes.inputs[place]) for place in change.places]
    values = torch.cat([inputs[place].flatten().cpu() for place in change.places])
    actual = torch.cat([comparison.results[result].flatten().cpu().double() for result in results])
    exact = torch.cat([load(truth.tensors[result]).flatten().double() for result in results])
    tolerance = max(FINEST_TIE, MULTIPLE * MULTIPLE * ROUNDOFF[setup.subject.precision])
    for value in values.unique():
        equal = values == value
        if (actual[equal].sum() - exact[equal].sum()).abs() > tolerance * exact.norm():
            return symptoms.LostTie(results[0])
    return None


def _compared(subject: Subject, entrant: Entrant, truth: Truth) -> Comparison:
    variation = truth.trial.variation
    if isinstance(variation, Repeated):
        return offsets.compared_past(variation, subject, entrant, truth)
    comparison = call_and_compare(entrant.rig(subject, truth.trial), truth, entrant.precision, poison=True)
    if isinstance(variation, Tied) and not comparison.symptoms:
        lost = _unevenly_tied(variation, set_up(subject, truth.trial), comparison, truth)
        return comparison._replace(violation=lost)
    return comparison


def _says_enough(truth: Truth, precision: Precision) -> bool:
    """True if passing the trial shows more than that the outputs are finite."""
    return all(truth.limits[precision].get(result, ANY_FINITE) != ANY_FINITE for result in truth.outputs)


@torch.no_grad()
def try_probe(subject: Subject, entrant: Entrant, truth: Truth) -> Judgement:
    """Tries a contender on one trial of a probe, and returns one finding.

    An exception is a refusal. A fault of the GPU is none, and is raised: it has ended this process's use of the GPU.
    """
    label = truth.trial.label
    try:
        with entrant.forgiving(subject.device):
            comparison = _compared(subject, entrant, truth)
    except ProcessLost:
        raise
    except Halt as halt:
        return Judgement([ProbeDropped(label, halt.ending)])
    except Refusal as refusal:
        return Judgement([ProbeRefused(label, str(refusal))])

    if not comparison.symptoms:
        if _says_enough(truth, entrant.precision):
            return Judgement([ProbePassed(label)])
        return Judgement([ProbeDropped(label, Skipped("It is too ill-conditioned to ask more than a finite result."))])
    failed = ProbeFailed(label, comparison.symptoms[0])
    if comparison.violation or not comparison.results or truth.trial.probe == "strides":  # no search could add to it
        return Judgement([failed])
    wrong = WrongResult(truth=truth, results=keep_all(comparison.results, truth.folder), checks=comparison.checks)
    return Judgement([failed], wrong if comparison.inaccuracy else None)
