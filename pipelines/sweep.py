"""`fuselab sweep`: measures fuselab's own variants, for the built-in workloads or for a user's models."""

import os
from argparse import Namespace

from fuselab.analysis import overview
from fuselab.pipelines import stages
from fuselab.plan.sweep import Sweep
from fuselab.report import terminal


def _names_a_file(word: str) -> bool:
    return os.path.lexists(word) or ("=" not in word and ("/" in word or word.endswith((".py", ".md"))))


def run(launch: stages.Launch) -> int:
    """Measures a sweep, publishes it, and prints the fastest variants and any finding."""
    with stages.measure(launch) as measured:
        published = stages.publish(measured)
    findings = [*measured.failed_jobs, *overview.findings(published.table, published.sweep.manifest)]
    if len(published.table) and (published.table.status == "skipped").all():
        findings.append(f"Nothing ran. {published.table.cause.iloc[0]}")
    print(terminal.of_variants(published.table, findings))
    return stages.conclude(measured, published, has_findings=bool(findings))


def main(arguments: Namespace) -> int:
    words = [*arguments.models, *arguments.overrides]
    request = Sweep.of_paths([word for word in words if _names_a_file(word)])
    overrides = [word for word in words if not _names_a_file(word)]
    return run(stages.define(request, overrides, as_jobs=arguments.multirun))
