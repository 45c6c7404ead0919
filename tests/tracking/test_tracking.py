"""MLflow as a view of the records: a real server, a dead one, and stores that others write to."""

import shutil
import socket
import subprocess

import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

import made_up
from commands import COMMAND, TINY, free_port, fuselab, link_from, running, runs_in
from fuselab import cli
from fuselab.spec import config
from fuselab.spec.shapes import Shape
from fuselab.store.folder import SweepFolder
from fuselab.tracking import entries, view
from fuselab.tracking.runs import Logger, MlflowClient
from fuselab.variants import registry


def folder_of(path, count, identity="0"):
    sweep = made_up.sweep(*(made_up.row("eager", 1, shape=Shape.of_gemm(batch + 1, 1, 1)) for batch in range(count)))
    made_up.saved(made_up.with_manifest(sweep, id=identity * 32), path)
    return str(path)


def at_once(home, folders, *overrides):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": home}
    writers = [subprocess.Popen([*COMMAND, "log", folder, *overrides], **pipes) for folder in folders]
    said = [writer.communicate(timeout=300)[0] for writer in writers]
    assert [writer.returncode for writer in writers] == [0] * len(folders), said


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = free_port()
    with running(tmp_path_factory.mktemp("server"), "ui", f"tracking.port={port}") as ui:
        link_from(ui)
        yield f"http://127.0.0.1:{port}"


@pytest.mark.slow
def test_a_server_that_never_answers_costs_no_row_and_the_printed_command_catches_up(tmp_path, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"tracking.uri='http://me:secret@127.0.0.1:{silent.getsockname()[1]}'"
        done = fuselab(tmp_path, "sweep", *TINY, "batch=[2,3,4]", "variants=eager", "out=sweep", uri)
        silent.settimeout(0.1)
        attempts = 0
        with pytest.raises(TimeoutError):
            while silent.accept()[0].close() is None:
                attempts += 1
    assert done.returncode == 0 and "fuselab log sweep" in done.stdout and 1 <= attempts <= 2
    assert "secret" not in done.stdout + done.stderr + (tmp_path / "sweep/sweep.json").read_text()

    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
    (tmp_path / "sweep").rename(tmp_path / "moved")
    assert "4 runs added" in fuselab(tmp_path, "log", "moved", f"tracking.uri={server}").stdout
    client = MlflowClient(server)
    (summary,) = client.search_runs([client.get_experiment_by_name("fuselab").experiment_id], "tags.kind = 'summary'")
    assert {"report.html", "traces"} <= {file.path for file in client.list_artifacts(summary.info.run_id)}


@pytest.fixture(scope="module")
def remote(tmp_path_factory, server):
    """A folder that was logged to the server, which holds the artifacts too."""
    wrong = made_up.row("faulty_no_residual", status="wrong", cause="It is `off`: ![a](http://b) <i>.", error=0.5)
    sweep = made_up.sweep(made_up.row("eager", 2, error=7.2134567e-7), made_up.row("fused", 1), wrong)
    folder = made_up.saved(sweep, tmp_path_factory.mktemp("remote") / "before")
    store = [f"tracking.uri={server}", "tracking.experiment=remote"]
    assert cli.main(["report", str(folder.path)]) == cli.main(["log", str(folder.path), *store]) == 0
    return folder, store, MlflowClient(server)


def runs_of(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


@pytest.mark.slow
def test_a_server_as_the_store_gets_runs_that_read_right_and_files_that_stay_fresh(remote, tmp_path):
    folder, store, client = remote
    summary, eager, fused, wrong = runs = runs_of(client, "remote")
    assert [run.info.status for run in runs] == ["FINISHED"] * 3 + ["FAILED"]
    assert wrong.data.tags["mlflow.note.content"] == "wrong: `` It is `off`: ![a](http://b) <i>. ``"
    assert (eager.data.metrics["rel_error"], fused.data.metrics["speedup"]) == (7.21e-7, 2)
    assert {(run.data.tags["label"], run.data.tags["machine"]) for run in runs} == {("before", "Test GPU")}
    assert all(abs(run.info.start_time / 1e3 - folder.read_manifest().started.timestamp()) < 1 for run in runs)
    assert summary.info.artifact_uri.startswith("mlflow-artifacts:")

    def report():
        client.download_artifacts(summary.info.run_id, "report.html", str(tmp_path))
        return (tmp_path / "report.html").read_text()

    assert fused.info.run_id in report()
    folder.report.write_text("rebuilt")
    said = [fuselab(tmp_path, "log", folder.path, *store).stdout.strip() for _ in range(2)]
    assert said[0] == f"{said[1]}; uploaded report.html" and "0 runs added" in said[1] and report() == "rebuilt"


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_the_link_shows_the_results_on_a_laptop_and_they_stay_once_the_view_is_adopted(remote):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(120_000)
        page.goto(view.link(config.load(remote[1]).tracking))
        page.get_by_role("button", name="Override saved view").click()
        page.reload()
        page.get_by_text("7.21e-7").wait_for()
        page.wait_for_function(
            """names => names.every(name => {
                const cell = [...document.querySelectorAll('.ag-header-cell')].find(c => c.innerText.trim() == name);
                const table = document.querySelector('.ag-root');
                return cell && cell.getBoundingClientRect().right <= table.getBoundingClientRect().right;
            })""",
            arg=["Run Name", "status", "latency_ms", "speedup", "rel_error", "precision"],
        )
        page.locator("label:has(input[value=CHART])").click()
        chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text="latency_ms")
        chart.locator(".scatterlayer .point").nth(1).wait_for(state="attached")
        assert chart.locator(".xtitle").text_content() == "batch"
        assert page.locator(".barlayer .point").count() == 0


def test_a_variant_keeps_its_colour_and_a_summary_says_what_was_run():
    sweep = made_up.sweep(*(made_up.row(name, 1) for name in registry.swept()))
    colours = [
        [entry.tags["mlflow.runColor"] for entry in entries.of_rows(sweep.manifest, rows)]
        for rows in (sweep.rows, sweep.rows[::-1])
    ]
    assert colours[0] == colours[1][::-1] and len(set(colours[0])) == len(sweep.rows)
    check = made_up.with_manifest(sweep, command="check", files=("model.py",))
    assert entries.of_sweep(check, "a").description.startswith("A check of ` sigmoid_residual `")
    scores = entries.of_sweep(made_up.bench(**{"t=1": {1: [2]}, "t:1": {1: ["wrong"]}}), "a").metrics
    assert [value for name, value in scores.items() if name.endswith(".fast_0")] == [1, 0]


def test_rows_are_replaced_with_the_right_to_edit_alone(tmp_path, monkeypatch):
    def refuse(*_):
        raise MlflowException("Permission denied", PERMISSION_DENIED)

    def log(row):
        run = Logger(tracking, made_up.sweep(row).manifest).log_rows([row]).ids[row.key]
        return runs_in(tmp_path)[0].get_run(run)

    monkeypatch.setattr(MlflowClient, "delete_run", refuse)
    tracking = config.load([f"tracking.uri=sqlite:///{tmp_path}/mlflow.db?timeout=30"]).tracking
    skipped, timed = log(made_up.row("eager", status="skipped", cause="No compiler.")), log(made_up.row("eager", 3))
    assert timed.info.run_id == skipped.info.run_id and timed.data.metrics["latency_ms"] == 3
    assert not {"cause", "mlflow.note.content"} & timed.data.tags.keys()
    wrong = made_up.row("eager", status="wrong")
    assert "latency_ms" not in log(wrong).data.metrics and log(wrong).info.status == "FAILED"
    assert sorted(run.data.tags["kind"] for run in runs_in(tmp_path)[1]) == ["measurement", "superseded"]

    monkeypatch.setattr(MlflowClient, "log_artifact", lambda *_: {}["no credentials"])
    command = ["log", folder_of(tmp_path / "a", 1, "a")]
    done = fuselab(tmp_path, *command)
    assert done.returncode == 2 and "no credentials" in done.stderr
    monkeypatch.undo()
    assert "0 runs added to sqlite:///mlflow.db; uploaded sweep.json" in fuselab(tmp_path, *command).stdout


@pytest.mark.parametrize("uri", ["file:./mlruns", "plugin://me:p@ss/w,ord@store?password=p@ss", "sqlite:///:memory:"])
def test_a_store_that_cannot_be_used_stops_only_the_logging_and_shows_no_password(tmp_path, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    folder = folder_of(tmp_path / "a", 1)
    assert fuselab(tmp_path, "compare", folder, folder).returncode == 0
    for override in ([], [f"tracking.uri={uri}"], [f"tracking.url={uri}"]):
        done = fuselab(tmp_path, "log", folder, *override)
        assert done.returncode == 2 and "@ss" not in done.stderr and "w,ord" not in done.stderr
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    assert config.load([]).tracking.uri == "sqlite:///mlflow.db"


@pytest.mark.slow
def test_a_deleted_experiment_is_named_with_the_remedy(tmp_path, server, capsys):
    client = MlflowClient(server)
    client.delete_experiment(client.create_experiment("gone"))
    log = ["log", folder_of(tmp_path, 1), f"tracking.uri={server}"]
    assert cli.main([*log, "tracking.experiment=gone"]) == 2 and "'gone' is deleted; restore" in capsys.readouterr().err
    assert cli.main([*log, "tracking.experiment=another"]) == 0


@pytest.mark.slow
def test_four_writers_on_a_new_store_two_of_them_with_one_folder(tmp_path):
    folders = [folder_of(tmp_path / name, 5, name) for name in "abc"]
    at_once(tmp_path, [*folders, folders[0]])
    assert len(runs_in(tmp_path)[1]) == 3 * 6


@pytest.mark.slow
def test_four_writers_on_a_servers_new_experiment(tmp_path, server):
    at_once(
        tmp_path,
        [folder_of(tmp_path / name, 2, name) for name in "abcd"],
        f"tracking.uri={server}",
        "tracking.experiment=new",
    )
    client = MlflowClient(server)
    assert len(client.search_runs([client.get_experiment_by_name("new").experiment_id])) == 4 * 3


def test_past_one_page_of_a_search_nothing_is_logged_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("fuselab.tracking.contents.PAGE", 4)
    sweep = SweepFolder(folder_of(tmp_path, 11)).read()
    tracking = config.load([f"tracking.uri='sqlite:///{tmp_path}/mlflow.db'"]).tracking
    first, second = Logger(tracking, sweep.manifest), Logger(tracking, sweep.manifest)
    assert first.log_rows(sweep.rows[:-2]).ids.items() < second.log_rows(sweep.rows).ids.items()
    assert (first.added, second.added) == (9, 2)
