"""`fuselab check`: judges and times a user's candidates against one reference."""

from argparse import Namespace
from typing import IO

from fuselab.pipelines import stages
from fuselab.plan.check import Check
from fuselab.report import terminal
from fuselab.spec.overrides import paths_and_overrides


def run(launch: stages.Launch, json_to: IO[str] | None = None) -> int:
    """Measures a check, publishes it, and prints each candidate's verdict."""
    with stages.measure(launch) as measured:
        published = stages.publish(measured)
    print(terminal.of_candidates(published.table, published.sweep.rows))
    has_findings = stages.report_candidates(measured, published)
    if json_to:
        stages.print_json(json_to, measured, published)
    return stages.conclude(measured, published, has_findings=has_findings)


def main(arguments: Namespace) -> int:
    words = [arguments.candidate, *arguments.overrides] if arguments.candidate else arguments.overrides
    candidates, overrides = paths_and_overrides(words)
    request = Check.of_paths(arguments.reference, candidates)
    return run(stages.define(request, overrides, as_jobs=arguments.multirun), arguments.json_to)
