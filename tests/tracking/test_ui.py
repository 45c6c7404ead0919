"""What `fuselab ui` says of its store, and where it points the reports. The server itself is left out."""

import shutil
import socket
from contextlib import nullcontext

import pytest

from commands import free_port, fuselab
from fuselab.tracking import contents, server
from made_up import row, saved, sweep, with_manifest


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    monkeypatch.setattr(server, "require_servable", lambda _: None)
    monkeypatch.setattr(server, "serving", lambda _: nullcontext(lambda: None))


def log(home, name, *overrides):
    folder = saved(with_manifest(sweep(row("eager", 2), row("fused", 1)), id=name[0] * 32), home / name)
    assert fuselab(home, "log", name, *overrides).returncode == 0
    return folder


def test_it_names_the_store_and_counts_its_runs_and_says_if_it_is_new(tmp_path, monkeypatch):
    said = fuselab(tmp_path, "ui").stdout
    assert f"There was no store at {tmp_path}/mlflow.db" in said and "0 runs" in said and "tracking.uri=" in said
    log(tmp_path, "a")
    said = fuselab(tmp_path, "ui").stdout
    assert f"The store {tmp_path}/mlflow.db has 3 runs in the experiment 'fuselab'." in said
    assert "tracking.uri=" not in said and "http://127.0.0.1:5000/" in said
    monkeypatch.setattr(contents, "MOST_COUNTED", 2)
    assert "has over 2 runs" in fuselab(tmp_path, "ui").stdout


def test_the_reports_of_earlier_and_later_sweeps_link_to_the_port_that_is_served(tmp_path):
    earlier, elsewhere, deleted = (log(tmp_path, name) for name in "abc")
    assert earlier.read().mlflow_runs.address == "http://127.0.0.1:5000"
    fuselab(tmp_path, "report", "a")
    fuselab(tmp_path, "log", "b", "tracking.uri=sqlite:///other.db")
    shutil.rmtree(deleted.path)

    port = free_port()
    address = f"http://127.0.0.1:{port}"
    said = fuselab(tmp_path, "ui", f"tracking.port={port}").stdout
    assert f"The links in 1 sweep folder now lead to {address}." in said
    page = earlier.report.read_text()
    assert f"{address}/#/experiments/1/runs/" in page and ":5000/" not in page
    assert elsewhere.read().mlflow_runs.address == "http://127.0.0.1:5000"
    assert not deleted.path.exists()
    assert log(tmp_path, "d").read().mlflow_runs.address == address
    assert log(tmp_path, "e", "tracking.port=5009").read().mlflow_runs.address == "http://127.0.0.1:5009"


def test_a_port_that_is_taken_is_refused_before_a_store_is_made(tmp_path, monkeypatch):
    monkeypatch.undo()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = fuselab(tmp_path, "ui", f"tracking.port={taken.getsockname()[1]}")
    assert done.returncode == 2
    assert not list(tmp_path.iterdir())
