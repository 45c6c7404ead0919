"""What a store holds: how many MLflow runs, and those of which folders."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from fuselab.spec.config import Tracking
from fuselab.spec.errors import UsageError
from fuselab.store.folder import SweepFolder
from fuselab.store.records import MlflowRuns
from fuselab.tracking import store
from fuselab.tracking.entries import SUMMARY

PAGE = 1000  # MLflow runs in one answer to a search
MOST_COUNTED = 2000  # MLflow counts only by fetching each run whole
FOLDER_TAG = "mlflow.fuselab.folder"  # of a summary: where its folder was last logged from. No server is told


@dataclass(frozen=True, kw_only=True)
class Contents:
    """A store's MLflow experiment at a glance."""

    store: str  # a file's absolute path, or a URI without its password
    is_new: bool  # the store did not exist until it was looked at
    runs: int  # one over MOST_COUNTED stands for any more


def search(client: MlflowClient, experiment: str, query: str = "") -> Iterator[Run]:
    """Yields every MLflow run that matches, a page at a time."""
    token = None
    while True:
        page = client.search_runs([experiment], query, max_results=PAGE, page_token=token)
        yield from page
        token = page.token
        if not token:
            return


def of(tracking: Tracking) -> Contents:
    """Opens a store, which makes a local one if there is none, and counts its experiment's runs."""
    is_new = store.is_missing(tracking)
    with store.opened(tracking) as (client, experiment):
        runs = sum(1 for _ in islice(search(client, experiment), MOST_COUNTED + 1))
    return Contents(store=store.name_of(tracking), is_new=is_new, runs=runs)


def _links_to(client: MlflowClient, folder: SweepFolder) -> bool:
    """True if the folder was last logged to this store. It may since have been replaced, or logged to another."""
    try:
        run_ids = list(folder.extra(MlflowRuns).ids.values())
        return bool(run_ids and client.get_run(run_ids[0]))
    except (OSError, UsageError, MlflowException):
        return False


def linked_folders(tracking: Tracking) -> list[SweepFolder]:
    """Lists the folders on this machine whose reports link to the store's runs."""
    with store.opened(tracking) as (client, experiment):
        summaries = search(client, experiment, f"tags.kind = '{SUMMARY}'")
        paths = {run.data.tags[FOLDER_TAG] for run in summaries if FOLDER_TAG in run.data.tags}
        return [folder for folder in map(SweepFolder, sorted(paths)) if _links_to(client, folder)]
