"""The ranking, and what went wrong."""

import numpy as np
import pandas as pd

from fuselab.store.records import Manifest, Row, Sweep

CAUGHT = ("wrong", "crashed")
NO_VERDICT = ("skipped", "unjudged")


def ranking(table: pd.DataFrame) -> pd.DataFrame:
    """One workload's timed variants: fp32 first, then by the geometric mean of the speed-up over eager.

    Variants that ran at fewer shapes come after those that ran at all of them, since their means cover other shapes.
    Without eager, `speedup` is empty and the order is by `behind`, the mean ratio to the fastest of the class.
    """
    rows = table[table.latency_ms.notna()]
    rows = rows.assign(behind=rows.latency_ms / rows.groupby(["shape", "precision"]).latency_ms.transform("min"))
    ranked = rows.groupby(["variant", "family", "precision"], as_index=False).agg(
        speedup=("speedup", _geometric_mean),
        best=("speedup", "max"),
        worst=("speedup", "min"),
        behind=("behind", _geometric_mean),
        wins=("behind", lambda ratios: int((ratios == 1).sum())),
        shapes=("shape", "size"),
        rel_error=("rel_error", "max"),
    )
    order = ranked.assign(lower=ranked.precision != "fp32", partial=ranked.shapes < ranked.shapes.max())
    return ranked.loc[order.sort_values(["lower", "partial", "behind"]).index]


def _geometric_mean(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


def findings(table: pd.DataFrame, manifest: Manifest) -> list[str]:
    """What makes a command exit 1.

    In a check, a candidate that is not correct. In a sweep, a sound variant that failed, or a faulty one that its
    witness did not catch.
    """
    if manifest.files:
        failed = table[(table.family == "candidate") & (table.status != "correct")].to_dict("records")
        return [f"{row['variant']} at {row['shape']}: {row['status']}. {row['cause']}" for row in failed]
    found = []
    for row in table.to_dict("records"):
        variant, status, cause = row["variant"], row["status"], row["cause"]
        where = f"{variant} on {row['workload']} at {row['shape']}"
        if row["family"] != "faulty":
            if status not in ("correct", *NO_VERDICT):
                found.append(f"{where}: {status}. {cause}")
        elif row["shape"] == str(manifest.variants[variant].witness) and status not in (*CAUGHT, "skipped"):
            found.append(f"{where}, its witness shape, was not caught: {status}. {cause}".strip())
    if len(table) and table.status.isin(NO_VERDICT).all() and (table.status == "unjudged").any():
        found.append(f"No row could be judged. {table[table.status == 'unjudged'].cause.iloc[0]}")
    return found


def failures(sweep: Sweep) -> list[Row]:
    """One failed row for each variant and workload: at its witness shape if it has one, else the smallest."""
    chosen: dict[tuple[str, str], Row] = {}
    for row in sweep.rows:
        if row.verdict.status not in ("correct", *NO_VERDICT) or (row.family == "candidate" and row.verdict.diagnosis):
            key, witness = (row.variant, row.workload), sweep.manifest.variants[row.variant].witness
            if key not in chosen or (witness and row.shape.gemm == witness):
                chosen[key] = row
    return list(chosen.values())
