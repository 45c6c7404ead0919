"""Measures the rows that an experiment's folder lacks, as a command or as one of its jobs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack

from fuselab.plan.cases import CasePlan
from fuselab.plan.experiment import Experiment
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
    share = experiment.share(config)
    with Session(experiment, is_job=True) as session:
        own = session.planner(share).cases()
        # The folder must know all the rows of the workloads in it, but those of other isolated ones are not this job's.
        is_whole = experiment.method.isolates_workloads and share.selection.workloads != experiment.selection.workloads
        known = own if is_whole else session.planner().cases()
        _measure(session, own, session.open_folder(known), lambda _: None)
