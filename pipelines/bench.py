"""`fuselab bench`: scores runs of attempts at a folder of problems."""

from argparse import Namespace
from typing import IO

from fuselab.analysis.scores import scored
from fuselab.formats.kernelbench import runs
from fuselab.pipelines import stages
from fuselab.plan.benchmarks import bench_of
from fuselab.report import terminal
from fuselab.report.wording import on_bench
from fuselab.spec.errors import UsageError
from fuselab.spec.overrides import paths_and_overrides
from fuselab.store import results


def run(launch: stages.Launch, json_to: IO[str] | None = None) -> int:
    """Measures a bench, publishes it, and prints its scores."""
    with stages.measure(launch) as measured:
        published = stages.publish(measured)
    manifest = published.sweep.manifest
    print(terminal.of_bench(published.table, manifest))
    has_findings = stages.report_candidates(measured, published)
    if json_to:
        scores = results.for_json(scored(published.table, manifest).scores)
        left_out = on_bench.left_out(manifest.its_bench)
        stages.print_json(json_to, measured, published, {"scores": scores, "left_out": left_out})
    return stages.conclude(measured, published, has_findings=has_findings)


def main(arguments: Namespace) -> int:
    folders, overrides = paths_and_overrides([arguments.run, *arguments.overrides])
    if not folders:
        raise UsageError(f"give at least one RUN, a folder of {runs.NAMING} or of solutions")
    request = bench_of(arguments.problems, folders)
    return run(stages.define(request, overrides, as_jobs=arguments.multirun), arguments.json_to)
