"""Serves MLflow's own web interface, on loopback."""

import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import distributions

from fuselab.spec.config import Tracking
from fuselab.spec.errors import UsageError
from fuselab.tracking.store import HOST, port_to_serve

POLL_S = 0.2


def _answers(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=1)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
    except OSError:
        return False


def require_servable(tracking: Tracking) -> None:
    """Refuses to go on if MLflow has no web interface here, or if the port is taken."""
    if not any(distributions(name="mlflow")):
        raise UsageError("mlflow-skinny can log but has no web interface; install mlflow, or log the folder elsewhere")
    port = port_to_serve(tracking)
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UsageError(f"cannot listen on port {port} ({error.strerror}); set tracking.port=") from None


@contextmanager
def serving(tracking: Tracking) -> Iterator[Callable[[], None]]:
    """Serves the store for as long as the block lasts, which starts once the server answers.

    It gives a function that waits for the server to end.
    """
    port = port_to_serve(tracking)
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # it would take 2 GiB
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": tracking.uri,  # not an argument, where other users could read a password
    }

    def wait() -> None:
        if server.wait():
            raise UsageError(f"the MLflow server exited with status {server.returncode}")

    with subprocess.Popen(command, env=environment) as server:
        try:
            while not _answers(port):
                if server.poll() is not None:
                    raise UsageError(f"the MLflow server exited with status {server.returncode} as it started")
                time.sleep(POLL_S)
            yield wait
        finally:
            server.terminate()
