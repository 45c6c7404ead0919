"""Opens an MLflow store, and makes a local one if there is none."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.db.utils import _initialize_tables
from sqlalchemy import create_engine

from fuselab.spec.config import LOCAL_STORE, Tracking
from fuselab.spec.errors import UsageError, without_password

SQLITE = "sqlite:///"
HOST = "127.0.0.1"
DEFAULT_PORT = 5000
PORT_TAG = "mlflow.fuselab.port"  # of the MLflow experiment: where `fuselab ui` last served it
LONGEST_CAUSE = 600
SIGN_IN = (
    "it needs a valid sign-in; set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
)


def is_server(tracking: Tracking) -> bool:
    """True if the store is a server, which has a web interface of its own."""
    return tracking.uri.startswith("http")


def _file_of(tracking: Tracking) -> Path | None:
    """Gives the path of an SQLite store, and None for any other."""
    if not tracking.uri.startswith(SQLITE):
        return None
    path, _, _ = tracking.uri.removeprefix(SQLITE).partition("?")
    if path in ("", ":memory:"):
        raise UsageError(f"the runs in {without_password(tracking.uri)} would be lost; name a file: {LOCAL_STORE}")
    return Path(path).absolute()


def name_of(tracking: Tracking) -> str:
    """Names the store for the user: by its file's absolute path, or by its URI without the password."""
    return str(_file_of(tracking) or without_password(tracking.uri))


def is_missing(tracking: Tracking) -> bool:
    """True if the store is a file that has yet to be made."""
    file = _file_of(tracking)
    return file is not None and not file.exists()


def port_to_serve(tracking: Tracking) -> int:
    """Gives the port that `fuselab ui` listens on."""
    return tracking.port or DEFAULT_PORT


def web_address(tracking: Tracking, client: MlflowClient, experiment: str) -> str:
    """Returns the address of a server without its credentials, or else that at which `fuselab ui` serves the store."""
    if is_server(tracking):
        return re.sub(r"://[^/]*@", "://", tracking.uri).rstrip("/")
    port = tracking.port or client.get_experiment(experiment).tags.get(PORT_TAG, DEFAULT_PORT)
    return f"http://{HOST}:{port}"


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


def _open_local(tracking: Tracking, file: Path) -> tuple[MlflowClient, str]:
    """Opens an SQLite store, whose artifacts lie beside it."""
    _, question_mark, options = tracking.uri.partition("?")
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            _create(file)
        client = MlflowClient(f"{SQLITE}{file}{question_mark}{options}")
        return client, _experiment_id(client, tracking.experiment, artifacts=file.parent / "mlartifacts")


def _open(tracking: Tracking) -> tuple[MlflowClient, str]:
    if file := _file_of(tracking):
        return _open_local(tracking, file)
    client = MlflowClient(tracking.uri)
    return client, _experiment_id(client, tracking.experiment, artifacts=None)


def _cause(error: Exception) -> str:
    """Words an error of a store in one line."""
    if isinstance(error, MlflowException) and error.get_http_status_code() == HTTPStatus.UNAUTHORIZED:
        return SIGN_IN
    first_line = without_password(str(error)).strip().partition("\n")[0]
    return first_line[:LONGEST_CAUSE].rstrip(".") or type(error).__name__


@contextmanager
def opened(tracking: Tracking) -> Iterator[tuple[MlflowClient, str]]:
    """Gives a client and the id of the MLflow experiment. Whatever goes wrong inside the block is a UsageError."""
    try:
        yield _open(tracking)
    except UsageError:
        raise
    except Exception as error:  # each database driver, artifact store and plugin has errors of its own
        raise UsageError(f"cannot use MLflow at {without_password(tracking.uri)}: {_cause(error)}") from None


def note_port(tracking: Tracking) -> str:
    """Notes in the store which port it is being served on, and returns its address."""
    with opened(tracking) as (client, experiment):
        client.set_experiment_tag(experiment, PORT_TAG, port_to_serve(tracking))
        return web_address(tracking, client, experiment)
