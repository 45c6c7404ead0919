"""Runs the commands as a user does."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import distributions
from io import StringIO

import psutil
import pytest

from fuselab import cli
from fuselab.tracking.runs import MlflowClient

COMMAND = [sys.executable, "-m", "fuselab"]
TINY = [
    "device=cpu",
    "workloads=sigmoid_residual",
    "batch=4",
    "in_features=5",
    "out_features=6",
    "timing.budget_s=0.01",
]


def fuselab(cwd, *arguments):
    """In this process, which has already imported torch and MLflow and started the fork server."""
    with chdir(cwd), redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as errors:
        status = cli.main(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), errors.getvalue())


@contextmanager
def running(cwd, *arguments):
    """Every process that it starts, however indirectly, carries a mark by which it can be found afterwards.

    The mark has a name that a sandbox lets in.
    """
    environment = os.environ | {"LC_FUSELAB_TEST_MARK": str(cwd)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    # A shell starts a background job, such as this suite, deaf to Ctrl-C.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*COMMAND, *arguments], cwd=cwd, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            for leftover in marked(cwd):
                leftover.kill()


def marked(cwd):
    return [
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("LC_FUSELAB_TEST_MARK") == str(cwd)
    ]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def runs_in(home):
    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("fuselab").experiment_id])


def link_from(ui):
    if not any(distributions(name="mlflow")):
        assert ui.wait(60) == 2
        pytest.skip("needs MLflow's server")
    return next(line for line in ui.stdout if line.startswith("http"))
