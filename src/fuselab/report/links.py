"""A report's links to the MLflow runs of its rows."""

from fuselab.store.folder import SweepFolder, write_atomically
from fuselab.store.records import MlflowRuns


def start_of_links(runs: MlflowRuns) -> str:
    """Gives the address of an MLflow run, less its id. It is empty unless that is a web address."""
    return f"{runs.address}/#/experiments/{runs.experiment}/runs/" if runs.address.startswith("http") else ""


def redirect(folder: SweepFolder, address: str) -> bool:
    """Points a folder's links to the same MLflow runs at another address, and returns whether they have changed.

    It edits the report, since rebuilding one takes seconds.
    """
    old = folder.extra(MlflowRuns)
    if old.address == address or not start_of_links(old):
        return False
    new = old.model_copy(update={"address": address})
    if folder.report.exists():
        page = folder.report.read_bytes()
        write_atomically(folder.report, page.replace(start_of_links(old).encode(), start_of_links(new).encode()))
    folder.save(new)
    return True
