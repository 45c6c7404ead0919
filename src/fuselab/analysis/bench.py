"""What a bench found beyond its scores: why attempts fail, and which of the passes mean little."""

from typing import NamedTuple

import pandas as pd

from fuselab.analysis import scores
from fuselab.analysis.overview import NO_VERDICT
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Manifest


class Scored(NamedTuple):
    attempts: pd.DataFrame  # from `scores.samples`
    scores: pd.DataFrame
    problems: int  # of all levels together


def scored(table: pd.DataFrame, manifest: Manifest) -> Scored:
    assert manifest.bench is not None
    attempts = scores.samples(table, manifest.bench)
    lines = scores.scores(attempts, manifest.bench, manifest.config["timed"])
    return Scored(attempts, lines, sum(scores.problem_counts(manifest.bench).values()))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _failures(attempts: pd.DataFrame) -> pd.DataFrame:
    """A line for each kind of each failed attempt."""
    failed = attempts[~attempts.status.isin(["correct", "missing", *NO_VERDICT])]
    return failed.assign(kind=failed.cause_kind.astype(str).str.split("+")).explode("kind").reset_index(names="variant")


def examples_by_kind(attempts: pd.DataFrame) -> pd.DataFrame:
    return _failures(attempts).drop_duplicates("kind").set_index("kind")


def failures_by_kind(attempts: pd.DataFrame) -> pd.DataFrame:
    """A line for each kind, the commonest first, and a column for each run. An attempt may have several."""
    kinds = _failures(attempts)
    counts = pd.crosstab(kinds.kind, kinds.run)
    return counts.loc[counts.sum(axis=1).sort_values(ascending=False, kind="stable").index]


def passed_there_only(attempts: pd.DataFrame) -> pd.DataFrame:
    """By KernelBench's test and not by ours."""
    return attempts[attempts.passed & ~attempts.correct]


def passed_here_only(attempts: pd.DataFrame) -> pd.DataFrame:
    return attempts[attempts.correct & ~attempts.passed]


def without_a_kernel(attempts: pd.DataFrame) -> pd.DataFrame:
    return attempts[attempts.correct & (attempts.own_kernel == "no")]


def with_an_unknown_kernel(attempts: pd.DataFrame) -> pd.DataFrame:
    return attempts[attempts.correct & attempts.own_kernel.isna()]


def undecidable(table: pd.DataFrame) -> pd.DataFrame:
    """A line for each problem on which not even the reference could be judged."""
    return table[(table.variant == BASELINE) & table.status.isin(NO_VERDICT)].drop_duplicates("workload")


def headline(found: Scored) -> list[str]:
    """The answer in a few sentences, over all levels together."""
    attempts, timed = found.attempts, bool(found.scores.fast_1.notna().all())
    runs = {str(run): attempts[attempts.run == run] for run in found.scores.run.unique()}
    fast = {run: [scores.fast(own, found.problems, p) for p in (1, 0)] for run, own in runs.items()}
    best = max(fast, key=fast.__getitem__)
    who = f"{best}, the best of {len(runs)} runs," if len(runs) > 1 else best
    faster = f" and {fast[best][0]:.0%} for those that also beat eager (fast_1)" if timed else ""
    over = counted(found.problems, "problem")
    sentences = [f"{who} scores {fast[best][1]:.0%} for correct attempts (fast_0){faster}, over {over}."]
    if len(without_a_kernel(runs[best])):
        own_1, own_0 = (scores.own_fast(runs[best], found.problems, p) for p in (1, 0))
        own_faster = f" and {own_1:.0%} (own_fast_1)" if timed else ""
        sentences.append(
            f"Counting only attempts that ran a kernel of their own, it scores {own_0:.0%} (own_fast_0){own_faster}."
        )
    if len(kinds := failures_by_kind(attempts).sum(axis=1)):
        sentences.append(
            f"The commonest kind of failure is '{kinds.index[0]}', in {kinds.iloc[0]:,} of {len(attempts):,} attempts."
        )
    if missed := int((~passed_there_only(attempts).status.isin(NO_VERDICT)).sum()):
        sentences.append(f"KernelBench's test passes {counted(missed, 'attempt')} that fuselab does not.")
    return sentences


def caveats(attempts: pd.DataFrame) -> list[str]:
    """Why the scores may be lower than the runs deserve."""
    found = []
    if number := int(attempts.status.isin(NO_VERDICT).sum()):
        found.append(f"{counted(number, 'attempt')} could not be judged, which scores as not correct.")
    if number := int(attempts.disturbed.sum()):
        found.append(f"{counted(number, 'disturbed timing')}: correct in the scores, but with no speed-up.")
    if number := len(with_an_unknown_kernel(attempts)):
        found.append(f"For {counted(number, 'correct attempt')} it is not known whether a kernel of its own ran.")
    return found
