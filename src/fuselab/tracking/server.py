"""Serves MLflow's own web interface, on loopback."""

import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import distributions

from fuselab.spec.config import Tracking
from fuselab.spec.errors import UsageError
from fuselab.tracking import view
from fuselab.tracking.store import HOST, is_server

POLL_S = 0.2


def _answers(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=1)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
    except OSError:
        return False


def _require_servable(port: int) -> None:
    if not any(distributions(name="mlflow")):
        raise UsageError("mlflow-skinny can log but has no web interface; install mlflow, or log the folder elsewhere")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UsageError(f"cannot listen on port {port} ({error.strerror}); set tracking.port=") from None


def serve(tracking: Tracking, announce: Callable[[str], None]) -> None:
    """Announces the link once it works, and serves until interrupted. A store that is a server needs only the link."""
    link = view.link(tracking)
    if is_server(tracking):
        announce(link)
        return
    _require_servable(tracking.port)
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(tracking.port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # it would take 2 GiB
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": tracking.uri,  # not an argument, where other users could read a password
    }
    with subprocess.Popen(command, env=environment) as server:
        try:
            while server.poll() is None and not _answers(tracking.port):
                time.sleep(POLL_S)
            if server.poll() is None:
                announce(link)
            if server.wait():
                raise UsageError(f"the MLflow server exited with status {server.returncode}")
        finally:
            server.terminate()
