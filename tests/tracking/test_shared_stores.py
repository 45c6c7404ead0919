"""The stores that a team shares: PostgreSQL, and a server with sign-in. Each is started here, on loopback."""

import os
import pwd
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from commands import eventually, free_port, fuselab
from fuselab.store.folder import SweepFolder
from fuselab.tracking import server
from fuselab.tracking.descriptions import DESCRIPTION
from made_up import row, saved, sweep, with_manifest

pytestmark = pytest.mark.slow


@pytest.fixture
def postgresql():
    """Gives the URI of an empty database."""
    pytest.importorskip("psycopg")
    port = free_port()
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are closed to other users
        as_owner = {"cwd": home, "check": True, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            shutil.chown(home, nobody.pw_uid)
            as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        pg_ctl = ["pg_ctl", "--pgdata", f"{home}/data"]
        subprocess.run([*pg_ctl, "init", "-o", "--username=me --auth=trust --encoding=UTF8 --no-sync"], **as_owner)
        subprocess.run([*pg_ctl, "start", "-l", "log", "-o", f"-F -h 127.0.0.1 -p {port} -k {home}"], **as_owner)
        try:
            yield f"postgresql+psycopg://me@127.0.0.1:{port}/postgres"
        finally:
            subprocess.run([*pg_ctl, "stop", "--mode", "immediate"], **as_owner)


def runs_at(uri):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name("fuselab").experiment_id])


@pytest.mark.needs("pg_ctl")
def test_postgresql_takes_the_longest_names_when_they_are_logged_and_when_they_are_superseded(tmp_path, postgresql):
    workload, name = "w" * 240, "模" * 10 + "f" * 220

    def log(*rows):
        made = with_manifest(sweep(*rows), workloads={workload: ""})
        renamed = [one.model_copy(update={"workload": workload}) for one in rows]
        saved(made.model_copy(update={"rows": renamed}), tmp_path / name)
        done = fuselab(tmp_path, "log", name, f"tracking.uri={postgresql}")
        assert done.returncode == 0, done.stderr
        return runs_at(postgresql)

    summary, eager, fused = log(row("eager", 2), row("fused", 1))
    assert all(240 < len(run.info.run_name) <= 250 for run in (summary, eager, fused))
    assert (summary.data.tags["label"], fused.data.params["workload"]) == (name, workload)
    after = log(row("eager", 2), row("fused", status="wrong"))
    assert [run.info.status for run in after] == ["FINISHED", "FINISHED", "FAILED"]


@pytest.fixture
def guarded_server(tmp_path, monkeypatch):
    """Gives the address of a server with sign-in, and the password of `editor`, who may only edit `fuselab`."""
    pytest.importorskip("flask_wtf")
    from mlflow.server.auth.client import AuthServiceClient

    home = tmp_path / "server"
    home.mkdir()
    admins, editors = secrets.token_hex(8), secrets.token_hex(8)
    settings = {
        "default_permission": "NO_PERMISSIONS",
        "database_uri": f"sqlite:///{home}/users.db",
        "admin_username": "admin",
        "admin_password": admins,
        "auth_cache_ttl_seconds": 600,  # or each request would hash the password again
    }
    Path(home, "auth.ini").write_text("\n".join(["[mlflow]", *(f"{key} = {text}" for key, text in settings.items())]))
    assert fuselab(home, "log", saved(sweep(), home / "empty").path, "tracking.experiment=other").returncode == 0
    environment = os.environ | {
        "MLFLOW_AUTH_CONFIG_PATH": str(home / "auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_BACKEND_STORE_URI": f"sqlite:///{home}/mlflow.db",
    }
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--app-name", "basic-auth", "--workers", "1"]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], cwd=home, env=environment) as process:
        try:
            eventually(lambda: process.poll() is not None or server._answers(port))
            address = f"http://127.0.0.1:{port}"
            with monkeypatch.context() as patch:
                sign_in(patch, "admin", admins)
                experiment = MlflowClient(address).create_experiment("fuselab")
                users = AuthServiceClient(address)
                users.create_user("editor", editors)
                users.grant_user_permission("editor", "experiment", experiment, "EDIT")
            yield address, editors
        finally:
            process.terminate()


def sign_in(monkeypatch, user, password):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)


def test_a_server_with_sign_in_takes_a_sweep_and_its_changes_from_a_user_who_may_only_edit(
    tmp_path, guarded_server, monkeypatch
):
    address, password = guarded_server

    def log(name, *rows):
        saved(sweep(*rows), tmp_path / name)
        return fuselab(tmp_path, "log", name, f"tracking.uri={address}")

    first = row("eager", 2), row("fused", 1), row("tuned", status="skipped", cause="No compiler.")
    refused = log("out", *first)
    assert refused.returncode == 2 and "MLFLOW_TRACKING_USERNAME" in refused.stderr

    sign_in(monkeypatch, "editor", password)
    done = log("out", *first)
    assert "4 runs added" in done.stdout, done.stderr
    client = MlflowClient(address)
    summary = runs_at(address)[0]
    with pytest.raises(MlflowException, match="Permission denied"):
        client.delete_run(summary.info.run_id)
    client.set_tag(summary.info.run_id, DESCRIPTION, "My note.")

    (tmp_path / "out").rename(tmp_path / "renamed")
    done = log("renamed", first[0], row("fused", status="wrong"), row("tuned", 1))
    assert done.returncode == 0, done.stderr
    runs = runs_at(address)
    current = {run.data.params.get("variant"): run for run in runs if run.data.tags["kind"] != "superseded"}
    assert len(runs) - len(current) == 2
    assert {run.data.tags["label"] for run in current.values()} == {"renamed"}
    assert (current["fused"].info.status, current["tuned"].info.status) == ("FAILED", "FINISHED")
    assert not {"cause", DESCRIPTION} & current["tuned"].data.tags.keys()
    assert current[None].data.tags[DESCRIPTION] == "My note."
    assert [file.path for file in client.list_artifacts(current[None].info.run_id)] == ["sweep.json"]
    assert str(tmp_path) not in str(current[None].data.tags)
    assert SweepFolder(tmp_path / "renamed").read().mlflow_runs.address == address
    assert f"The store {address} has 6 runs" in fuselab(tmp_path, "ui", f"tracking.uri={address}").stdout
