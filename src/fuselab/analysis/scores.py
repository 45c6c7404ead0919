"""A bench's scores, for each run and level. docs/bench.md defines them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fuselab.analysis.overview import NO_VERDICT
from fuselab.store.records import Bench

THRESHOLDS, OWN_THRESHOLDS = (0, 1, 2), (0, 1)
NAMES = ["run", "level", "problem", "sample"]


def samples(table: pd.DataFrame, bench: Bench) -> pd.DataFrame:
    """A line for each attempt, indexed by its variant. One that has no row yet is `missing`.

    At several sizes, an attempt has its first failure's verdict, or else the geometric mean of its speed-ups. A
    disturbed timing gives no speed-up.
    """
    rows = table[table.family == "candidate"]
    rows = rows.assign(speedup=rows.speedup.where(rows.disturbed.isna()), passed=rows.kernelbench == "pass")
    worst = rows.sort_values("status", key=lambda status: status == "correct", kind="stable").drop_duplicates("variant")
    found = worst.set_index("variant")[["status", "cause_kind", "cause", "kernelbench"]]
    by_variant = rows.assign(logarithm=np.log(rows.speedup), untimed=rows.speedup.isna()).groupby("variant")
    found["speedup"] = np.exp(by_variant.logarithm.mean().where(~by_variant.untimed.any()))
    found["passed"] = by_variant.passed.all()
    # At several sizes, it must run a kernel of its own at each.
    has_none = (rows.own_kernel == "no").groupby(rows.variant).any()
    is_known = rows.own_kernel.notna().groupby(rows.variant).all()
    found["own_kernel"] = has_none.map({True: "no", False: "yes"}).where(has_none | is_known)
    found["disturbed"] = by_variant.disturbed.count() > 0
    planned = {
        name: (attempt.run, *bench.problems[attempt.workload], attempt.sample)
        for name, attempt in bench.attempts.items()
    }
    found = pd.DataFrame.from_dict(planned, orient="index", columns=NAMES).join(found)
    flags = {"passed": found.passed.eq(True), "disturbed": found.disturbed.eq(True)}
    return found.assign(status=found.status.fillna("missing"), correct=found.status == "correct", **flags)


def problem_counts(bench: Bench) -> dict[int, int]:
    """By level, how many problems a score is the mean over."""
    levels = [problem.level for problem in bench.problems.values()]
    return {level: bench.whole_levels.get(level, levels.count(level)) for level in sorted(set(levels))}


def _mean_share(attempts: pd.DataFrame, counted: pd.Series, problems: int) -> float:
    return float(counted.groupby([attempts.level, attempts.problem]).mean().sum()) / problems


def fast(attempts: pd.DataFrame, problems: int, threshold: float) -> float:
    """fast_p of one run's attempts. Any correct attempt has a speed-up above 0, timed or not."""
    return _mean_share(attempts, attempts.correct & ((attempts.speedup > threshold) | (threshold == 0)), problems)


def own_fast(attempts: pd.DataFrame, problems: int, threshold: float) -> float:
    """As `fast`, where an attempt counts only if it ran a kernel of its own. NaN if that is known of no correct one."""
    known = attempts.own_kernel[attempts.correct].notna()
    if len(known) and not known.any():
        return math.nan
    return fast(attempts.assign(correct=attempts.correct & (attempts.own_kernel == "yes")), problems, threshold)


def fast_curve(attempts: pd.DataFrame, problems: int, thresholds: Sequence[float]) -> list[float]:
    weights = 1 / (problems * attempts.groupby(["level", "problem"]).correct.transform("size"))
    return [float(weights[attempts.correct & (attempts.speedup > p)].sum()) for p in thresholds]


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al., 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _of_run(attempts: pd.DataFrame, problems: int, timed: bool) -> dict[str, Any]:
    counts = [(len(own), int(own.sum())) for _, own in attempts.groupby("problem").correct]
    speedups = attempts.speedup[attempts.correct].dropna()
    every_k = range(1, min((samples for samples, _ in counts), default=1) + 1)
    return {
        "problems": problems,
        "samples": len(attempts),
        "correct": int(attempts.correct.sum()),
        **{f"fast_{p}": fast(attempts, problems, p) if timed or not p else math.nan for p in THRESHOLDS},
        **{f"pass_at_{k}": sum(pass_at(k, *count) for count in counts) / problems for k in every_k},
        "geomean_speedup": math.exp(np.log(speedups).mean()) if len(speedups) else math.nan,
        "kernelbench_fast_0": _mean_share(attempts, attempts.passed, problems),
        "not_judged": int(attempts.status.isin([*NO_VERDICT, "missing"]).sum()),
        **{f"own_fast_{p}": own_fast(attempts, problems, p) if timed or not p else math.nan for p in OWN_THRESHOLDS},
    }


def scores(attempts: pd.DataFrame, bench: Bench, timed: bool) -> pd.DataFrame:
    """The lines of scores.csv. `attempts` is from `samples`."""
    timed = timed or bool(attempts.speedup[attempts.correct].notna().all() and attempts.correct.any())
    lines = [
        {"run": run, "level": level}
        | _of_run(attempts[(attempts.run == run) & (attempts.level == level)], count, timed)
        for run in bench.runs
        for level, count in problem_counts(bench).items()
    ]
    widest = max(lines, key=len)  # it has every pass_at_K
    return pd.DataFrame(lines, columns=list(widest))
