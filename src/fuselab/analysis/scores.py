"""Works out a bench's scores, for each run and level. docs/bench.md defines them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fuselab.analysis.overview import NO_VERDICT
from fuselab.store.records import Bench, Manifest

THRESHOLDS = (0, 1, 2)  # the p of each fast_p
OWN_THRESHOLDS = (0, 1)
NOT_JUDGED = (*NO_VERDICT, "missing")  # statuses of an attempt


def _over_sizes(lines: pd.DataFrame) -> pd.DataFrame:
    """Sums up the candidates' lines of the table in one line for each variant."""
    failures_first = lines.sort_values("status", key=lambda status: status == "correct", kind="stable")
    deciding = failures_first.drop_duplicates("variant").set_index("variant")
    found = deciding[["status", "cause_kind", "cause", "kernelbench"]]

    speedup = lines.speedup.where(lines.disturbed.isna())
    is_always_timed = speedup.notna().groupby(lines.variant).all()
    mean_logarithm = speedup.apply(np.log).groupby(lines.variant).mean()
    found["speedup"] = np.exp(mean_logarithm.where(is_always_timed))
    found["passed"] = (lines.kernelbench == "pass").groupby(lines.variant).all()

    lacks_a_kernel = (lines.own_kernel == "no").groupby(lines.variant).any()
    is_always_known = lines.own_kernel.notna().groupby(lines.variant).all()
    found["own_kernel"] = lacks_a_kernel.map({True: "no", False: "yes"}).where(lacks_a_kernel | is_always_known)
    found["disturbed"] = lines.disturbed.notna().groupby(lines.variant).any()
    return found


def attempts_of(table: pd.DataFrame, bench: Bench) -> pd.DataFrame:
    """Makes a line for each attempt, indexed by its variant. One that has no row yet is `missing`.

    At several sizes, an attempt has its first failure's verdict, or else the geometric mean of its speed-ups, and it
    must run a kernel of its own at each. A disturbed timing gives no speed-up.
    """
    places = {variant: bench.place_of(variant) for variant in bench.attempts}
    planned = pd.DataFrame.from_dict(places, orient="index", columns=["run", "level", "problem", "sample"])
    found = planned.join(_over_sizes(table[table.family == "candidate"]))
    return found.assign(
        status=found.status.fillna("missing"),
        correct=found.status == "correct",
        passed=found.passed.eq(True),  # these two are NaN for a missing attempt
        disturbed=found.disturbed.eq(True),
    )


def problem_counts(bench: Bench) -> dict[int, int]:
    """Counts, by level, the problems that a score is the mean over."""
    attempted = Counter(problem.level for problem in bench.problems.values())
    return {level: bench.whole_levels.get(level, attempted[level]) for level in sorted(attempted)}


def _mean_share(attempts: pd.DataFrame, counts: pd.Series, problems: int) -> float:
    """Averages, over that many problems, the share of each one's attempts for which `counts` is true."""
    shares = counts.groupby([attempts.level, attempts.problem]).mean()
    return float(shares.sum()) / problems


def fast(attempts: pd.DataFrame, problems: int, threshold: float) -> float:
    """Works out fast_p of one run's attempts. Any correct attempt has a speed-up above 0, timed or not."""
    counts = attempts.correct
    if threshold > 0:
        counts = counts & (attempts.speedup > threshold)
    return _mean_share(attempts, counts, problems)


def own_fast(attempts: pd.DataFrame, problems: int, threshold: float) -> float:
    """Works out fast_p over the attempts that ran a kernel of their own. NaN if that is known of no correct one."""
    is_known = attempts.own_kernel[attempts.correct].notna()
    if len(is_known) and not is_known.any():
        return math.nan
    with_own_kernel = attempts.assign(correct=attempts.correct & (attempts.own_kernel == "yes"))
    return fast(with_own_kernel, problems, threshold)


def fast_curve(attempts: pd.DataFrame, problems: int, thresholds: Sequence[float]) -> list[float]:
    """Works out fast_p of one run for many values of p. A correct attempt without a speed-up counts at 0 only."""
    samples_of_its_problem = attempts.groupby(["level", "problem"]).correct.transform("size")
    weights = 1 / (problems * samples_of_its_problem)
    return [float(weights[attempts.correct & ((attempts.speedup > p) | (p == 0))].sum()) for p in thresholds]


def pass_at(k: int, *, samples: int, correct: int) -> float:
    """Returns the chance that k samples, drawn without replacement, hold a correct one (Chen et al., 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _pass_at_every_k(attempts: pd.DataFrame, problems: int) -> dict[str, float]:
    """Works out pass@k of one run at one level, for each k up to the fewest samples that a problem has."""
    by_problem = [own for _, own in attempts.groupby("problem").correct]
    fewest_samples = min(map(len, by_problem), default=1)
    found = {}
    for k in range(1, fewest_samples + 1):
        chances = [pass_at(k, samples=len(own), correct=int(own.sum())) for own in by_problem]
        found[f"pass_at_{k}"] = sum(chances) / problems
    return found


def _scores_of(attempts: pd.DataFrame, problems: int, *, timed: bool) -> dict[str, Any]:
    """Works out the scores of one run at one level, in the order of their columns."""
    line: dict[str, Any] = {"problems": problems, "samples": len(attempts), "correct": int(attempts.correct.sum())}
    for p in THRESHOLDS:
        line[f"fast_{p}"] = fast(attempts, problems, p) if timed or p == 0 else math.nan
    line |= _pass_at_every_k(attempts, problems)
    speedups = attempts.speedup[attempts.correct].dropna()
    line["geomean_speedup"] = math.exp(np.log(speedups).mean()) if len(speedups) else math.nan
    line["kernelbench_fast_0"] = _mean_share(attempts, attempts.passed, problems)
    line["not_judged"] = int(attempts.status.isin(NOT_JUDGED).sum())
    for p in OWN_THRESHOLDS:
        line[f"own_fast_{p}"] = own_fast(attempts, problems, p) if timed or p == 0 else math.nan
    return line


class Scored(NamedTuple):
    """A bench's attempts and its scores."""

    attempts: pd.DataFrame  # from `attempts_of`
    scores: pd.DataFrame  # the lines of scores.csv
    problems: int  # of all levels together


def scored(table: pd.DataFrame, manifest: Manifest) -> Scored:
    """Scores a bench, given its flat table."""
    bench = manifest.its_bench
    attempts = attempts_of(table, bench)
    speedups = attempts.speedup[attempts.correct]
    # A bench that was last resumed with timed=false may have all its timings even so.
    timed = manifest.config["timed"] or bool(len(speedups) and speedups.notna().all())
    counts = problem_counts(bench)
    lines = []
    for run in bench.runs:
        for level, problems in counts.items():
            own = attempts[(attempts.run == run) & (attempts.level == level)]
            lines.append({"run": run, "level": level} | _scores_of(own, problems, timed=timed))
    widest = max(lines, key=len)  # it has every pass_at_K
    return Scored(attempts, pd.DataFrame(lines, columns=list(widest)), sum(counts.values()))
