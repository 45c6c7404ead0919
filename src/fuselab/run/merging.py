"""Merges a command's manifest with that of its folder, where the folder keeps rows that the command does not name."""

from collections.abc import Collection, Mapping
from typing import Any

from fuselab.run import provenance
from fuselab.store.records import Bench, Manifest


def _bench(old: Bench, new: Bench, variants: Collection[str], workloads: Collection[str]) -> Bench:
    """Adds to the new record those attempts and problems of the old one, and the runs that the attempts are from."""
    attempts = {name: attempt for name, attempt in old.attempts.items() if name in variants}
    attempting = {attempt.run for attempt in attempts.values()}
    runs = {run: folder for run, folder in old.runs.items() if run in attempting}
    problems = {name: old.problems[name] for name in workloads} | new.problems
    # Each of these starts with its file's run. Those of the new command's runs and problems have been found afresh.
    left_out = [text for text in old.left_out if text.partition("/")[0] in old.runs.keys() - new.runs.keys()]
    written = {name: problem for name, problem in old.written.items() if name in problems}
    for name, problem in new.written.items():  # another run's rows may be at other workloads
        earlier = written[name].workloads if name in written else {}
        written[name] = problem.model_copy(update={"workloads": earlier | problem.workloads})
    return new.model_copy(
        update={
            "runs": runs | new.runs,
            "attempts": attempts | new.attempts,
            "problems": {name: problems[name] for name in sorted(problems, key=lambda name: problems[name])},
            "whole_levels": old.whole_levels | new.whole_levels,
            "left_out": (*left_out, *new.left_out),
            "written": written,
        }
    )


def _problem_ranges(old: Manifest, new: Manifest) -> list[str] | None:
    """Gives the value of `problems=` that takes in both. None, which is every problem, if either has that."""
    was, now = old.config["problems"], new.config["problems"]
    return list(dict.fromkeys(was + now)) if was and now else None


def _of_a_bench(old: Manifest, new: Manifest, variants: Collection[str], workloads: Collection[str]) -> dict[str, Any]:
    bench = _bench(old.its_bench, new.its_bench, variants, workloads)

    def of_its_problems(values: Mapping[str, str]) -> dict[str, str]:
        return {name: values[name] for name in bench.problems}

    return {
        "bench": bench,
        "workloads": of_its_problems(old.workloads | new.workloads),
        "workload_paths": of_its_problems(old.workload_paths | new.workload_paths),
        "config": new.config | {"problems": _problem_ranges(old, new)},
    }


def _of_a_check(old: Manifest, new: Manifest, variants: Collection[str]) -> dict[str, Any]:
    reference, *new_candidates = new.files
    old_candidates = [declared.path for name, declared in old.variants.items() if name in variants and declared.path]
    return {"files": tuple(dict.fromkeys([reference, *old_candidates, *new_candidates]))}


def with_kept_rows(old: Manifest, new: Manifest, kept: Collection[tuple[str, str]]) -> Manifest:
    """Extends the new manifest of a check or a bench to the rows that are kept, each given as (workload, variant)."""
    workloads = dict.fromkeys(workload for workload, _ in kept)
    only_old = {variant for _, variant in kept} - new.variants.keys()
    # A variant that both have keeps its place in the order.
    variants = {name: declared for name, declared in old.variants.items() if name in only_old or name in new.variants}
    # The old checksums of the new command's candidates go, or one of a helper that is no longer used would stay.
    renewed = {key for name in new.variants for key in provenance.keys_of(f"candidate {name}")}
    sources = {key: checksum for key, checksum in old.sources.items() if key not in renewed}
    update = {
        "variants": variants | new.variants,
        "sources": sources | new.sources,
        "planned_rows": new.planned_rows + len(kept),
    }
    if new.command == "bench":
        update |= _of_a_bench(old, new, only_old, workloads)
    else:
        update |= _of_a_check(old, new, only_old)
    return new.model_copy(update=update)
