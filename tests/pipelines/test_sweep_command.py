"""The commands, run as a user runs them."""

import gzip
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import torch

from commands import COMMAND, TINY, eventually, free_port, fuselab, link_from, marked, running, runs_in
from fuselab import cli
from fuselab.store.folder import SweepFolder
from fuselab.variants import registry

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def smoke(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("a folder")
    command = [*COMMAND, "sweep", "experiment=smoke", f"device={request.param}", "out=sweep"]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return home, pd.read_csv(home / "sweep/results.csv"), done


def test_standard_variants_are_correct_and_timed_and_faulty_ones_are_caught(smoke):
    _, table, done = smoke
    assert set(table.variant) == {name for name, one in registry.swept().items() if "fp32" in one.model_types}
    assert table.cause.isna().equals(table.status == "correct")
    ran = table[table.status != "skipped"]
    others, faulty = ran[ran.family != "faulty"], ran[ran.family == "faulty"]
    assert others.family.nunique() == 5 and (others.status == "correct").all()
    assert ((others.latency_low_ms <= others.latency_ms) & (others.latency_ms <= others.latency_high_ms)).all()
    assert (others.speedup > 0).all() and (others[others.variant == "eager"].speedup == 1).all()
    assert (
        others[others.precision == "fp32"].peak_memory_bytes >= 4 * (others.batch * others.out_features).max()
    ).all()
    assert faulty.variant.nunique() >= 8 and faulty.status.isin(["wrong", "crashed"]).all()
    assert faulty[faulty.status == "wrong"].cause.str.startswith("The cause is that").sum() >= 8
    assert faulty.latency_ms.isna().all() and faulty.speedup.isna().all()
    assert "sweep/report.html" in done.stdout and "make ui" in done.stdout
    assert f"{len(table)}/{len(table)} rows" in done.stderr


def test_the_ranges_nest_in_the_profilers_trace_too(smoke):
    (file,) = (smoke[0] / "sweep/traces").glob("scale_batchnorm-*")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    ranges = sorted((e for e in events if e.get("cat") == "user_annotation"), key=lambda e: e["ts"])
    kernel = next(e for e in events if e["name"] == "aten::batch_norm")
    around = [e["name"] for e in ranges if e["ts"] <= kernel["ts"] <= e["ts"] + e["dur"]]
    assert around == [*file.name.removesuffix(".json.gz").split("-"), "trace"]


def test_mlflow_has_a_run_a_row_and_a_summary(smoke):
    home, table, _ = smoke
    client, runs = runs_in(home)
    (summary,) = (run for run in runs if run.data.tags["kind"] == "summary")
    assert len(runs) == len(table) + 1
    failed = {run.data.tags["status"] for run in runs if run.info.status != "FINISHED"}
    assert failed == set(table.status) - {"correct"}
    assert {"report.html", "sweep.json", "traces"} <= {file.path for file in client.list_artifacts(summary.info.run_id)}
    assert summary.data.params["seed"] == "0" and summary.data.params["machine.versions.torch"] == torch.__version__
    fastest = client.search_runs(
        [summary.info.experiment_id], "tags.status = 'correct'", order_by=["metrics.latency_ms"]
    )[0]
    best = table.loc[table.latency_ms.idxmin()]
    assert fastest.data.metrics["latency_ms"] == pytest.approx(best.latency_ms, rel=1e-3)
    assert fastest.data.metrics["batch"] == best.batch and "mlflow.parentRunId" not in fastest.data.tags
    assert fastest.info.run_id in (home / "sweep/report.html").read_text()


def test_a_moved_folder_gives_the_same_views_and_is_logged_once(smoke, tmp_path, monkeypatch, capsys):
    original, moved = smoke[0] / "sweep", tmp_path / "moved"
    shutil.copytree(original, moved, ignore=shutil.ignore_patterns("results.csv", "report.html"))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "moved"]) == 0
    assert all((moved / name).read_bytes() == (original / name).read_bytes() for name in ("results.csv", "report.html"))
    assert cli.main(["log", "moved"]) == 0
    client, runs = runs_in(tmp_path)
    client.update_run(runs[0].info.run_id, "RUNNING")  # as a kill would leave it
    assert cli.main(["log", "moved"]) == cli.main(["log", "moved"]) == 0
    said = re.findall(r"(\d+) runs added to \S+?(?:; (\d+) updated|;|$)", capsys.readouterr().out, re.M)
    assert said == [(str(len(runs)), ""), ("0", "1"), ("0", "")]
    assert client.get_run(runs[0].info.run_id).info.status == runs[0].info.status
    assert len(runs_in(tmp_path)[1]) == len(smoke[1]) + 1


def test_ui_prints_a_link_that_answers_and_leaves_no_process(smoke, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")  # which this process has set, and the command would inherit
    home, port = smoke[0], free_port()
    with running(home, "ui", f"tracking.port={port}") as ui:
        link = link_from(ui)
        assert link.startswith(f"http://127.0.0.1:{port}/#/experiments/1/runs?workflowType=machine_learning")
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get?experiment_id=1") as reply:
            assert json.load(reply)["experiment"]["name"] == "fuselab"
        servers = psutil.Process(ui.pid).children(recursive=True)
        assert {server.environ().get("MLFLOW_DISABLE_TELEMETRY") for server in servers} == {"true"}
        ui.terminate()
        assert ui.wait(60) == 0
        eventually(lambda: not marked(home), 10)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "pre-empted"])
def test_an_interruption_keeps_finished_rows_and_leaves_no_process(tmp_path, how):
    batches = f"batch=[{','.join(map(str, range(2, 200)))}]"
    with running(tmp_path, "sweep", *TINY, batches, "variants=[eager,eager]", "out=sweep") as sweep:
        eventually(lambda: len(list(tmp_path.glob("sweep/records/*/*/*.json"))) >= 3)
        for process in sorted(marked(tmp_path), key=lambda process: -process.pid):  # workers first
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)
            time.sleep(0.1)
        status = sweep.wait(60)
        eventually(lambda: not marked(tmp_path), 10)
        rows = SweepFolder(tmp_path / "sweep").read().rows
        assert len(rows) >= 3 and all(row.verdict.status == "correct" for row in rows)
        assert status == 130 and "fuselab log sweep" in sweep.stdout.read()
        assert len(pd.read_csv(tmp_path / "sweep/results.csv")) == len(rows)
        assert "incomplete" in (tmp_path / "sweep/report.html").read_text()


def test_a_standard_variant_that_fails_is_a_finding(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    done = fuselab(tmp_path, "sweep", *TINY, "variants=compiled")
    assert done.returncode == 1 and "FINDING: compiled on sigmoid_residual at 4x5x6" in done.stdout


def test_the_main_process_never_loads_torch(tmp_path):
    code = (
        "import sys; from fuselab import cli; from fuselab.pipelines import check, profile; "
        "print(cli.main(['sweep', 'variants=fusd']), cli.main(sys.argv[1:]), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "sweep", *TINY, "variants=[eager,fused]", "trace=false"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).endswith("2 0 False\n")


@pytest.mark.slow
def test_the_baselines_and_the_tuned_variant_get_a_sustained_time_at_the_shapes_that_ask_for_one(tmp_path):
    sizes = "shapes.cpu=[8x16x8,9x16x8]", "sustained_shapes=[9x16x8]", "device=cpu", "workloads=sigmoid_residual"
    done = fuselab(tmp_path, "sweep", *sizes, "variants=[eager,fused,tuned]", "trace=false", "out=out")
    held = pd.read_csv(tmp_path / "out/results.csv").query("sustained_ms > 0")
    assert list(zip(held.variant, held.batch, strict=True)) == [("eager", 9), ("tuned", 9)]
    assert "Under sustained load at 9x16x8, tuned is" in done.stdout
    assert "under sustained load</summary>" in (tmp_path / "out/report.html").read_text()
    assert sum("sustained_ms" in run.data.metrics for run in runs_in(tmp_path)[1]) == 2


def test_a_sweep_in_which_nothing_ran_is_a_finding(tmp_path):
    done = fuselab(tmp_path, "sweep", *TINY, "variants=eager", "batch=999999999", "in_features=999999")
    assert done.returncode == 1 and "FINDING: Nothing ran." in done.stdout
