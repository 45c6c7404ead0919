"""Hydra's multirun overrides: the values after a comma become jobs, which together are one sweep."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hydra import compose
from hydra.core.override_parser.types import QuotedString
from omegaconf import OmegaConf

from fuselab.plan.experiment import Experiment
from fuselab.plan.sizes import MAX_JOBS
from fuselab.spec.config import Config, hydras_errors_as_usage, own_hydra
from fuselab.spec.errors import UsageError, unknown
from fuselab.spec.overrides import parse

ClusterKind = Literal["local", "slurm"]
LAUNCHERS: dict[str, ClusterKind | None] = {"submitit_local": "local", "submitit_slurm": "slurm", "basic": None}
UNUSED_SETTINGS = ("_target_", "submitit_folder")  # of a launcher. The jobs' logs go into the sweep folder
NEEDS_NO_QUOTES = re.compile(r"(?ai)(?!(true|false|null|inf|nan)$)[a-z*?][\w*?.-]*")


@dataclass(frozen=True)
class Multirun:
    """A command's overrides, sorted by what they are for."""

    whole: list[str]  # of the one sweep that has all the jobs' rows
    jobs: list[list[str]]  # of each job
    launcher: list[str]  # Hydra's own


@dataclass(frozen=True)
class Jobs:
    """The jobs of one experiment, and where they run."""

    kind: ClusterKind
    settings: dict[str, Any]  # of hydra-submitit-launcher
    shares: dict[str, Config]  # each job's config, by a name for the job


def names_a_launcher(overrides: Sequence[str]) -> bool:
    """True if an override chooses a launcher, which asks for jobs even without -m."""
    return any(text.startswith("hydra/launcher") for text in overrides)


def _written(value: Any) -> str:
    if isinstance(value, QuotedString):
        return value.text if NEEDS_NO_QUOTES.fullmatch(value.text) else value.with_quotes()
    return str(value)


def _union(values: Sequence[Any]) -> str:
    """Writes the jobs' values for one key as one list. A name that one job lists twice stays there twice."""
    counts: Counter[str] = Counter()
    for value in values:
        items = value if isinstance(value, list) else [value]
        counts |= Counter(map(_written, items))
    return f"[{','.join(counts.elements())}]"


def split(overrides: Sequence[str], splittable: Sequence[str]) -> Multirun:
    """Sorts the overrides, with a job for each combination of values. Only the `splittable` keys may have several."""
    launcher = []
    whole = []
    axes = []  # for each override, the forms that it takes in the jobs
    for text in overrides:
        override = parse(text)
        key = override.key_or_group
        if key.startswith(("hydra/launcher", "hydra.launcher.")):
            launcher.append(text)
        elif not override.is_sweep_override():
            whole.append(text)
            axes.append([text])
        elif key.removeprefix("sizes.") not in splittable or not override.is_discrete_sweep():
            raise UsageError(f"{text}: the jobs share one folder, so they can differ only in {', '.join(splittable)}")
        else:
            values = list(itertools.islice(override.sweep_iterator(), MAX_JOBS + 1))  # a range may be huge
            whole.append(f"{key}={_union(values)}")
            axes.append([f"{key}={_union([value])}" for value in values])
    count = math.prod(map(len, axes))
    if count > MAX_JOBS:
        advice = "give a job a list: batch=[a,b]"
        raise UsageError(f"this would be {count:,} jobs or more, and the limit is {MAX_JOBS:,}; {advice}")
    return Multirun(whole, [list(job) for job in itertools.product(*axes)], launcher)


def _cluster_kind(launcher: Sequence[str]) -> ClusterKind | None:
    given = {override.key_or_group: override.value() for override in map(parse, launcher)}
    name = str(given.get("hydra/launcher", "basic"))
    if name not in LAUNCHERS:
        raise unknown("launcher", name, LAUNCHERS)
    return LAUNCHERS[name]


def _launcher_settings(launcher: Sequence[str]) -> dict[str, Any]:
    """Has Hydra compose the launcher's config, and returns it as plain values."""
    settings = {}
    with hydras_errors_as_usage():
        with own_hydra("fuselab"):
            node = compose("config", list(launcher), return_hydra_config=True).hydra.launcher
        for key in node:
            if key not in UNUSED_SETTINGS:
                settings[key] = OmegaConf.to_object(node[key]) if OmegaConf.is_config(node[key]) else node[key]
    return settings


def _with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    values = config.model_dump(mode="json")
    for override in map(parse, overrides):
        group, _, name = override.key_or_group.rpartition(".")
        if group:
            values[group][name] = override.value()
        elif name in values:
            values[name] = override.value()
        else:
            values["sizes"][name] = override.value()
    return Config.model_validate(values)


def _has_rows(whole: Experiment, share: Config) -> bool:
    """False for a job such as that of a BatchNorm variant on the other workload."""
    try:
        return bool(whole.share(share).selection.workloads)
    except UsageError:  # the whole config is valid, so it can only be that no variant fits
        return False


def _shares(whole: Experiment, multirun: Multirun) -> dict[str, Config]:
    """Gives each job's config, by a name for the job. Where no override divides the work, the request does."""
    own_overrides = [[text for text in job if text not in multirun.whole] for job in multirun.jobs]
    if not any(own_overrides):
        return whole.request.deal_out(whole.selection, whole.config) or {"all rows": whole.config}
    shares = {" ".join(texts) or "all rows": _with_overrides(whole.config, texts) for texts in own_overrides}
    return {name: share for name, share in shares.items() if _has_rows(whole, share)}


def jobs_of(whole: Experiment, multirun: Multirun) -> Jobs | None:
    """Divides an experiment into jobs. None for Hydra's basic launcher, whose jobs in turn are just one sweep."""
    kind = _cluster_kind(multirun.launcher)
    settings = _launcher_settings(multirun.launcher)  # which also refuses a bad key for the basic launcher
    return Jobs(kind, settings, _shares(whole, multirun)) if kind else None
