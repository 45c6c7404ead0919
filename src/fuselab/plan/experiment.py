"""An experiment: a request with its configuration, what it selects, and the folder that it goes into."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from fuselab.plan import sizes
from fuselab.plan.benchmarks import BENCHES
from fuselab.plan.check import Check
from fuselab.plan.request import Request, Selection
from fuselab.plan.sweep import Sweep
from fuselab.spec.config import Config, load
from fuselab.spec.methods import Method
from fuselab.spec.terms import Command
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Manifest
from fuselab.verdicts.probes import Probe

REQUESTS: dict[Command, type[Request]] = {request.command: request for request in (Sweep, Check)}


@dataclass(frozen=True)
class Experiment:
    """All that a command is to measure. It can be sent to a job on another machine."""

    request: Request
    config: Config
    overrides: Sequence[str]
    selection: Selection
    folder: SweepFolder

    @property
    def method(self) -> Method:
        return self.request.method

    @property
    def probes(self) -> tuple[Probe, ...]:
        """The probes that its candidates are tried on."""
        return self.request.default_probes if self.config.probes is None else self.config.probes

    def share(self, config: Config) -> "Experiment":
        """Narrows it to the part that a job with that config measures."""
        return replace(self, config=config, selection=self.request.share(self.selection, config))

    def rows_at_own_sizes(self) -> int:
        """Counts the rows of the workloads that do not depend on the machine's shapes. It refuses too many."""
        own = (workload for workload in self.selection.workloads if workload.own_sizes)
        return sizes.count_rows({one: sizes.grid_of(self.config, one) for one in own}, self.selection.members())


def _kind_of(manifest: Manifest) -> type[Request]:
    return BENCHES[manifest.bench.benchmark] if manifest.bench else REQUESTS[manifest.command]


def with_config(request: Request, config: Config, overrides: Sequence[str]) -> Experiment:
    """Defines an experiment. It refuses all that can be refused without starting a worker."""
    folder = SweepFolder(config.out or f"sweeps/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")
    folder.require_usable()
    earlier = folder.read_manifest() if folder.manifest.exists() else None
    if earlier and _kind_of(earlier) is type(request):
        request = request.beside(earlier)
    config = request.fitted(config)
    experiment = Experiment(request, config, overrides, request.select(config, earlier), folder)
    experiment.rows_at_own_sizes()
    return experiment


def define(request: Request, overrides: Sequence[str]) -> Experiment:
    """Defines an experiment from the defaults and the overrides."""
    return with_config(request, load(overrides, request.size_names), overrides)


def recorded(manifest: Manifest, overrides: Sequence[str], out: SweepFolder | None = None) -> Experiment:
    """Defines the experiment that a folder records, with further overrides. It goes into `out`, or a new folder."""
    request = _kind_of(manifest).recorded_in(manifest)
    config = load(overrides, request.size_names, manifest.config)
    if out:
        config = config.model_copy(update={"out": str(out.path)})
    return with_config(request, config, [*manifest.overrides, *overrides])
