"""Sentences on a bench: its scores in brief, and what may keep them low."""

import pandas as pd

from fuselab.analysis import bench
from fuselab.analysis.scores import NOT_JUDGED, Scored
from fuselab.report.notation import counted, listed
from fuselab.spec.terms import Benchmark
from fuselab.store.records import Bench, run_and_stem


def _best_run(found: Scored) -> list[str]:
    best, *tied = bench.best_runs(found)
    runs = found.scores.run.nunique()
    is_timed = found.scores.fast_1.notna().all()
    if tied:
        who = (
            f"{listed([one.run for one in (best, *tied)])} tie{'' if len(tied) + 1 == runs else ' for the lead'}: each"
        )
    else:
        who = f"{best.run}, the best of {runs} runs," if runs > 1 else best.run
    faster = f" and {best.fast_1:.0%} for those that also beat eager (fast_1)" if is_timed else ""
    problems = counted(found.problems, "problem")
    sentences = [f"{who} scores {best.fast_0:.0%} for correct attempts (fast_0){faster}, over {problems}."]
    if best.without_a_kernel:
        own_faster = f" and {best.own_fast_1:.0%} (own_fast_1)" if is_timed else ""
        sentences.append(
            "Counting only attempts that ran a kernel of their own, "
            f"{best.run if tied else 'it'} scores {best.own_fast_0:.0%} (own_fast_0){own_faster}."
        )
    return sentences


def _commonest(failures: dict[str, int], attempts: int) -> str:
    most = max(failures.values())
    kinds = [f"'{kind}'" for kind, count in failures.items() if count == most]
    if len(kinds) == 1:
        return f"The commonest kind of failure is {kinds[0]}, in {most:,} of {attempts:,} attempts."
    return f"The failures {listed(kinds)} are equally common, each in {most:,} of {attempts:,} attempts."


def headline(found: Scored, benchmark: Benchmark) -> list[str]:
    """Gives the answer in a few sentences, over all levels together."""
    attempts = found.attempts
    if attempts.status.isin(NOT_JUDGED).all():
        return ["No attempt could be judged, so there is no score.", *attempts.cause.dropna().mode()[:1]]
    sentences = _best_run(found)
    if failures := bench.total_failures_by_kind(attempts):
        sentences.append(_commonest(failures, len(attempts)))
    if len(passed := bench.passed_there_only(attempts)):
        unjudged = len(bench.without_a_verdict(passed))
        among = f"; {unjudged} of those it could not judge" if unjudged else ""
        sentences.append(f"{benchmark}'s test passes {counted(len(passed), 'attempt')} that fuselab does not{among}.")
    return sentences


def caveats(attempts: pd.DataFrame) -> list[str]:
    """Says why the scores may be lower than the runs deserve."""
    sentences = []
    if unjudged := len(bench.without_a_verdict(attempts)):
        sentences.append(f"{counted(unjudged, 'attempt')} could not be judged, which scores as not correct.")
    if disturbed := int(attempts.disturbed.sum()):
        sentences.append(f"{counted(disturbed, 'disturbed timing')}: correct in the scores, but with no speed-up.")
    if unknown := len(bench.with_an_unknown_kernel(attempts)):
        sentences.append(f"For {counted(unknown, 'correct attempt')} it is not known whether a kernel of its own ran.")
    return sentences


def left_out(record: Bench) -> list[str]:
    """Gives a sentence for each file that is not in the scores."""
    sentences = list(record.left_out)
    for run, stem in map(run_and_stem, record.deleted):
        sentences.append(f"{run}/{stem}: its file was deleted, so its row was set aside.")
    return sentences
