"""Hydra's multirun overrides: the values after a comma become jobs, which together are one sweep."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra import compose
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fuselab.plan.experiment import Experiment
from fuselab.plan.sizes import MAX_JOBS
from fuselab.spec import config
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError, unknown

PLAIN = re.compile(r"(?ai)(?!(true|false|null|inf|nan)$)[a-z*?][\w*?.-]*")  # a name that needs no quotes
LAUNCHERS = {"submitit_local": "local", "submitit_slurm": "slurm", "basic": None}


@dataclass(frozen=True)
class Multirun:
    whole: list[str]  # the overrides of the one sweep that has all the jobs' rows
    jobs: list[list[str]]
    launcher: list[str]  # Hydra's own overrides


@dataclass(frozen=True)
class Jobs:
    """The jobs of one experiment, and where they run."""

    kind: str  # of the cluster: local or slurm
    settings: dict[str, Any]  # of hydra-submitit-launcher
    shares: dict[str, Config]  # each job's config, by a name for the job


def names_a_launcher(overrides: Sequence[str]) -> bool:
    return any(text.startswith("hydra/launcher") for text in overrides)


def _written(value: Any) -> str:
    if isinstance(value, QuotedString):
        return value.text if PLAIN.fullmatch(value.text) else value.with_quotes()
    return str(value)


def _union(values: Sequence[Any]) -> str:
    """A name that one job lists twice stays there twice."""
    counts: Counter[str] = Counter()
    for value in values:
        counts |= Counter(map(_written, value if isinstance(value, list) else [value]))
    return f"[{','.join(counts.elements())}]"


def split(overrides: Sequence[str], splittable: Sequence[str]) -> Multirun:
    launcher, whole, axes = [], [], []
    for text in overrides:
        override = config.parse(text)
        key = override.key_or_group
        if key.startswith(("hydra/launcher", "hydra.launcher.")):
            launcher.append(text)
        elif not override.is_sweep_override():
            whole.append(text)
            axes.append([text])
        elif key.removeprefix("sizes.") not in splittable or not override.is_discrete_sweep():
            raise UsageError(f"{text}: the jobs share one folder, so they can differ only in {', '.join(splittable)}")
        else:
            values = list(itertools.islice(override.sweep_iterator(), MAX_JOBS + 1))
            whole.append(f"{key}={_union(values)}")
            axes.append([f"{key}={_union([value])}" for value in values])
    if (count := math.prod(map(len, axes))) > MAX_JOBS:
        advice = "give a job a list: batch=[a,b]"
        raise UsageError(f"this would be {count:,} jobs or more, and the limit is {MAX_JOBS:,}; {advice}")
    return Multirun(whole, [list(job) for job in itertools.product(*axes)], launcher)


def launcher_of(launcher: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The cluster's kind, and the values of hydra-submitit-launcher's config."""
    given = {override.key_or_group: override.value() for override in map(config.parse, launcher)}
    name = str(given.get("hydra/launcher", "basic"))
    if name not in LAUNCHERS:
        raise unknown("launcher", name, LAUNCHERS)
    try:
        with config.own_hydra("fuselab"):
            node = compose("config", list(launcher), return_hydra_config=True).hydra.launcher
        keys = [key for key in node if key not in ("_target_", "submitit_folder")]
        values = {key: OmegaConf.to_object(node[key]) if OmegaConf.is_config(node[key]) else node[key] for key in keys}
        return LAUNCHERS[name], values
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(str(error).splitlines()[0]) from None


def _share(whole: Experiment, overrides: Sequence[str]) -> Config | None:
    """The config of one job. None for a job without rows, such as a BatchNorm variant on the other workload."""
    share = whole.config.model_dump(mode="json")
    for override in map(config.parse, overrides):
        group, _, name = override.key_or_group.rpartition(".")
        (share[group] if group else share if name in share else share["sizes"])[name] = override.value()
    with suppress(UsageError):  # the whole config is valid, so the error can only be "no variant fits"
        checked = Config.model_validate(share)
        if whole.share(checked).selection.workloads:
            return checked
    return None


def _shares(whole: Experiment, multirun: Multirun) -> dict[str, Config]:
    """Each job's config, by a name for the job."""
    own = [[text for text in job if text not in multirun.whole] for job in multirun.jobs]
    dealt = {} if any(own) else whole.request.deal_out(whole.selection, whole.config)
    shares = {" ".join(texts) or "all rows": _share(whole, texts) for texts in own} if not dealt else {}
    return dealt or {name: share for name, share in shares.items() if share}


def jobs_of(whole: Experiment, multirun: Multirun) -> Jobs | None:
    """Divides an experiment into jobs. None for Hydra's basic launcher, whose jobs in turn are just one sweep."""
    kind, settings = launcher_of(multirun.launcher)
    return Jobs(kind, settings, _shares(whole, multirun)) if kind else None
