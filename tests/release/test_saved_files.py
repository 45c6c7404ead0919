"""Files that the releases wrote, in format_1/, still open whole. Never regenerate them.

Release 7f1ae41 wrote `sweep` and `check`, and release 9b4e10f wrote `bench` and `models`, a sweep of a user's model.
All ran in /tmp/example. Each mlflow_RELEASE.sql.gz is a dump of the store that the release logged its two folders to.
model.pt is a pickled model with an input and its output; program.pt2 is that model, exported.
"""

import gzip
import json
import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import fuselab.nn
import made_up
from attempts import LINEAR, put, write
from commands import runs_in
from fuselab import cli
from fuselab.store.folder import SweepFolder, read_record
from fuselab.store.records import Row

SAVED = Path(__file__).with_name("format_1")
CANDIDATES = {
    "no_factor": LINEAR.candidate("return torch.tanh(self.fc(x))"),
    "prose": "Certainly! Here is a faster kernel.\n",
    "right": LINEAR.candidate(),
}
BENCH_FILES = {
    "problems/level1/1_tanh.py": LINEAR.reference,
    "first/level_1_problem_1_sample_0_kernel.py": CANDIDATES["right"],
    "first/level_1_problem_1_sample_1_kernel.py": CANDIDATES["no_factor"],
    "second/level_1_problem_1_sample_0_kernel.py": CANDIDATES["prose"],
}
RELEASES = {"sweep": "7f1ae41", "check": "7f1ae41", "bench": "9b4e10f", "models": "9b4e10f"}  # by folder
RUNS_IN_STORE = {"7f1ae41": 12, "9b4e10f": 8}


@pytest.fixture(params=list(RELEASES))
def folder(request, tmp_path, monkeypatch):
    """A copy of one folder, beside the store and the checked files, as if /tmp/example were here."""

    def moved(text):
        return text.replace("/tmp/example", str(tmp_path))

    monkeypatch.chdir(tmp_path)
    manifest = shutil.copytree(SAVED / request.param, tmp_path / request.param) / "sweep.json"
    manifest.write_text(moved(manifest.read_text()))
    write(tmp_path, LINEAR, CANDIDATES)
    put(tmp_path, BENCH_FILES)
    dump = SAVED / f"mlflow_{RELEASES[request.param]}.sql.gz"
    with closing(sqlite3.connect("mlflow.db")) as store:
        store.executescript(moved(gzip.decompress(dump.read_bytes()).decode()))
    return request.param


def table_in(folder):
    return pd.read_csv(Path(folder, "results.csv"))


def test_a_folder_reports_and_compares_whole(folder):
    Path(folder, "results.csv").unlink()
    assert cli.main(["report", folder]) == cli.main(["compare", folder, str(SAVED / folder)]) == 0
    saved = table_in(SAVED / folder)
    pd.testing.assert_frame_equal(table_in(folder).iloc[:, : saved.shape[1]], saved)
    page = Path(folder, "report.html").read_text()
    assert all(name in page for name in (saved.run.dropna() if folder == "bench" else saved.variant))


def test_logging_adds_nothing_to_the_old_store_and_every_row_to_a_new_one(folder, tmp_path, capsys):
    def runs():
        return {run.info.run_id: (run.data.tags["row"], run.data.metrics) for run in runs_in(tmp_path)[1]}

    before = runs()
    assert cli.main(["log", folder]) == cli.main(["log", folder, "tracking.uri=sqlite:///new.db"]) == 0
    assert len(before) == RUNS_IN_STORE[RELEASES[folder]] and runs() == before
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["0", str(len(table_in(folder)) + 1)]


def test_a_folder_repeats_with_the_same_rows_and_verdicts(folder):
    has_wrong_candidates = folder in ("check", "bench")
    assert cli.main(["repeat", folder, "trace=false", "out=again"]) == int(has_wrong_candidates)
    columns = ["workload", "variant", "shape", "batch", "in_features", "out_features", "status", "kernelbench"]
    old, new = table_in(folder), table_in("again")
    pd.testing.assert_frame_equal(new[columns], old[columns])
    old_lead, new_lead = ([str(cause).partition(":")[0] for cause in table.cause] for table in (old, new))
    assert new_lead == old_lead


@pytest.mark.parametrize("folder", ["bench"], indirect=True)
def test_a_bench_keeps_its_scores_and_its_files_for_kernelbench(folder):
    shutil.rmtree("bench/runs")
    assert cli.main(["report", "bench"]) == 0
    saved = pd.read_csv(SAVED / "bench/scores.csv")
    pd.testing.assert_frame_equal(pd.read_csv("bench/scores.csv").iloc[:, : saved.shape[1]], saved)
    for run in ("first", "second"):
        file = f"bench/runs/{run}/eval_results.json"
        assert json.loads(Path(file).read_text()) == json.loads((SAVED / file).read_text())


def paths_in(value, prefix=""):
    """Every field of a JSON value, as `verdict.checks.loss.norm`."""
    if isinstance(value, list):
        return {path for item in value for path in paths_in(item, prefix)}
    if isinstance(value, dict):
        return {path for name, item in value.items() for path in paths_in(item, f"{prefix}{name}.")}
    return {prefix.removesuffix(".")}


@pytest.mark.parametrize("name", RELEASES)
def test_a_row_is_written_with_the_field_names_of_the_release(name, tmp_path):
    saved, again = SweepFolder(SAVED / name), SweepFolder(tmp_path)
    for path in saved.row_files():
        row = saved.read_row(path, saved.read_manifest())
        again.add(row)
        written = again.records / path.relative_to(saved.records)
        old, new = (paths_in(json.loads(file.read_text())) for file in (path, written))
        assert old - new <= {"footprint.own_kernel"} and new - old <= {"own_kernel", "verdict.checks.role"}
        assert read_record(Row, written) == row


def test_an_error_that_is_not_finite_is_written_as_the_release_wrote_it(tmp_path):
    folder = SweepFolder(tmp_path)
    for error, text in ((math.inf, "Infinity"), (math.nan, "NaN")):
        folder.add(made_up.row("eager", status="wrong", error=error))
        (file,) = folder.row_files()
        (check,) = json.loads(file.read_text())["verdict"]["checks"]
        assert check["loss"] == {"norm": text, "element": text} and check["max_abs_error"] == text
        assert repr(read_record(Row, file).verdict.checks[0].error.norm) == repr(error)


def test_a_pickled_model_gives_the_same_output(no_grad):
    saved = torch.load(SAVED / "model.pt", weights_only=False)
    kinds = [fuselab.nn.Linear, fuselab.nn.LinearSigmoidResidual, fuselab.nn.LinearScaleBatchNorm]
    assert [type(layer) for layer in saved["model"][:3]] == kinds
    assert_close(saved["model"](saved["x"]), saved["y"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch does not load the programs of a newer torch")
def test_an_exported_program_gives_the_same_output(no_grad):
    saved, program = torch.load(SAVED / "model.pt", weights_only=False), torch.export.load(SAVED / "program.pt2")
    assert len({str(node.target) for node in program.graph.nodes if "fuselab" in str(node.target)}) == 3
    assert_close(program.module()(saved["x"]), saved["y"])
