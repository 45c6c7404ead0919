"""Compares the results of one call with the truth."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fuselab.judge.distance import cached_distance
from fuselab.judge.passes import Results
from fuselab.judge.rig import Returned, Rig
from fuselab.judge.storage import chunks, load
from fuselab.judge.truth import Truth
from fuselab.pytorch.tensors import DTYPES
from fuselab.verdicts import Check, Precision, symptoms


class Comparison(NamedTuple):
    """One call's results, their checks, and what is wrong with them."""

    results: Results
    checks: list[Check]
    violation: symptoms.Violation | None = None
    wrong_types: Sequence[symptoms.WrongType] = ()
    inaccuracy: symptoms.Inaccuracy | None = None  # of the first result that has one

    @property
    def symptoms(self) -> list[symptoms.Symptom]:
        """All that is wrong, the gravest first."""
        return [symptom for symptom in (self.violation, *self.wrong_types, self.inaccuracy) if symptom]


def _inaccuracy(check: Check, actual: Tensor, truth: Truth) -> symptoms.Inaccuracy:
    """Describes a failed check, with the count of finite values that should not be."""
    kept = truth.tensors[check.result]
    if check.non_finite or kept.finite or actual.is_complex():
        return symptoms.Inaccuracy(check)
    missed: Counter[str] = Counter()
    for mine, theirs in zip(chunks(actual), chunks(load(kept), actual.device), strict=True):
        values = theirs[mine.isfinite().cpu() & ~theirs.isfinite()]
        counts = {"-inf": (values < 0).sum(), "+inf": (values > 0).sum(), "NaN": values.isnan().sum()}
        missed += Counter({name: int(count) for name, count in counts.items()})
    return symptoms.Inaccuracy(check, tuple(missed.items()))


def checks_of(results: Results, truth: Truth, precision: Precision) -> list[Check]:
    """Measures each result against its truth, beside its limit in that class."""
    checks = []
    for result, tensor in results.items():
        if result not in truth.limits[precision]:
            continue
        found = cached_distance(tensor, truth.tensors[result])
        check = Check(
            trial=truth.trial.name,
            tensor=result.name,
            role=result.role,
            error=found.error,
            limit=truth.limits[precision][result],
            max_abs_error=found.max_abs_error,
            non_finite=found.non_finite,
        )
        checks.append(check)
    return checks


def compare(returned: Returned, truth: Truth, precision: Precision) -> Comparison:
    """Compares what a call left with the truth, in that accuracy class."""
    if returned.incomparable:
        return Comparison({}, [], returned.incomparable)
    checks = checks_of(returned.results, truth, precision)
    failures = [check for check in checks if not check.passed]
    if missing := [check.result for check in failures if check.result in returned.missing]:  # zeros may be right
        return Comparison({}, checks, symptoms.MissingGradient(missing[0]))
    wrong_types = [
        symptoms.WrongType(result, str(tensor.dtype), truth.dtypes[result])
        for result, tensor in returned.outputs.items()
        if str(tensor.dtype) != truth.dtypes[result] and tensor.dtype != DTYPES.get(precision)
    ]
    inaccuracy = _inaccuracy(failures[0], returned.results[failures[0].result], truth) if failures else None
    return Comparison(returned.results, checks, returned.changed, wrong_types, inaccuracy)


def call_and_compare(rig: Rig, truth: Truth, precision: Precision, *, poison: bool = False) -> Comparison:
    """Calls an instance on the truth's trial. With `poison`, memory that it does not write shows."""
    return compare(rig.call(truth.order, poison=poison), truth, precision)
