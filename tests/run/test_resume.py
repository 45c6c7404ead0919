"""A sweep that was stopped, however rudely, goes on with the same command and loses or doubles nothing."""

import json
import os
import re
import resource
import shutil
import signal
import statistics
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import pytest

from attempts import LINEAR, check
from commands import COMMAND, TINY, eventually, fuselab, marked, running, runs_in
from fuselab import cli
from fuselab.store import results
from fuselab.store.folder import SweepFolder
from fuselab.verdicts import Verdict

SWEEP = ["sweep", *TINY, "batch=[2,3,4,5]", "variants=[eager,fused]", "trace=false", "out=sweep"]


def records(home):
    return {path: path.read_bytes() for path in (home / "sweep/records").glob("*/*/*.json")}


def assert_resumes_whole(home):
    before = records(home)
    done = fuselab(home, *SWEEP)
    assert done.returncode == 0, done.stdout + done.stderr
    table, (client, runs) = pd.read_csv(home / "sweep/results.csv"), runs_in(home)
    assert len(table) == 8 and (table.status == "correct").all() and table.speedup.notna().all()
    assert before.items() <= records(home).items()
    assert len(runs) == len({run.data.tags["row"] for run in runs}) == 9
    every = client.search_runs([runs[0].info.experiment_id], run_view_type=3)
    assert "RUNNING" not in {run.info.status for run in every}
    return done


def compiling(home):
    return any(process.name() == "cc1plus" for process in marked(home) if process.is_running())


MOMENTS = {
    "a build": compiling,
    "a measurement": lambda home: len(records(home)) >= 4,
    "MLflow's first set-up": lambda home: any(home.glob("mlflow.db.*/mlflow.db")),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.slow
def test_kill_9(tmp_path, monkeypatch, moment):
    if moment == "a build":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(short := Path(os.environ.get("TMPDIR", "/tmp"), f"t{os.getpid()}")))
    short.mkdir(exist_ok=True)  # not under tmp_path: a socket's path must be short

    def reached():
        try:
            return MOMENTS[moment](tmp_path)
        except (psutil.NoSuchProcess, FileNotFoundError):
            return False

    with running(tmp_path, *SWEEP) as sweep:
        eventually(reached)
        os.kill(sweep.pid, signal.SIGKILL)
        eventually(lambda: not marked(tmp_path), 10)
    assert len(records(tmp_path)) < 8 and not list(short.glob("fuselab-*"))
    shutil.rmtree(short)
    monkeypatch.delenv("TMPDIR")
    assert_resumes_whole(tmp_path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    home = tmp_path_factory.mktemp("whole")
    assert fuselab(home, *SWEEP).returncode == 0
    return home


@pytest.fixture
def home(whole, tmp_path, monkeypatch):
    shutil.copytree(whole / "sweep", tmp_path / "sweep")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_damaged_record_is_measured_again_beside_a_fresh_baseline_and_its_run_replaced(home):
    assert cli.main(["log", "sweep"]) == 0
    damaged = home / "sweep/records/sigmoid_residual/3x5x6/fused.json"
    damaged.write_bytes(damaged.read_bytes()[:99])
    others = {path: content for path, content in records(home).items() if path != damaged}
    done = fuselab(home, *SWEEP)
    assert done.returncode == 0 and "the missing 1 of 8 rows" in done.stdout and Path(f"{damaged}.damaged").exists()
    assert others.items() <= records(home).items()
    table = results.table(SweepFolder("sweep").read()).set_index(["variant", "batch"])
    fresh = statistics.median(json.loads(damaged.read_text())["timing"]["baseline_ms"])
    assert fresh != table.latency_ms["eager", 3] and table.speedup["fused", 3] == fresh / table.latency_ms["fused", 3]
    (run,) = (run for run in runs_in(home)[1] if run.data.tags["row"].endswith("3x5x6/fused"))
    assert run.data.metrics["latency_ms"] == float(f"{table.latency_ms['fused', 3]:.4g}")
    assert len(runs_in(home)[1]) == 9


@pytest.mark.slow
def test_a_full_disk_is_named_and_costs_no_row(home):
    """A limit on the size of files stands in for it: writes are cut short and then refused, in the same way."""
    shutil.rmtree(home / "sweep/records/sigmoid_residual/5x5x6")
    before = records(home)
    done = subprocess.run(
        [*COMMAND, *SWEEP],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert done.returncode == 2 and "File too large" in done.stderr and "Traceback" not in done.stderr
    assert before.items() <= records(home).items()
    assert_resumes_whole(home)


def edited(home, change):
    manifest = json.loads((home / "sweep/sweep.json").read_text())
    change(manifest)
    (home / "sweep/sweep.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("override", "change", "message"),
    [
        ("seed=1", dict, "seed was 0 and is 1"),
        ("seed=0", lambda made: made["machine"].update(name="Another"), "device was Another and is"),
        ("seed=0", lambda made: made["sources"].update({"kernels/problem.h": "0"}), "kernels/problem.h has changed"),
        ("batch=[2,3,4,6]", dict, "leaves out its row sigmoid_residual/5x5x6/eager"),
        ("seed=0", lambda made: made.update(format=2), "has format 2"),
    ],
    ids=["seed", "device", "source", "plan", "format"],
)
def test_other_conditions_are_refused_by_name_and_nothing_is_touched(home, capsys, override, change, message):
    edited(home, change)
    before = records(home), (home / "sweep/sweep.json").read_bytes()
    assert cli.main([*SWEEP, override]) == 2 and message in capsys.readouterr().err
    assert (records(home), (home / "sweep/sweep.json").read_bytes()) == before


def test_two_commands_cannot_write_one_folder(home, capsys):
    with SweepFolder("sweep").owned():
        assert cli.main(SWEEP) == 2 and "another fuselab is writing" in capsys.readouterr().err


def test_a_check_takes_in_a_new_candidate_and_measures_only_an_edited_one_again(tmp_path):
    first = check(tmp_path, LINEAR, {"a": LINEAR.candidate()})
    second = check(tmp_path, LINEAR, {"b": LINEAR.candidate()})
    assert second["a"] == first["a"] and second["b"].timing.baseline_ms
    third = check(tmp_path, LINEAR, {"a": LINEAR.candidate("return x")})
    assert third["a"].verdict.status == "wrong" and third | {"a": second["a"]} == second
    assert len(list(tmp_path.glob("out/records/*/*/a.json.outdated"))) == 1


def test_a_mapping_that_a_cause_advises_can_be_given_to_the_same_folder(tmp_path):
    square = LINEAR._replace(sizes="batch_size, input_size, hidden_size = 19, 24, 24")
    setup = "self.w = nn.Parameter(torch.rand(24, 24)); self.b = nn.Parameter(torch.rand(24))"
    texts = {
        "same": square.candidate(),
        "own": square.candidate("return torch.tanh(x @ self.w + self.b) * 3", setup=setup),
    }
    before = check(tmp_path, square, texts, "timed=false")
    advice = re.search(r"mapping=\[.*\]", before["own"].verdict.cause)[0]
    after = check(tmp_path, square, texts, "timed=false", advice)
    assert after["own"].verdict.status == "correct" and not list(tmp_path.glob("out/records/*/*/same.json.outdated"))


@pytest.mark.slow
def test_a_helper_has_no_row_and_its_change_or_a_machines_fault_has_a_row_measured_again(tmp_path):
    files = {
        "a": LINEAR.candidate("return torch.tanh(self.fc(x)) * GAIN", top="from gain import GAIN"),
        "gain": "GAIN = 3",
    }
    rows = check(tmp_path, LINEAR, files, "timed=false")
    assert list(rows) == ["eager", "a"] and rows["a"].verdict.status == "correct"
    assert check(tmp_path, LINEAR, {"gain": "GAIN = 4"}, "timed=false")["a"].verdict.status == "wrong"
    (tmp_path / "attempts/gain.py").unlink()
    assert check(tmp_path, LINEAR, {}, "timed=false")["a"].verdict.status == "invalid"
    assert check(tmp_path, LINEAR, {"gain": "GAIN = 3"}, "timed=false") == rows
    fault = Verdict(status="skipped", cause="No compiler was found.", machine_fault=True)
    SweepFolder(tmp_path / "out").add(rows["a"].model_copy(update={"verdict": fault}))
    assert check(tmp_path, LINEAR, {"gain": "GAIN = 3"}, "timed=false") == rows


@pytest.mark.slow
def test_repeat_gives_the_same_verdicts_and_errors_exactly(tmp_path):
    first = [
        "sweep",
        *TINY,
        "workloads=*",
        "variants=[eager,fused,tuned,faulty_one*]",
        "seed=7",
        "trace=false",
        "out=a",
    ]
    assert fuselab(tmp_path, *first).returncode == 0
    done = fuselab(tmp_path, "repeat", "a", "out=b")
    a, b = (SweepFolder(tmp_path / name).read() for name in "ab")
    assert done.returncode == 0 and "Not as in" not in done.stdout
    assert a.manifest.config == b.manifest.config and a.manifest.id != b.manifest.id and len(a.rows) == 8
    assert [(row.key, row.verdict) for row in a.rows] == [(row.key, row.verdict) for row in b.rows]
    assert (
        len(a.manifest.sources["kernels/cpu/fused.cpp"]) == 64
        and {"torch", "c++"} <= a.manifest.machine.versions.keys()
    )
