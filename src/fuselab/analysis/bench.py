"""What a bench found beyond its scores: which run leads, why attempts fail, and which of the passes mean little.

`attempts` is always the table of `scores.attempts_of`.
"""

from dataclasses import dataclass

import pandas as pd

from fuselab.analysis import scores
from fuselab.analysis.overview import NO_VERDICT
from fuselab.analysis.scores import NOT_JUDGED, Scored
from fuselab.spec.terms import BASELINE

DECIMALS_OF_A_TIE = 9  # equal scores may have been added up in another order


def _failures(attempts: pd.DataFrame) -> pd.DataFrame:
    """Makes a line for each kind of each failed attempt."""
    failed = attempts[~attempts.status.isin(["correct", *NOT_JUDGED])]
    kinds = failed.cause_kind.astype(str).str.split("+")
    return failed.assign(kind=kinds).explode("kind").reset_index(names="variant")


def examples_by_kind(attempts: pd.DataFrame) -> pd.DataFrame:
    """Chooses the first failed attempt of each kind."""
    return _failures(attempts).drop_duplicates("kind").set_index("kind")


def failures_by_kind(attempts: pd.DataFrame) -> pd.DataFrame:
    """Counts failures: a line for each kind, the commonest first, and a column for each run.

    An attempt with several kinds counts under each.
    """
    failures = _failures(attempts)
    counts = pd.crosstab(failures.kind, failures.run)
    totals = counts.sum(axis=1).sort_values(ascending=False, kind="stable")
    return counts.loc[totals.index]


def total_failures_by_kind(attempts: pd.DataFrame) -> dict[str, int]:
    """Counts failures over all the runs, the commonest kind first."""
    return {str(kind): int(count) for kind, count in failures_by_kind(attempts).sum(axis=1).items()}


def passed_there_only(attempts: pd.DataFrame) -> pd.DataFrame:
    """Selects the attempts that KernelBench's test passes, and ours does not."""
    return attempts[attempts.passed & ~attempts.correct]


def passed_here_only(attempts: pd.DataFrame) -> pd.DataFrame:
    """Selects the correct attempts that KernelBench's test does not pass."""
    return attempts[attempts.correct & ~attempts.passed]


def without_a_verdict(attempts: pd.DataFrame) -> pd.DataFrame:
    """Selects the attempts that have a row, but were skipped or could not be judged."""
    return attempts[attempts.status.isin(NO_VERDICT)]


def without_a_kernel(attempts: pd.DataFrame) -> pd.DataFrame:
    """Selects the correct attempts that ran only PyTorch's operators."""
    return attempts[attempts.correct & (attempts.own_kernel == "no")]


def with_an_unknown_kernel(attempts: pd.DataFrame) -> pd.DataFrame:
    """Selects the correct attempts of which it is not known whether they ran a kernel of their own."""
    return attempts[attempts.correct & attempts.own_kernel.isna()]


def undecidable(table: pd.DataFrame) -> pd.DataFrame:
    """Selects a line of the flat table for each problem on which not even the reference could be judged."""
    return table[(table.variant == BASELINE) & table.status.isin(NO_VERDICT)].drop_duplicates("workload")


def not_run(attempts: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Selects the attempts that are invalid, or were skipped for a reason other than their problem's."""
    is_problems_fault = attempts.cause.isin(table.cause[table.variant == BASELINE])
    return attempts[attempts.status.isin(["invalid", "skipped"]) & ~is_problems_fault]


@dataclass(frozen=True, kw_only=True)
class RunScores:
    """One run's scores over all levels together."""

    run: str
    fast_0: float
    fast_1: float
    own_fast_0: float
    own_fast_1: float
    without_a_kernel: int  # correct attempts


def _over_all_levels(run: str, found: Scored) -> RunScores:
    attempts = found.attempts[found.attempts.run == run]
    return RunScores(
        run=run,
        fast_0=scores.fast(attempts, found.problems, threshold=0),
        fast_1=scores.fast(attempts, found.problems, threshold=1),
        own_fast_0=scores.own_fast(attempts, found.problems, threshold=0),
        own_fast_1=scores.own_fast(attempts, found.problems, threshold=1),
        without_a_kernel=len(without_a_kernel(attempts)),
    )


def best_runs(found: Scored) -> list[RunScores]:
    """Finds the runs with the highest fast_1, and among those the highest fast_0. There are several in a tie."""

    def rank(one: RunScores) -> tuple[float, float]:
        return round(one.fast_1, DECIMALS_OF_A_TIE), round(one.fast_0, DECIMALS_OF_A_TIE)

    runs = [_over_all_levels(str(run), found) for run in found.scores.run.unique()]
    highest = max(map(rank, runs))
    return [one for one in runs if rank(one) == highest]
