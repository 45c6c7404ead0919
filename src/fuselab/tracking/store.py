"""Opens an MLflow store, and makes a local one if there is none."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.db.utils import _initialize_tables
from sqlalchemy import create_engine

from fuselab.spec.config import Tracking
from fuselab.spec.errors import UsageError, without_password

SQLITE = "sqlite:///"
HOST = "127.0.0.1"
LONGEST_CAUSE = 600


def is_server(tracking: Tracking) -> bool:
    """True if the store is a server, which has a web interface of its own."""
    return tracking.uri.startswith("http")


def web_address(tracking: Tracking) -> str:
    """Returns the address of a server without its credentials, or else that at which `fuselab ui` serves the store."""
    if is_server(tracking):
        return re.sub(r"://[^/]*@", "://", tracking.uri).rstrip("/")
    return f"http://{HOST}:{tracking.port}"


def _create(file: Path) -> None:
    """Makes a local store under another name first. One whose set-up is cut short could never be opened."""
    folder = file.with_name(f"{file.name}.unfinished")
    shutil.rmtree(folder, ignore_errors=True)  # left by a set-up that was killed
    folder.mkdir()
    engine = create_engine(f"{SQLITE}{folder / file.name}")
    _initialize_tables(engine)
    engine.dispose()
    (folder / file.name).replace(file)
    folder.rmdir()


def _experiment_id(client: MlflowClient, name: str, artifacts: Path | None) -> str:
    """Finds the MLflow experiment of that name, or makes it."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client.create_experiment(name, artifacts.as_uri() if artifacts else None)
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # another writer may have been quicker
            if experiment is None:
                raise
    if experiment.lifecycle_stage == "deleted":
        raise UsageError(f"the MLflow experiment '{name}' is deleted; restore it, or set tracking.experiment=")
    return experiment.experiment_id


def _open_local(tracking: Tracking) -> tuple[MlflowClient, str]:
    """Opens an SQLite store, whose artifacts lie beside it."""
    path, question_mark, options = tracking.uri.removeprefix(SQLITE).partition("?")
    if path in ("", ":memory:"):
        raise ValueError("the runs would be lost; name a file, as in sqlite:///mlflow.db")
    file = Path(path).absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            _create(file)
        client = MlflowClient(f"{SQLITE}{file}{question_mark}{options}")
        return client, _experiment_id(client, tracking.experiment, artifacts=file.parent / "mlartifacts")


def _open(tracking: Tracking) -> tuple[MlflowClient, str]:
    if tracking.uri.startswith(SQLITE):
        return _open_local(tracking)
    client = MlflowClient(tracking.uri)
    return client, _experiment_id(client, tracking.experiment, artifacts=None)


@contextmanager
def opened(tracking: Tracking) -> Iterator[tuple[MlflowClient, str]]:
    """Gives a client and the id of the MLflow experiment. Whatever goes wrong inside the block is a UsageError."""
    try:
        yield _open(tracking)
    except UsageError:
        raise
    except Exception as error:  # each database driver, artifact store and plugin has errors of its own
        first_line = without_password(str(error)).strip().partition("\n")[0]
        cause = first_line[:LONGEST_CAUSE] or type(error).__name__
        raise UsageError(f"cannot use MLflow at {without_password(tracking.uri)}: {cause.rstrip('.')}") from None
