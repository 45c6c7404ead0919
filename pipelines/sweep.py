"""`fuselab sweep`: measures fuselab's own variants, for the built-in workloads or for a user's models."""

import os
from argparse import Namespace

from fuselab.analysis import overview
from fuselab.pipelines import stages
from fuselab.plan.sweep import Sweep
from fuselab.report import terminal
from fuselab.report.wording import on_overview


def _names_a_file(word: str) -> bool:
    """True for a file that exists, and for a word that looks like a path, whose refusal should then say so."""
    looks_like_a_path = "=" not in word and ("/" in word or word.endswith((".py", ".md")))
    return os.path.lexists(word) or looks_like_a_path


def run(launch: stages.Launch) -> int:
    """Measures a sweep, publishes it, and prints the fastest variants and any finding."""
    with stages.measure(launch) as measured:
        published = stages.publish(measured)
    surprises = overview.surprises(published.sweep)
    if all_skipped := overview.nothing_ran(published.sweep):
        surprises.append(all_skipped)
    findings = [*measured.failed_jobs, *map(on_overview.surprise, surprises)]
    print(terminal.of_variants(published.table, findings))
    return stages.conclude(measured, published, has_findings=bool(findings))


def main(arguments: Namespace) -> int:
    words = [*arguments.models, *arguments.overrides]
    request = Sweep.of_paths([word for word in words if _names_a_file(word)])
    overrides = [word for word in words if not _names_a_file(word)]
    return run(stages.define(request, overrides, as_jobs=arguments.multirun))
