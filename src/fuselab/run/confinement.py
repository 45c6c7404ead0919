"""Turns an experiment's settings into the terms that its candidates run on."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil

from fuselab.build.cache import cache_folder
from fuselab.plan.experiment import Experiment
from fuselab.runtime.sandbox import Terms, confining
from fuselab.spec.errors import UsageError

GIB = 2**30


def terms(experiment: Experiment) -> Terms | None:
    """Gives the terms, or None if no candidate is to be confined."""
    config = experiment.config
    if not (experiment.method.runs_candidates and config.confine):
        return None
    if missing := [package for module, package in confining.BINDINGS.items() if not find_spec(module)]:
        raise UsageError(f"confining candidates needs {' and '.join(missing)}; install that, or give confine=false")
    attempts = {Path(candidate.file.source.path).parent for candidate in experiment.selection.candidates}
    home = os.path.expanduser("~")  # noqa: PTH111  (it raises for a user without one)
    private = (home, Path.cwd(), tempfile.gettempdir(), cache_folder(), experiment.folder.path.absolute(), *attempts)
    memory_gib = config.limits.memory_gib
    return Terms(
        memory_bytes=int(memory_gib * GIB) if memory_gib else psutil.virtual_memory().total // 2,
        disk_bytes=int(config.limits.disk_gib * GIB),
        readable=tuple(config.allow.read),
        variables=tuple(config.allow.env),
        private=tuple(map(str, private)),
    )


def gaps(experiment: Experiment) -> tuple[str, ...]:
    """Says in which ways its candidates are not confined on this machine. Each is a sentence."""
    if not experiment.method.runs_candidates:
        return ()
    if not experiment.config.confine:
        return ("With confine=false, candidates run with your rights.",)
    return tuple(confining.gaps())
