"""Measures the rows that an experiment's folder lacks, as a command or as one of its jobs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack

from fuselab.plan.cases import CasePlan
from fuselab.plan.experiment import Experiment
from fuselab.run import confinement
from fuselab.run.progress import ProgressBar
from fuselab.run.session import Session
from fuselab.spec.config import Config
from fuselab.store.records import Row


def _measure(
    session: Session, cases: Sequence[CasePlan], missing: Collection[str], log: Callable[[Sequence[Row]], object]
) -> None:
    machine, folder = session.machine, session.experiment.folder
    keys = {key for planned in cases for key in planned.keys}
    count = len(keys.intersection(missing))
    extent = f"{count} rows" if count == len(keys) else f"the missing {count} of {len(keys)} rows"
    print(f"Measuring {extent} on {machine.name} ({machine.device}) into {folder.path}", flush=True)
    for gap in confinement.gaps(session.experiment):
        print(f"WARNING: {gap}", flush=True)
    with ProgressBar(count, log) as bar:
        session.measure([planned.only(missing) for planned in cases], bar, folder.add)


def fill(experiment: Experiment, held: ExitStack, log: Callable[[Sequence[Row]], object] = lambda _: None) -> None:
    """Plans the experiment and measures its missing rows. `held` gets the folder's lock, and `log` each case's rows."""
    with Session(experiment) as session:
        cases = session.planner().cases()
        held.enter_context(experiment.folder.owned())
        _measure(session, cases, session.open_folder(cases), log)


def fill_share(experiment: Experiment, config: Config) -> None:
    """Measures the missing rows of one job's share. The command that launched the job holds the folder's lock."""
    with Session(experiment, is_job=True) as session:
        share = experiment.share(config)
        own = session.planner(share).cases()
        own_keys = {key for planned in own for key in planned.keys}
        # The whole plan has each case's baseline, which the share may lack, and all the rows that the folder may hold.
        # But where the jobs divide isolated workloads, no job runs another's files.
        has_own_workloads = share.selection.workloads != experiment.selection.workloads
        known = own if experiment.method.isolates_workloads and has_own_workloads else session.planner().cases()
        missing = session.open_folder(known)
        _measure(session, [planned.only(own_keys) for planned in known], missing, lambda _: None)
